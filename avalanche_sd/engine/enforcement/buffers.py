"""Freezes buffers. They change in the forward pass, so optimizer hooks cannot protect them.

Norm layers are kept in evaluation mode, so that a new task trains as it will be evaluated. Other
modules get a temporary copy of each buffer during their call. So do norm layers that train
``on_batches``, which keeps the learning rates stable that BatchNorm allows.

Non-persistent buffers and integer buffers with several elements are not frozen, and are only
checked by ``DriftDetector``: a module may rely on a cache growing, and quantised weights are too
large to copy in each call.
"""

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.installed import Installed, Scope
from avalanche_sd.engine.layers.norms import NORMS, Statistics
from avalanche_sd.utils.module_tree import joined, modules_of, unwrapped

#: By module, the buffers to copy. A norm layer's running statistics are not copied.
Frozen = dict[nn.Module, list[str]]


def buffers_named(model: nn.Module, names: Collection[str], on_batches: bool) -> Frozen:
    wanted: Frozen = defaultdict(list)
    for path, module in modules_of(model).items():
        for key, tensor in module._buffers.items():
            if tensor is None or joined(path, key) not in names:
                continue
            is_cache = key in module._non_persistent_buffers_set
            if (
                not on_batches
                and isinstance(module, NORMS)
                and key in ("running_mean", "running_var")
            ):
                wanted.setdefault(module, [])
            elif not is_cache and (tensor.is_floating_point() or tensor.numel() == 1):
                wanted[module].append(key)
    return wanted


def freeze(installed: Installed, model: nn.Module, frozen: Frozen, on_batches: bool) -> None:
    """Freeze these buffers, and unfreeze all others."""
    installed.close(scope := Scope.FROZEN_BUFFERS)
    stopped = {each for each in frozen if isinstance(each, NORMS) and not on_batches}
    for module in stopped:
        installed.undoing(scope, partial(_follow_mode, module, unwrapped(model)))
        if isinstance(module, Statistics):
            installed.attribute(scope, module, "is_frozen", True)
    handles = [handle for each in frozen for handle in _hook(each, frozen[each], each in stopped)]
    installed.hooks(scope, handles, recompiles=True)


def _follow_mode(norm: nn.Module, model: nn.Module) -> None:
    # A model that holds its projector is still empty when a copy of the projector is restored.
    vars(norm)["training"] = vars(model).get("training", True)


def _hook(module: nn.Module, keys: list[str], is_stopped: bool) -> list[RemovableHandle]:
    originals: dict[str, Any] = {}

    def lend_copies(*_: Any) -> None:
        # Set the mode on every call, because `model.train()` would undo a single `eval()`.
        if is_stopped:
            module.training = False
        for key in keys:
            original = originals.setdefault(key, module._buffers[key])
            module._buffers[key] = None if original is None else original.clone()

    def take_back(*_: Any) -> None:
        module._buffers.update(originals)
        originals.clear()

    handles = [module.register_forward_pre_hook(LocalHook(lend_copies), prepend=True)]
    if keys:
        handles.append(module.register_forward_hook(LocalHook(take_back), always_call=True))
    return handles
