"""Normalisation layers, found by type."""

from typing import Any

from torch import Tensor, nn

from avalanche_sd.utils.module_tree import joined, modules_of, owner_of, tensors_of


class Statistics(nn.Module):
    """A module whose buffers are the running statistics of norm layers elsewhere in the model."""

    #: Whether a projector keeps them as they are. Training must then normalise by them too.
    is_frozen = False

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "is_frozen": False}  # a copy has no projector


NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, Statistics)


def norm_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The scales, shifts and running statistics of all norm layers, by name."""
    modules = modules_of(model)
    return {
        name: tensor
        for name, tensor in tensors_of(model).items()
        if isinstance(modules[owner_of(name)], NORMS)
    }


def running_statistics(model: nn.Module) -> set[str]:
    """The names of the buffers that norm layers update in their own calls."""
    return {
        joined(path, key)
        for path, module in modules_of(model).items()
        if isinstance(module, NORMS) and next(module.children(), None) is None
        for key, _ in module.named_buffers()
    }


def uses_batch_statistics(model: nn.Module) -> bool:
    """Whether any BatchNorm layer, in its current mode, normalises by the batch's statistics.

    A layer whose running statistics are kept elsewhere answers by its ``batch_statistics``.
    """
    return any(
        isinstance(module, nn.modules.batchnorm._BatchNorm)
        and (module.training or getattr(module, "batch_statistics", module.running_mean is None))
        for module in model.modules()
    )
