"""Inspects optimizers, to decide how their steps can be projected."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, SGD, Optimizer

from avalanche_sd.errors import InputError

Group = dict[str, Any]
_PASS_THROUGH = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


def innermost(optimizer: Any, model: nn.Module) -> Optimizer:
    """Return the optimizer that actually takes the step, and check that it can be projected.

    Accelerate, Lightning, SAM and Lookahead each wrap another optimizer.
    """
    kind, inside = type(optimizer), getattr(optimizer, "__dict__", {}).values()
    inner = next((value for value in inside if isinstance(value, Optimizer)), None)
    if inner is not None and not kind.__module__.startswith("torch."):
        return innermost(inner, model)
    if not (isinstance(optimizer, Optimizer) and getattr(kind.step, "hooked", False)):
        raise InputError(
            f"The step of {kind.__name__} runs no hooks, so it cannot be projected. "
            "Attach a torch.optim.Optimizer."
        )
    own = set(map(id, model.parameters()))
    if not any(
        id(parameter) in own for group in optimizer.param_groups for parameter in group["params"]
    ):
        raise InputError(
            "The optimizer holds no parameter of the projector's model, so nothing would be "
            "protected. Build both from the same model, not from a copy."
        )
    return optimizer


def is_predictable(optimizer: Optimizer) -> bool:
    """Whether the optimizer is known to skip parameters with no gradient and to update only once.

    This holds for all optimizers in ``torch.optim`` except L-BFGS.
    """
    return type(optimizer).__module__.startswith("torch.optim.") and type(optimizer) is not LBFGS


def steps_along_gradient(optimizer: Optimizer, groups: list[Group]) -> bool:
    """Whether a layer's update is a multiple of its gradient, as it is under plain SGD.

    If so, projecting the gradient also projects the update. ``groups`` holds the parameter group of
    the layer's weight and, if it is trained, that of its bias.
    """
    # In different groups, a weight and its bias may have different learning rates.
    return (
        type(optimizer) is SGD
        and groups[0] is groups[-1]
        and not (groups[0]["momentum"] or groups[0]["weight_decay"])
    )


def may_write_weights(wrapper: Any) -> bool:
    """Return whether a wrapper may do more than pass its step on to the optimizer inside."""
    return not type(wrapper).__module__.startswith(_PASS_THROUGH)


def add_gradient(optimizer: Optimizer, term: Tensor) -> Tensor:
    """Add the gradient of a loss term to the optimizer's parameters, and return its value.

    This takes one operator for all of them, where a backward pass takes one for each.
    """
    own = [
        each for group in optimizer.param_groups for each in group["params"] if each.requires_grad
    ]
    if term.requires_grad and own:
        # A fused optimizer is handed GradScaler's gradients before they are unscaled.
        scale = getattr(optimizer, "grad_scale", None)
        seed = None if scale is None else scale.to(term).view_as(term)
        totals, gradients = [], []
        found = torch.autograd.grad(term, own, seed, allow_unused=True)
        for parameter, gradient in zip(own, found, strict=True):
            if gradient is not None:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                totals.append(parameter.grad)
                gradients.append(gradient)
        if totals:
            torch._foreach_add_(totals, gradients)
    return term.detach()


def restart_lbfgs(optimizer: Optimizer) -> None:
    """Make L-BFGS forget its history, and the number of its parameters."""
    if isinstance(optimizer, LBFGS):
        optimizer.state.clear()
        vars(optimizer)["_numel_cache"] = None


def add_to_group(optimizer: Optimizer, group: Group, parameter: Tensor, name: str) -> None:
    restart_lbfgs(optimizer)
    # Fused SGD fails if only some parameters of a group have momentum yet.
    states = (optimizer.state.get(each, {}) for each in group["params"])
    if group.get("fused") and any(each.get("momentum_buffer") is not None for each in states):
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    group["params"].append(parameter)
    group.get("param_names", []).append(name)


def remove_from_groups(optimizer: Optimizer, parameter: Tensor) -> None:
    for group in optimizer.param_groups:
        for index in reversed(range(len(group["params"]))):
            if group["params"][index] is parameter:
                restart_lbfgs(optimizer)
                optimizer.state.pop(group["params"].pop(index), None)
                del group.get("param_names", [])[index : index + 1]
