"""Applies one layer's constraints, either to its gradient or to the optimizer's update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from avalanche_sd.engine.enforcement.graph import Product
from avalanche_sd.engine.enforcement.input_side import InputSide
from avalanche_sd.engine.enforcement.tensor_version import TensorVersion
from avalanche_sd.engine.layers import Layer
from avalanche_sd.engine.layers.support import check_precision
from avalanche_sd.maths.constraint import Constraint, Operator


class ProjectedLayer:
    """A layer with its constraints, and the state needed to enforce them during a step.

    Under plain SGD, ``project_gradient`` is called before the step. With other optimizers,
    ``watch_step`` is called before the step and ``finish_step`` projects the update after it. The
    argument ``moving`` lists the parameters that the step updates: the weight, and the bias if it
    is trained.
    """

    def __init__(self, layer: Layer, constraints: Sequence[Constraint]) -> None:
        self.layer = layer
        self._input_side: InputSide | None = None
        self._constraints = constraints
        self._operators: dict[tuple[torch.device, torch.dtype, bool, bool], Operator] = {}
        self._projected: list[TensorVersion] = []
        self._before_step: list[tuple[Tensor, Tensor]] = []
        self._after_step: list[TensorVersion] = []
        self._is_exact = all(each.is_hard and each.gain == 1 for each in constraints)
        #: For each parameter, the part of its last update that was lost to floating-point rounding.
        self._rounding_residual: dict[tuple[int, torch.device, torch.dtype], Tensor] = {}

    def is_for(self, layer: Layer, constraints: Sequence[Constraint]) -> bool:
        """Whether this was built for the same parameter and constraint objects."""
        own = self.layer
        same = layer.module is own.module and layer.weight is own.weight and layer.bias is own.bias
        return same and constraints is self._constraints

    def expect(self, product: Product) -> bool:
        """Use the fast path in the next backward pass if it applies. Returns whether it does."""
        layer = self.layer
        is_own = list(map(id, product.parameters)) == list(map(id, layer.parameters))
        suits = is_own and layer.groups == 1 and not layer.transposed and InputSide.suits(product)
        self._input_side = InputSide(product, self._operator(layer.parameters)) if suits else None
        return suits

    def project_gradient(self, moving: list[Tensor], final: bool) -> None:
        """Constrain the gradients in place, unless they are constrained already.

        Soft strengths and the gain must be applied exactly once. So until the gradients are
        ``final``, only the hard directions are removed.
        """
        gradients: list[Any] = [parameter.grad for parameter in moving]
        if self._projected and all(map(TensorVersion.matches, self._projected, gradients)):
            return
        input_side, self._input_side = self._input_side, None
        if input_side is None or not input_side.finish():
            operator = self._operator(moving, whole=final)
            for gradient, result in zip(gradients, self._apply(operator, gradients), strict=True):
                gradient.copy_(result)
        self._projected = [TensorVersion(gradient) for gradient in gradients if final]

    def watch_step(self, moving: list[Tensor]) -> None:
        """Copy the parameters' values before the optimizer's step, for ``finish_step``."""
        self._before_step = [(parameter, parameter.clone()) for parameter in moving]
        if moving and not all(map(TensorVersion.matches, self._after_step, moving)):
            self._rounding_residual.clear()  # it belongs to other weights, as after a rollback

    def finish_step(self) -> None:
        """Replace the change since ``watch_step``, if that was called, by its constrained form."""
        pairs, self._before_step, self._projected = self._before_step, [], []
        self._input_side = None
        if pairs:
            operator = self._operator([parameter for parameter, _ in pairs])
            steps = self._apply(operator, [parameter - old for parameter, old in pairs])
            for (parameter, old), step in zip(pairs, steps, strict=True):
                self._take(step, parameter, old)
            self._after_step = [TensorVersion(parameter) for parameter, _ in pairs]

    def discard_rounding_residuals(self) -> None:
        self._rounding_residual.clear()

    def _take(self, step: Tensor, parameter: Tensor, old: Tensor) -> None:
        """Set ``parameter`` to ``old + step``, with compensated (Kahan) summation if needed.

        Small steady updates, such as weight decay's, round the same way each time, so the error
        builds up in protected directions too. If all constraints are hard and have a gain of 1, the
        rounding error is kept and added to the next update. This overwrites ``step`` and ``old``.
        """
        key = id(parameter), step.device, step.dtype
        if key in self._rounding_residual:
            step.add_(self._rounding_residual.pop(key))
        torch.add(old, step, out=parameter)
        if self._is_exact:
            self._rounding_residual[key] = step.add_(old.sub_(parameter))

    def _apply(self, operator: Operator, parts: list[Tensor]) -> list[Tensor]:
        return self.layer.split(operator(self.layer.join(parts)), like=parts)

    def _operator(self, moving: list[Tensor], whole: bool = True) -> Operator:
        """Return the cached operator for these parameters; only its hard part unless ``whole``."""
        device, dtype = moving[0].device, torch.promote_types(moving[0].dtype, torch.float32)
        bias_is_frozen = len(moving) < len(self.layer.parameters)
        key = device, dtype, bias_is_frozen, whole
        check_precision(self.layer.name, moving[0])  # the model may have been cast since attach
        if key not in self._operators:
            constraints = self._constraints
            if bias_is_frozen:
                constraints = [constraint.without_last_input() for constraint in constraints]
            if not whole:
                constraints = [constraint.hard_part() for constraint in constraints]
            self._operators[key] = Operator(constraints, device, dtype)
        return self._operators[key]
