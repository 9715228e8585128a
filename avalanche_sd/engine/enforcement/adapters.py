"""Turns fresh LoRA adapters away from the remembered inputs; ``layers/adapters.py`` says why."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from avalanche_sd.engine.layers import Layer
from avalanche_sd.engine.layers.adapters import fresh_adapters_in
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.linalg import to_cpu_float64


@torch.no_grad()
def project_zero_init_lora(
    layers: Mapping[str, Layer], constraints: Mapping[str, Sequence[Constraint]]
) -> list[Tensor]:
    """Returns the parameters that must be held still, since their adapter has nowhere to turn."""
    stuck = []
    for down, up in fresh_adapters_in({name: layers[name] for name in constraints}):
        bases = [constraint.basis for constraint in constraints[down.name]]
        if any(basis.shape[1] == len(basis) for basis in bases):
            stuck += up.parameters
            continue
        groups = zip(to_cpu_float64(down.join([down.weight])), bases, strict=True)
        turned = torch.stack([rows - rows @ basis @ basis.T for rows, basis in groups])
        down.weight.copy_(down.split(turned, like=[down.weight])[0])
    return stuck
