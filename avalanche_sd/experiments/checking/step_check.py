"""Compares an optimizer's steps with the dense formula, in float64 on the CPU."""

from typing import Any

import torch
from torch import Tensor

from avalanche_sd.engine.layers import Layer, find_layers
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.tensors import to_cpu_float64
from avalanche_sd.projector import Projector, core_of


class StepCheck:
    """Collects the relative error of each layer's steps. Build it before the projector attaches."""

    def __init__(self, projector: Projector, optimizer: torch.optim.Optimizer) -> None:
        self._protection, self._optimizer = core_of(projector).protection, optimizer
        self._layers = find_layers(projector.model)
        self._unconstrained: dict[str, Tensor] = {}
        self.errors: list[float] = []
        optimizer.register_step_post_hook(lambda *_: self._unconstrained.update(self._values()))

    def before_backward(self, loss: Tensor) -> None:
        """Note the weights, and the gradients as they are without a projector."""
        self._before, self._gradients = self._values(), {}
        self._unconstrained.clear()
        for name in self._protection.constraints:
            layer = self._layers[name]
            if layer.weight.requires_grad:
                own = torch.autograd.grad(
                    loss, layer.parameters, retain_graph=True, allow_unused=True
                )
                if own[0] is not None:
                    self._gradients[name] = _matrix(layer, list(own))

    def after_step(self) -> None:
        before, after, rate = self._before, self._values(), self._optimizer.param_groups[0]["lr"]
        is_sgd = isinstance(self._optimizer, torch.optim.SGD)
        # A gradient scaler may have skipped the step.
        for name, gradient in self._gradients.items() if self._unconstrained else ():
            (constraint,) = self._protection.constraints[name]
            raw = -rate * gradient if is_sgd else self._unconstrained[name] - before[name]
            error = (after[name] - before[name] - _constrained(raw, constraint)).norm()
            rounding = torch.finfo(torch.float32).eps * before[name].norm()
            self.errors.append(float((error - rounding).clamp(min=0) / raw.norm()))

    def _values(self) -> dict[str, Tensor]:
        return {name: _matrix(layer, layer.parameters) for name, layer in self._layers.items()}


def _constrained(step: Tensor, constraint: Constraint) -> Tensor:
    """Apply the formula of ``Constraint``, without the code that training uses for it."""
    components = step @ constraint.basis
    removed = components * constraint.strengths
    if (outputs := constraint.outputs) is not None:
        removed += outputs @ (outputs.T @ components * (constraint.pairs - constraint.strengths))
    return constraint.gain * (step - removed @ constraint.basis.T)


def _matrix(layer: Layer, tensors: list[Any]) -> Tensor:
    return to_cpu_float64(layer.join(tensors))[0]
