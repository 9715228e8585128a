"""Applies TRGP's scaling matrices to the subspaces of the old tasks in a trust region."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avalanche_sd.maths.bases import stack


class Region:
    """The subspaces ``S_j`` of the old tasks that one layer reuses, laid out for fast scaling.

    Each subspace is a subset of the columns of the layer's basis, and related tasks share most of
    their columns. So rows are projected onto the union of the columns once, rather than once for
    each task.

    Args:
        bases: Each group's basis.
        spaces: For each old task and each group, the indices of the task's columns in the basis.
        like: A tensor with the device and dtype to compute in.
    """

    def __init__(
        self, bases: Sequence[Tensor], spaces: Sequence[Sequence[list[int]]], like: Tensor
    ) -> None:
        unions = [sorted(set().union(*group)) for group in zip(*spaces, strict=True)]
        # The index of an extra zero column, used to pad groups that have fewer columns than others.
        spare = max(map(len, unions))
        columns = stack([basis[:, union] for basis, union in zip(bases, unions, strict=True)])
        self._directions = torch.nn.functional.pad(columns, (0, 1)).mT.to(like).contiguous()

        self._places = []
        for space in spaces:
            places = torch.full((len(space), max(map(len, space))), spare)
            for group, (own, union) in enumerate(zip(space, unions, strict=True)):
                places[group, : len(own)] = torch.searchsorted(*map(torch.tensor, (union, own)))
                places[group] += group * (spare + 1)
            self._places.append(places.flatten().to(like.device))

    def scaled(self, rows: Tensor, offsets: Sequence[Tensor]) -> Tensor:
        """Return ``rows + Σ_j rows S_j offsets_j S_jᵀ``, for rows of shape ``[groups, n, d]``."""
        # Each direction gets a row, so that selecting a task's directions copies contiguous memory.
        coordinates = (self._directions @ rows.mT).flatten(0, 1)
        changes = torch.zeros_like(coordinates)
        for places, offset in zip(self._places, offsets, strict=True):
            own = coordinates.index_select(0, places).view(*offset.shape[:2], rows.shape[1])
            changes.index_add_(0, places, (offset.mT @ own).flatten(0, 1))
        changes = changes.view(len(rows), -1, rows.shape[1])
        return rows + (changes.mT @ self._directions).to(rows.dtype)
