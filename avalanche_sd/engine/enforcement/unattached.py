"""Notices an optimizer that steps a protected model without having been attached."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod, WeakSet, ref

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from avalanche_sd.engine.installed import Installed, Scope
from avalanche_sd.utils.module_tree import unwrapped

#: The optimizers that are attached to any projector, and the wrappers around those.
_attached: WeakSet[Any] = WeakSet()
#: For each watched model, the callback of the projector that has used it last.
_callbacks: WeakKeyDictionary[nn.Module, WeakMethod[Callable[[Optimizer], None]]]
_callbacks = WeakKeyDictionary()


def register(installed: Installed, *optimizers: Any) -> None:
    """Count these as attached, for as long as the attachment lasts."""
    for optimizer in optimizers:
        if optimizer not in _attached:
            _attached.add(optimizer)
            installed.undoing(Scope.ATTACHMENT, partial(_forget, ref(optimizer)), is_copied=False)


def _forget(optimizer: ref[Any]) -> None:
    if optimizer() is not None:
        _attached.discard(optimizer())


def watch(model: nn.Module, callback: Callable[[Optimizer], None]) -> None:
    """Call this bound method before an unattached optimizer steps a parameter of the model."""
    _register_hook()
    _callbacks[unwrapped(model)] = WeakMethod(callback)


def is_watched(model: nn.Module) -> bool:
    return unwrapped(model) in _callbacks


def unwatch(model: nn.Module, callback: Callable[[Optimizer], None]) -> None:
    """Stop calling ``callback``. If another projector has taken over the model, it goes on."""
    if _callbacks.get(unwrapped(model)) == WeakMethod(callback):
        del _callbacks[unwrapped(model)]


@cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_any_step))


def _before_any_step(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _attached or not _callbacks:
        return
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for model, reference in list(_callbacks.items()):
        if (callback := reference()) is None:
            del _callbacks[model]
        elif not own.isdisjoint(map(id, model.parameters())):
            callback(optimizer)
