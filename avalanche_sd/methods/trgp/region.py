"""Applies TRGP's scaling matrices to the subspaces of the old tasks in a trust region."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from avalanche_sd.maths.bases import stack
from avalanche_sd.maths.tensors import upload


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
        directions = pad(columns, (0, 1)).mT.to(like.dtype).contiguous()
        self._directions = upload(directions, like.device)

        #: For each old task, the row of each of its directions among all groups' ``_directions``.
        self._places = []
        for space in spaces:
            places = torch.full((len(space), max(map(len, space))), spare, device="cpu")
            for group, (own, union) in enumerate(zip(space, unions, strict=True)):
                places[group, : len(own)] = torch.searchsorted(
                    *map(places.new_tensor, (union, own))
                )
                places[group] += group * (spare + 1)
            self._places.append(upload(places, like.device))
        self._zero = like.new_zeros(()).expand(len(bases) * (spare + 1) ** 2)
        self._cells: list[Tensor] = []

    def fits(self, weight: Tensor) -> bool:
        return (self._directions.device, self._directions.dtype) == (weight.device, weight.dtype)

    def prepare_merging(self) -> None:
        """Keep the index that ``scale_weight`` needs. It is as large as the matrices themselves."""
        self._cells = self._cells or self._cells_by_pair()

    def scale_weight(self, rows: Tensor, offsets: Sequence[Tensor]) -> Tensor:
        """Return ``rows + Σ_j rows S_j offsets_j S_jᵀ``, for rows of shape ``[groups, n, d]``.

        The offsets are added up in one matrix first, which takes the fewest operators and products.
        """
        merged, width = self._zero, self._directions.shape[1]
        # With two terms at most for each cell, the sum does not depend on a GPU's order of adding.
        for pair, cells in enumerate(self._cells or self._cells_by_pair()):
            entries = torch.cat([offset.flatten() for offset in offsets[2 * pair : 2 * pair + 2]])
            merged = merged.index_add(0, cells, entries)
        coordinates = torch.bmm(rows, self._directions.mT)
        changes = torch.bmm(coordinates, merged.view(-1, width, width))
        return torch.baddbmm(rows, changes, self._directions)

    def scale_inputs(self, inputs: Tensor, offsets: Sequence[Tensor]) -> Tensor:
        """Scale a layer's inputs, so that its own weight gives the scaled one's outputs.

        Each offset is applied by itself. For a few rows, merging would cost more than that.
        """
        rows, directions = inputs.reshape(-1, inputs.shape[-1]), self._directions[0]
        coordinates = rows @ directions.T
        changes = torch.zeros_like(coordinates)
        for places, offset in zip(self._places, offsets, strict=True):
            places = places.expand(len(rows), -1)
            changes.scatter_add_(
                1, places, linear(coordinates.gather(1, places), offset.squeeze(0))
            )
        return torch.addmm(rows, changes, directions).view_as(inputs)

    def _cells_by_pair(self) -> list[Tensor]:
        """Return the place of each matrix entry in the merged matrix, for two tasks at a time."""
        width = self._directions.shape[1]
        kind = torch.int32 if len(self._zero) < 2**31 else torch.int64
        places = [each.to(kind) for each in self._places]
        cells = [(each[:, :, None] * width + each[:, None] % width).flatten() for each in places]
        return [torch.cat(cells[start : start + 2]) for start in range(0, len(cells), 2)]
