"""Makes a layer compute with TRGP's effective weight, ``W + Σ_j W S_j (Q_j - I) S_jᵀ``.

``S_j`` is the subspace of an old task, and ``Q_j`` is its learned scaling matrix.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.engine.layers import Layer
from avalanche_sd.engine.override import WeightOverride
from avalanche_sd.methods.trgp.region import Region


class Rescaling(WeightOverride):
    """One layer's trust region and scaling matrices, for one task.

    A plain linear layer scales its input or its weight, whichever has fewer rows.

    Args:
        offsets: Each ``Q_j - I``, as ``[groups, k, k]``. Weight decay thus pulls ``Q_j`` to the
            identity.
    """

    def __init__(self, layer: Layer, region: Region, offsets: Sequence[Tensor]) -> None:
        super().__init__(layer)
        self.region, self.offsets = region, offsets
        self._most_rows = len(layer.weight) - 1 if layer.is_plain_linear else 0
        #: The bias's constant 1, scaled, between the two hooks of a call that scales its input.
        self._constant: Tensor | None = None

    def effective_parameters(self) -> list[Tensor]:
        layer = self.layer
        weight = self.region.scale_weight(layer.join(layer.parameters), self.offsets)
        return [tensor.contiguous() for tensor in layer.split(weight, like=layer.parameters)]

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        inputs: Any = [*args, *kwargs.values(), None][0]
        self._constant = None
        is_dense = self._most_rows and inputs is not None and not inputs.is_nested
        if not (self.is_active and is_dense and 0 < inputs.shape[:-1].numel() <= self._most_rows):
            return super().before(module, args, kwargs)
        if self.layer.bias is None:
            return (self.region.scale_inputs(inputs, self.offsets),), {}
        inputs = self.region.scale_inputs(
            nn.functional.pad(inputs, (0, 1), value=1.0), self.offsets
        )
        self._constant = inputs[..., -1:]
        return (inputs[..., :-1],), {}

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        constant, self._constant = self._constant, None
        if constant is None or output is None or self.layer.bias is None:
            return super().after(module, args, output)
        return torch.addcmul(output, constant - 1, self.layer.bias).to(output.dtype)
