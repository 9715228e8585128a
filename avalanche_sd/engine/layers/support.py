"""Checks that reject models in which projection would fail silently."""

import torch
from torch import nn

from avalanche_sd.errors import InputError


def check_supported(model: nn.Module) -> None:
    """Raise ``InputError`` for a model that is sharded, on several devices or TorchScript."""
    if len(devices := {str(each.device) for each in model.parameters() if each.requires_grad}) > 1:
        raise InputError(
            f"The model trains on several devices, {' and '.join(sorted(devices))}, but projection "
            "needs it on one. Move it there, and use DistributedDataParallel for more."
        )
    for name, module in model.named_modules():
        where = f"The module {name!r}" if name else "The model"
        own = list(module.parameters(recurse=False))
        # Compare class names, since importing these classes takes a second.
        kinds = {kind.__name__ for item in (module, *own) for kind in type(item).__mro__}
        if kinds & {"FullyShardedDataParallel", "FSDPModule", "DTensor"}:
            raise InputError(
                f"{where} is sharded by FSDP or tensor parallelism, but projection needs whole "
                "weights. Use DistributedDataParallel."
            )
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise InputError(
                f"{where} is an nn.DataParallel, whose replicas cannot be observed. "
                "Use DistributedDataParallel."
            )
        if isinstance(module, torch.jit.ScriptModule) and list(module.parameters()):
            raise InputError(
                f"{where} is TorchScript, whose layers cannot be observed. "
                "Use the module that it was scripted or traced from."
            )


def check_initialised(model: nn.Module) -> None:
    """Raise ``InputError`` if a lazy module has not created its parameters yet."""
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"{name!r} is lazy and has no shape yet. Run the model once first.")


def check_precision(layer: str, weight: torch.Tensor) -> None:
    """Raise ``InputError`` if rounding the weight after a step would undo the projection."""
    if weight.dtype.itemsize < 4:
        raise InputError(
            f"The weight of layer {layer!r} is stored in half precision ({weight.dtype}), whose "
            "rounding undoes the projection. Keep trainable weights in float32 and use autocast, "
            "or freeze the layer."
        )
