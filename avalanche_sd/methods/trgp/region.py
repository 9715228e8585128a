"""TRGP's scaling inside a trust region, whose spaces are columns of one basis."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avalanche_sd.maths.bases import stack


class Region:
    """Related tasks share most columns, so rows are taken into their union and back only once.

    Args:
        bases: Each group's basis.
        spaces: For each task, each group's columns.
        like: Gives the device and the precision.
    """

    def __init__(
        self, bases: Sequence[Tensor], spaces: Sequence[Sequence[list[int]]], like: Tensor
    ) -> None:
        unions = [sorted(set().union(*group)) for group in zip(*spaces, strict=True)]
        # A group with fewer columns than another fills up with this last one, which is zero.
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
        """``rows + Σ_j rows S_j offsets_j S_jᵀ``, for ``[groups, n, d]``."""
        # With a direction in each row, picking a task's directions copies whole rows.
        coordinates = (self._directions @ rows.mT).flatten(0, 1)
        changes = torch.zeros_like(coordinates)
        for places, offset in zip(self._places, offsets, strict=True):
            own = coordinates.index_select(0, places).view(*offset.shape[:2], rows.shape[1])
            changes.index_add_(0, places, (offset.mT @ own).flatten(0, 1))
        changes = changes.view(len(rows), -1, rows.shape[1])
        return rows + (changes.mT @ self._directions).to(rows.dtype)
