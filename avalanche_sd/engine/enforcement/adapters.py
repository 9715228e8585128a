"""Prepares zero-initialised LoRA adapters. ``engine/layers/adapters.py`` explains why."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from avalanche_sd.engine.layers import Layer
from avalanche_sd.engine.layers.adapters import adapters_in
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.linalg import to_cpu_float64


@torch.no_grad()
def project_zero_init_lora(
    layers: Mapping[str, Layer], constraints: Mapping[str, Sequence[Constraint]]
) -> list[Tensor]:
    """Project the protected directions out of ``A``, in each adapter whose ``B`` is zero.

    This modifies ``A`` in place. If its basis spans all its inputs, nothing would be left of it, so
    the adapter is skipped. Returns the parameters of ``B`` in those adapters, which the caller must
    keep frozen.
    """
    stuck = []
    for adapter in adapters_in(layers):
        down, up = adapter
        if down.name not in constraints or not adapter.is_fresh:
            continue
        bases = [constraint.basis for constraint in constraints[down.name]]
        if any(basis.shape[1] == len(basis) for basis in bases):
            stuck += up.parameters
            continue
        groups = zip(to_cpu_float64(down.join([down.weight])), bases, strict=True)
        projected = torch.stack([rows - rows @ basis @ basis.T for rows, basis in groups])
        down.weight.copy_(down.split(projected, like=[down.weight])[0])
    return stuck
