"""Trust Region Gradient Projection (Lin, Yang, Fan and Zhang, ICLR 2022).

This file has its subspaces and its choice among them. ``scaling.py`` trains the matrices.
"""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from avalanche_sd.engine.extension import Extension
from avalanche_sd.engine.method import Memory, Position
from avalanche_sd.maths import bases
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.ranks import energy_rank
from avalanche_sd.methods.gpm import GPMMethod
from avalanche_sd.methods.trgp.scaling import Scaling
from avalanche_sd.utils.settings import Integer, Real


class TRGPMethod(GPMMethod):
    """GPM's projection, with a record of which columns of the basis each task uses."""

    trust: Annotated[Real, Field(ge=0, le=1)] = 0.5
    """The share of a layer's gradient norm that must lie in an old task's space to reuse it."""
    trusted_tasks: Annotated[Integer, Field(ge=0)] = 2
    """The most old tasks that a layer reuses."""

    def make_extensions(self) -> list[Extension]:
        return [Scaling()]

    def empty(self, size: int) -> Memory:
        return {**super().empty(size), "columns": {}}

    def grow(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        basis = memory["basis"]
        residual = covariance.outside(basis).spectrum()
        # Old directions and new ones compete for a place in this task's space.
        energies = torch.cat([covariance.energies(basis), residual.values])
        energies, order = energies.sort(descending=True, stable=True)
        chosen = order[: energy_rank(energies, self.threshold_at(at), covariance.trace())]
        new = residual.leading(int((chosen >= basis.shape[1]).sum()))
        return {
            "basis": bases.extend(basis, new.vectors),
            "columns": {**memory["columns"], at.task: sorted(chosen.tolist())},
        }

    def trust_region(self, memories: Sequence[Memory], gradient: Tensor) -> list[int]:
        """Return the old tasks to reuse, best first, given a ``[groups, out, d]`` gradient."""
        norms = dict.fromkeys(memories[0]["columns"], 0.0)
        for memory, group in zip(memories, gradient, strict=True):
            along = (group @ memory["basis"]).square().sum(0)
            for task, columns in memory["columns"].items():
                norms[task] += float(along[columns].sum())
        least = self.trust**2 * float(gradient.square().sum())
        qualified = [task for task, norm in norms.items() if norm >= least and norm > 0]
        return sorted(qualified, key=lambda task: -norms[task])[: self.trusted_tasks]

    def is_intact(self, memory: Memory) -> bool:
        valid = set(range(memory["basis"].shape[1]))
        return super().is_intact(memory) and all(map(valid.issuperset, memory["columns"].values()))
