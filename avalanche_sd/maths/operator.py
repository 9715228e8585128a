"""Applies constraints to gradients, updates or inputs, on the device that holds them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avalanche_sd.maths.bases import stack
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.linalg import complement, float64_device, upload


class Operator:
    """Applies one constraint per group to tensors of shape ``[groups, n, d]``.

    It multiplies by the basis, by its complement or by the dense ``d x d`` matrix, whichever takes
    the fewest operations. ``form`` names the choice. The factors are computed on the device, and
    nothing is read back, so building an operator causes no synchronisation.
    """

    def __init__(
        self, constraints: Sequence[Constraint], device: torch.device, dtype: torch.dtype
    ) -> None:
        size = len(constraints[0].basis)
        ranks = [constraint.basis.shape[1] for constraint in constraints]
        hard = min(int((constraint.strengths == 1).sum()) for constraint in constraints)
        costs = {
            "basis": 2 * size * max(ranks),
            "dense": size * size,
            "complement": 2 * size * (size - hard),
        }
        self.form = min(costs, key=costs.__getitem__)

        place = float64_device(device)
        if self.form == "complement":
            columns = stack([_open_directions(each, place) for each in constraints])
            transposed = columns.mT
        else:
            columns = stack([upload(each.basis, place) for each in constraints])
            strengths = upload(stack([each.strengths[None] for each in constraints]), place)
            transposed = (-columns * strengths).mT
        factors = [columns, transposed]
        if self.form == "dense":
            factors = [torch.eye(size, dtype=columns.dtype, device=place) + columns @ transposed]

        gains = torch.tensor([each.gain for each in constraints], dtype=torch.float64)
        gains, self._gains = gains.view(-1, 1, 1), None
        if self.form != "basis":
            factors[-1] = factors[-1] * upload(gains, place)
        elif (gains != 1).any():
            self._gains = upload(gains.to(dtype), device)
        # BLAS is fastest when each direction is contiguous.
        first, *rest = (upload(factor.to(dtype), device) for factor in factors)
        self._factors = [first.mT.contiguous().mT, *(factor.contiguous() for factor in rest)]

    def apply_(self, rows: Tensor, groups: slice = slice(None)) -> Tensor:
        """Constrain ``rows`` in place and return them. They may belong to only some ``groups``.

        The caller must turn off autocast and TF32, as ``exact_products`` does.
        """
        first, *rest = (factor[groups] for factor in self._factors)
        product = torch.bmm(rows, first)
        if self.form == "dense":
            return rows.copy_(product)
        if self.form == "complement":
            return torch.bmm(product, rest[0], out=rows)
        rows.baddbmm_(product, rest[0])
        return rows if self._gains is None else rows.mul_(self._gains[groups])


def _open_directions(constraint: Constraint, device: torch.device) -> Tensor:
    """Return the directions in which the weight may still move, as the columns of ``F``.

    ``F Fᵀ = I - U diag(strengths) Uᵀ``, which is the constraint without its gain. ``F`` holds the
    orthogonal complement of the basis, followed by each soft direction scaled by
    ``sqrt(1 - strength)``.
    """
    soft = constraint.strengths < 1
    slack = constraint.basis[:, soft] * (1 - constraint.strengths[soft]).sqrt()
    return torch.cat([complement(upload(constraint.basis, device)), upload(slack, device)], dim=1)
