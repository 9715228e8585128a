"""Finds the tensors that an output depends on, although no operator was seen to use them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from avalanche_sd.engine.batches.runner import BatchRunner
from avalanche_sd.engine.capture.observer import Observer
from avalanche_sd.utils.eval_mode import swapped_values, training_flags
from avalanche_sd.utils.module_tree import modules_of, owner_of, parameters_of
from avalanche_sd.utils.nested import tensors_in


def used_in_switching_modes(model: nn.Module) -> set[str]:
    """Return the tensors that ``train`` and ``eval`` use, as when an adapter folds itself in.

    The model must be in evaluation mode, and stays so. Switching also makes a module refill the
    caches that it keeps for evaluation, so that the next forward pass shows what is in them.
    """
    observer = Observer(model, (), lambda use: use.input)
    if any(type(module).train is not nn.Module.train for module in model.modules()):
        with observer.watching(), torch.no_grad():
            model.train()
            model.eval()
    return observer.others


def used_out_of_sight(
    runner: BatchRunner, batch: Any, called: Collection[str], seen: Collection[str]
) -> set[str]:
    """Return the parameters whose use a cache, a scripted function or a custom kernel hides.

    The suspects are those that were not ``seen``, although their module was ``called``. The batch
    runs once more, and autograd tells which of them reach the output. A module that holds a cache
    runs as in training for this, since that is when it computes what the cache stands for.
    """
    modules = modules_of(runner.model)
    suspects = {
        name: parameter
        for name, parameter in parameters_of(runner.model).items()
        if parameter.requires_grad and owner_of(name) in called and name not in seen
    }
    if not suspects:
        return set()
    owners = [modules[name] for name in dict.fromkeys(map(owner_of, suspects))]
    owners = [owner for owner in owners if _holds_cache(owner)]
    copies = [(buffer, buffer.clone()) for owner in owners for buffer in owner.buffers(False)]
    with training_flags(owners), swapped_values(copies), torch.enable_grad():
        outputs = [
            each.sum().abs() for each in tensors_in(runner.output(batch)) if each.requires_grad
        ]
        if not outputs:
            return set()
        gradients = torch.autograd.grad(outputs, list(suspects.values()), allow_unused=True)
    return {name for name, each in zip(suspects, gradients, strict=True) if each is not None}


def _holds_cache(module: nn.Module) -> bool:
    own = [value for key, value in vars(module).items() if key not in ("_parameters", "_buffers")]
    return bool(module._non_persistent_buffers_set) or next(tensors_in(own), None) is not None
