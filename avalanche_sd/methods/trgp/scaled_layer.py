"""Hooks that make a layer compute with TRGP's effective weight, ``W + Σ_j W S_j (Q_j - I) S_jᵀ``.

``S_j`` is the subspace of an old task, and ``Q_j`` is its learned scaling matrix. Using hooks
leaves the module's class unchanged.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.layers import Layer
from avalanche_sd.maths.precision import exact_products
from avalanche_sd.methods.trgp.region import Region


class Rescaling(NamedTuple):
    """One layer's trust region and scaling matrices, for one task."""

    layer: Layer
    region: Region
    #: Each ``Q_j - I``, as ``[groups, k, k]``. Weight decay thus pulls ``Q_j`` to the identity.
    offsets: Sequence[Tensor]

    def effective_parameters(self) -> list[Tensor]:
        """Return the scaled weight and bias, shaped like the layer's parameters."""
        layer = self.layer
        weight = self.region.scaled(layer.join(layer.parameters), self.offsets)
        return [tensor.contiguous() for tensor in layer.split(weight, like=layer.parameters)]

    def effective_inputs(self, inputs: Tensor) -> Tensor:
        """Scale the inputs instead, so that the unscaled parameters give the same output.

        If the layer has a bias, the result has one more column: the bias's constant 1, scaled.
        """
        if self.layer.bias is not None:
            inputs = nn.functional.pad(inputs, (0, 1), value=1.0)
        rows = inputs.reshape(1, -1, inputs.shape[-1])
        return self.region.scaled(rows, [offset.mT for offset in self.offsets]).view_as(inputs)


@contextmanager
def rescaled(rescaling: Rescaling) -> Iterator[None]:
    """Apply the scaling in each call of the layer's module, within this context.

    It is recomputed in each call, so the optimizer may update the weights in between. A plain
    linear layer scales its input or its weight, whichever has fewer rows.
    """
    layer = rescaling.layer
    constants: list[Tensor] = []

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = next(iter([*args, *kwargs.values()]), None)
        constants.clear()
        if not (layer.is_plain_linear and inputs is not None and _are_few(inputs, layer)):
            with exact_products(layer.weight.device):
                _put(layer, rescaling.effective_parameters())
            return None
        inputs = rescaling.effective_inputs(inputs)
        if layer.bias is not None:
            constants.append(inputs[..., -1:])
            inputs = inputs[..., :-1]
        return (inputs,), {}

    def after(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if constants and output is not None and layer.bias is not None:
            return torch.addcmul(output, constants.pop() - 1, layer.bias).to(output.dtype)
        return None

    with _swapping(layer, before, after):
        yield


@contextmanager
def substituted(layer: Layer, stand_ins: Sequence[Tensor]) -> Iterator[None]:
    """Use ``stand_ins`` as the layer's weight and bias in each call, within this context."""
    with _swapping(layer, lambda *_: _put(layer, stand_ins), lambda *_: None):
        yield


@contextmanager
def _swapping(
    layer: Layer, before: Callable[..., Any], after: Callable[..., Any]
) -> Iterator[None]:
    """Hook ``before`` and ``after`` around each call, and restore the parameters after it."""

    def restore(*args: Any) -> Any:
        _put(layer, layer.parameters)
        return after(*args)

    caller = layer.caller
    with ExitStack() as stack:
        stack.callback(_put, layer, layer.parameters)  # no hook runs after a KeyboardInterrupt
        stack.enter_context(caller.register_forward_pre_hook(LocalHook(before), with_kwargs=True))
        stack.enter_context(
            caller.register_forward_hook(LocalHook(restore), prepend=True, always_call=True)
        )
        yield


def _are_few(inputs: Tensor, layer: Layer) -> bool:
    return not inputs.is_nested and 0 < inputs.shape[:-1].numel() < len(layer.weight)


def _put(layer: Layer, tensors: Sequence[Any]) -> None:
    # Write to `_parameters` directly: attribute assignment accepts only an `nn.Parameter`, and
    # `functional_call` would run the hooks again.
    layer.module._parameters.update(zip(layer.attributes, tensors, strict=True))
