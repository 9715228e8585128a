"""Hooks that make a layer compute with TRGP's effective weight, ``W + Σ_j W S_j (Q_j - I) S_jᵀ``.

``S_j`` is the subspace of an old task, and ``Q_j`` is its learned scaling matrix. Using hooks
leaves the module's class unchanged.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.layers import Layer
from avalanche_sd.engine.layers.substitution import around_calls, put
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
        weight = self.region.scale_many(layer.join(layer.parameters), self.offsets)
        return [tensor.contiguous() for tensor in layer.split(weight, like=layer.parameters)]

    def effective_inputs(self, inputs: Tensor) -> Tensor:
        """Scale the inputs instead, so that the unscaled parameters give the same output.

        If the layer has a bias, the result has one more column: the bias's constant 1, scaled.
        """
        if self.layer.bias is not None:
            inputs = nn.functional.pad(inputs, (0, 1), value=1.0)
        rows = inputs.reshape(1, -1, inputs.shape[-1])
        return self.region.scale_few(rows, [offset.mT for offset in self.offsets]).view_as(inputs)


class ScalingHooks:
    """Applies a rescaling in each call of its layer's module, for as long as it is ``active``.

    The scaling is recomputed in each call, so the optimizer may update the weights in between. A
    plain linear layer scales its input or its weight, whichever has fewer rows.
    """

    def __init__(self, rescaling: Rescaling) -> None:
        self.rescaling, self.active = rescaling, False
        #: The bias's constant 1, scaled, between the two hooks of a call that scales its input.
        self._constant: Tensor | None = None
        self.handles = _hook(rescaling.layer, self._before, self._after)

    def switch(self, active: bool) -> None:
        self.active = active
        put(self.rescaling.layer, self.rescaling.layer.parameters)  # an interrupt skips the hook

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.active:
            return None
        layer, inputs = self.rescaling.layer, [*args, *kwargs.values(), None][0]
        self._constant = None
        if not (layer.is_plain_linear and inputs is not None and _are_few(inputs, layer)):
            with exact_products(layer.weight.device):
                put(layer, self.rescaling.effective_parameters())
            return None
        inputs = self.rescaling.effective_inputs(inputs)
        if layer.bias is not None:
            inputs, self._constant = inputs[..., :-1], inputs[..., -1:]
        return (inputs,), {}

    def _after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if not self.active:
            return None
        layer, constant, self._constant = self.rescaling.layer, self._constant, None
        put(layer, layer.parameters)
        if constant is None or output is None or layer.bias is None:
            return None
        return torch.addcmul(output, constant - 1, layer.bias).to(output.dtype)


@contextmanager
def substituted(layer: Layer, stand_ins: Sequence[Tensor]) -> Iterator[None]:
    """Use ``stand_ins`` as the layer's weight and bias in each call, within this context."""

    def restore(*_: Any) -> None:
        put(layer, layer.parameters)

    with ExitStack() as stack:
        stack.callback(restore)  # no hook runs after a KeyboardInterrupt
        for handle in _hook(layer, lambda *_: put(layer, stand_ins), restore):
            stack.enter_context(handle)
        yield


def _hook(
    layer: Layer, before: Callable[..., Any], after: Callable[..., Any]
) -> list[RemovableHandle]:
    return around_calls(layer, LocalHook(before), LocalHook(after))


def _are_few(inputs: Tensor, layer: Layer) -> bool:
    return not inputs.is_nested and 0 < inputs.shape[:-1].numel() < len(layer.weight)
