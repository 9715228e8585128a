"""Freezes buffers. They change in the forward pass, so optimizer hooks cannot protect them."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.layers.norms import NORMS, Statistics
from avalanche_sd.utils.module_tree import joined, modules_of


class FrozenBuffers:
    """Installs forward hooks that keep buffers from changing.

    Norm layers are kept in evaluation mode. Other modules get a temporary copy of each buffer
    during their call.

    Non-persistent buffers and integer buffers with several elements are not frozen, and are only
    checked by ``DriftDetector``: a module may rely on a cache growing, and quantised weights are
    too large to copy in each call.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        #: The hook handles, by module and names of the copied buffers. A norm layer's running
        #: statistics are not copied.
        self._hooks: dict[tuple[nn.Module, tuple[str, ...]], list[RemovableHandle]] = {}

    def hold(self, names: Collection[str]) -> None:
        """Freeze the buffers with these names, and unfreeze all others."""
        wanted: dict[nn.Module, list[str]] = defaultdict(list)
        for path, module in modules_of(self._model).items():
            for key, tensor in module._buffers.items():
                if tensor is None or joined(path, key) not in names:
                    continue
                is_cache = key in module._non_persistent_buffers_set
                if isinstance(module, NORMS) and key in ("running_mean", "running_var"):
                    wanted.setdefault(module, [])
                elif not is_cache and (tensor.is_floating_point() or tensor.numel() == 1):
                    wanted[module].append(key)
        self._rehook({(module, tuple(keys)) for module, keys in wanted.items()})

    def _rehook(self, wanted: set[tuple[nn.Module, tuple[str, ...]]]) -> None:
        for module, keys in self._hooks.keys() - wanted:
            for handle in self._hooks.pop((module, keys)):
                handle.remove()
            if isinstance(module, NORMS):
                module.training = self._model.training
            if isinstance(module, Statistics):
                module.is_frozen = False
        if new := wanted - self._hooks.keys():
            self._hooks.update({(module, keys): _hook(module, keys) for module, keys in new})
            torch.compiler.reset()  # an already compiled graph would skip the new hooks


def _hook(module: nn.Module, keys: tuple[str, ...]) -> list[RemovableHandle]:
    originals: dict[str, Any] = {}

    def lend_copies(*_: Any) -> None:
        # Set the mode on every call, because `model.train()` would undo a single `eval()`.
        if isinstance(module, NORMS):
            module.training = False
        for key in keys:
            original = originals.setdefault(key, module._buffers[key])
            module._buffers[key] = None if original is None else original.clone()

    if isinstance(module, Statistics):
        module.is_frozen = True

    def take_back(*_: Any) -> None:
        module._buffers.update(originals)
        originals.clear()

    handles = [module.register_forward_pre_hook(LocalHook(lend_copies), prepend=True)]
    if keys:
        handles.append(module.register_forward_hook(LocalHook(take_back), always_call=True))
    return handles
