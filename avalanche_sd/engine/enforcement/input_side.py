"""The fast path for wide linear layers.

Their gradient is ``δᵀ X``, so the constrained gradient is ``δᵀ constrain(X)``: work on the few
rows of a batch, not on the many rows of the weight. Autograd gets the constrained rows in place
of those that it saved, and so forms that gradient at once.
"""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.engine.enforcement.graph import Product
from avalanche_sd.engine.enforcement.tensor_version import TensorVersion
from avalanche_sd.maths.constraint import Operator
from avalanche_sd.maths.precision import rounds_products
from avalanche_sd.utils.distributed import is_distributed


class InputSide:
    """Constrains one product's gradient in the next backward pass."""

    def __init__(self, product: Product, operator: Operator) -> None:
        self._parameters, self._has_bias = product.parameters, len(product.parameters) > 1
        self._inputs = rows = product.inputs.detach()
        if self._has_bias:
            rows = nn.functional.pad(rows, (0, 1), value=1.0)
        self._rows, self._constrained = rows, operator(rows[None])[0]
        self._deltas: Tensor | None = None
        self._versions: list[TensorVersion] = []
        self._is_due = True
        product.slot.register_hooks(lambda _: None, self._saved_inputs)
        self._hook = product.node.register_hook(self._on_backward)

    @staticmethod
    def suits(product: Product) -> bool:
        weight = product.parameters[0]
        # These would see the constrained gradient, where they expect the raw one.
        is_read = is_distributed() or any(
            part.grad is not None or part._backward_hooks or part._post_accumulate_grad_hooks
            for part in product.parameters
        )
        return (
            not is_read
            and weight.dtype in (torch.float32, torch.float64)
            and not rounds_products(weight.device)
            and product.slot.unpack_hook is None  # activation checkpointing has one
            and len(product.inputs) < len(weight)
        )

    def finish(self) -> bool:
        """Whether the gradient is constrained. If not, it is the raw one."""
        self._is_due = False
        self._hook.remove()
        if self._deltas is None:
            return False
        gradients: list[Any] = [part.grad for part in self._parameters]
        if all(map(TensorVersion.matches, self._versions, gradients)):
            return True
        # More was added than the graph showed, as by a nested backward pass.
        removed = self._deltas.T @ (self._rows - self._constrained)
        for gradient, part in zip(gradients, removed.split(self._inputs.shape[1], 1), strict=True):
            gradient.add_(part.view_as(gradient))
        return False

    def _saved_inputs(self, _: None) -> Tensor:
        return self._constrained[:, : self._inputs.shape[1]] if self._is_due else self._inputs

    def _on_backward(self, results: Any, deltas: Any) -> tuple[Tensor | None, ...]:
        # The node's inputs are (input, weight), or (bias, input, weight).
        self._deltas = deltas[0]
        if self._has_bias and deltas[0] is not None:
            results = (self._constrained[:, -1] @ deltas[0], *results[1:])
        self._versions = [
            TensorVersion(part) for part in (results[-1], *results[:-2]) if part is not None
        ]
        return results
