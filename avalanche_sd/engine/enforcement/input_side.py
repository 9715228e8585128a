"""The fast path for wide linear layers, which projects their inputs instead of their gradient.

The weight's gradient is ``δᵀ X``, with ``X`` the input and ``δ`` the output's gradient. So the
constrained gradient is ``δᵀ constrain(X)``, which is cheaper when the batch has fewer rows than the
weight. Autograd is given the constrained input in place of the one that it saved, and so computes
the constrained gradient directly. A two-sided constraint adds a term of low rank, which is computed
from ``δ`` and ``X`` too.

Under autocast or TF32, autograd would round that product, and the error would lie in the protected
directions too. Its result is then dropped, and the product is computed in the weight's precision.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.engine.enforcement.graph import Product
from avalanche_sd.maths.operator import Operator
from avalanche_sd.maths.precision import exact_products, rounds_products
from avalanche_sd.utils.distributed import is_distributed
from avalanche_sd.utils.tensor_version import TensorVersion


class InputSide:
    """Makes the next backward pass compute the constrained gradient of one linear layer."""

    def __init__(self, product: Product, operator: Operator, group: int) -> None:
        self._pair_term, self._group = operator.pair_term, group
        self._parameters, self._has_bias = product.parameters, len(product.parameters) > 1
        self._inputs, weight = product.inputs.detach(), product.parameters[0]
        rounds = rounds_products(device := weight.device)
        self._is_rounded = rounds or self._inputs.dtype != weight.dtype
        rows = self._inputs.to(weight.dtype) if self._is_rounded else self._inputs
        if self._has_bias:
            rows = nn.functional.pad(rows, (0, 1), value=1.0)
        with exact_products(device) if rounds else nullcontext():
            self._rows, self._constrained = rows, operator.applied(rows, group)
        self._deltas: Tensor | None = None
        self._versions: list[TensorVersion] = []
        self._is_due = True
        # This raises if the saved input has hooks already, as under activation checkpointing.
        product.slot.register_hooks(lambda _: None, self._saved_inputs)
        self._hook = product.node.register_hook(self._on_backward)

    @staticmethod
    def suits(product: Product) -> bool:
        """Whether the fast path is both correct and cheaper for this product."""
        weight = product.parameters[0]
        # DDP and gradient hooks expect the raw gradient, and an existing `.grad` would be mixed
        # with the constrained one.
        is_read = is_distributed() or any(
            parameter.grad is not None
            or parameter._backward_hooks
            or parameter._post_accumulate_grad_hooks
            for parameter in product.parameters
        )
        return (
            not is_read
            and getattr(product.slot, "unpack_hook", None) is None  # which torch 2.9 does not show
            and weight.dtype in (torch.float32, torch.float64)
            and product.inputs.device == weight.device  # the cast may also be a move
            and len(product.inputs) < len(weight)
        )

    def finish(self) -> bool:
        """Remove the hook after the backward pass, and return whether ``.grad`` is constrained.

        If this returns ``False``, ``.grad`` holds the raw gradient, and the caller must project it.
        """
        self._is_due = False
        self._hook.remove()
        if self._deltas is None:
            return False
        gradients: list[Any] = [parameter.grad for parameter in self._parameters]
        if all(map(TensorVersion.matches, self._versions, gradients)):
            return True
        # Something else added to the gradient, such as a nested backward pass. Add back what the
        # constraint removed, to recover the raw gradient.
        with exact_products(self._rows.device):
            removed = self._deltas.T @ (self._rows - self._constrained)
            if self._pair_term is not None:
                factors = self._pair_term.of_product(self._deltas, self._rows, self._group)
                removed.addmm_(*factors, alpha=-1)
        for gradient, piece in zip(gradients, removed.split(self._inputs.shape[1], 1), strict=True):
            gradient.add_(piece.view_as(gradient))
        return False

    def _saved_inputs(self, _: None) -> Tensor:
        if self._is_rounded or not self._is_due:
            return self._inputs
        return self._constrained[:, :-1] if self._has_bias else self._constrained

    def _on_backward(self, results: Any, deltas: Any) -> tuple[Tensor | None, ...]:
        # The node's inputs are (input, weight), or (bias, input, weight).
        if deltas[0] is None:
            return results
        self._deltas = deltas[0]
        if self._is_rounded:
            self._deltas = deltas[0].to(self._rows.dtype)
            self._set_gradients(self._deltas)
            return (*[None] * self._has_bias, results[-2], None)
        if self._has_bias:
            results = (self._constrained[:, -1] @ deltas[0], *results[1:])
        if self._pair_term is not None and results[-1] is not None:
            self._add_pair_term(deltas[0], results[-1].T, *results[:-2])
        self._versions = [
            TensorVersion(gradient)
            for gradient in (results[-1], *results[:-2])
            if gradient is not None
        ]
        return results

    def _set_gradients(self, deltas: Tensor) -> None:
        """Put the exact products into ``.grad``. Autograd would take them only in its own dtype."""
        with exact_products(deltas.device):
            gradients = [deltas.T @ self._constrained[:, : self._inputs.shape[1]]]
            gradients += [self._constrained[:, -1] @ deltas] if self._has_bias else []
        self._add_pair_term(deltas, *gradients)
        self._versions = list(map(TensorVersion, gradients))
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

    def _add_pair_term(self, deltas: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        """Add to the gradients of the weight and the bias what a two-sided constraint adds."""
        if self._pair_term is not None:
            with exact_products(deltas.device):
                outputs, rest = self._pair_term.of_product(deltas, self._rows, self._group)
                weight.addmm_(outputs, rest[:, : weight.shape[1]])
                if bias is not None:
                    bias.addmv_(outputs, rest[:, -1])
