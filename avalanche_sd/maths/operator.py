"""Applies constraints to gradients, updates or inputs, on the device that holds them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.linalg import complement
from avalanche_sd.maths.pairs import PairTerm
from avalanche_sd.maths.tensors import fill_group, float64_device, upload


def cheapest_form(constraints: Sequence[Constraint]) -> tuple[str, int]:
    """Return the form that applies all of these constraints in the fewest operations.

    The second value is the number of columns in that form's first factor.
    """
    size = len(constraints[0].basis)
    rank = max(each.basis.shape[1] for each in constraints)
    free = size - min(int((each.strengths == 1).sum()) for each in constraints)
    costs = {"basis": 2 * rank, "dense": size, "complement": 2 * free}
    form = min(costs, key=costs.__getitem__)
    return form, {"basis": rank, "dense": size, "complement": free}[form]


class Operator:
    """Applies one constraint per group to tensors of shape ``[groups, n, d]``.

    It multiplies by the basis, by its complement or by the dense ``d x d`` matrix, whichever takes
    the fewest operations. ``form`` names the choice. The factors are computed on the device, and
    nothing is read back, so building an operator causes no synchronisation.

    Args:
        outputs: The ``n`` of a whole update, which only two-sided constraints need.
    """

    def __init__(
        self,
        constraints: Sequence[Constraint],
        device: torch.device,
        dtype: torch.dtype,
        outputs: int = 0,
    ) -> None:
        is_two_sided = any(len(each.pairs) for each in constraints)
        self.pair_term = PairTerm(constraints, outputs, device, dtype) if is_two_sided else None
        size = len(constraints[0].basis)
        self.form, width = cheapest_form(constraints)

        # Groups of lower rank are padded with zeros. BLAS is fastest if directions are contiguous.
        first, *rest = (
            torch.zeros(len(constraints), width, size, dtype=dtype, device=device)
            for _ in range(1 if self.form == "dense" else 2)
        )
        self._factors = [first.mT, *rest]
        for group, constraint in enumerate(constraints):  # singly, since float64 takes much memory
            fill_group(self._factors, group, self._factors_of(constraint, float64_device(device)))

        self._by_group = list(zip(*self._factors, strict=True))
        gains = torch.tensor([each.gain for each in constraints], dtype=dtype, device="cpu")
        has_gains = self.form == "basis" and (gains != 1).any()
        self._gains = upload(gains.view(-1, 1, 1), device) if has_gains else None

    def apply_(self, rows: Tensor, groups: slice = slice(None)) -> Tensor:
        """Constrain ``rows`` in place and return them. They may belong to only some ``groups``.

        The caller must turn off autocast and TF32, as ``exact_products`` does.
        """
        if self.pair_term is None:
            return self._apply_to_inputs_(rows, groups)
        factors = self.pair_term.of_update(rows, groups)
        return self._apply_to_inputs_(rows, groups).baddbmm_(*factors)

    def _apply_to_inputs_(self, rows: Tensor, groups: slice) -> Tensor:
        is_whole = len(rows) == len(self._factors[0])
        first, *rest = self._factors if is_whole else (each[groups] for each in self._factors)
        product = torch.bmm(rows, first)
        if self.form == "dense":
            return rows.copy_(product)
        if self.form == "complement":
            return torch.bmm(product, rest[0], out=rows)
        rows.baddbmm_(product, rest[0])
        return rows if self._gains is None else rows.mul_(self._gains[groups])

    def applied(self, rows: Tensor, group: int) -> Tensor:
        """Return a constrained copy of one group's ``[n, d]`` rows, without the ``pair_term``."""
        first, *rest = self._by_group[group]
        product = torch.mm(rows, first)
        if self.form != "basis":
            return torch.mm(product, rest[0]) if rest else product
        rows = torch.addmm(rows, product, rest[0])
        return rows if self._gains is None else rows.mul_(self._gains[group])

    def _factors_of(self, constraint: Constraint, device: torch.device) -> list[Tensor]:
        if self.form == "complement":
            columns = _open_directions(constraint, device)
            return [columns, columns.T * constraint.gain]
        columns = upload(constraint.basis, device)
        removal = (-columns * upload(constraint.strengths, device)).T
        if self.form == "basis":
            return [columns, removal]
        identity = torch.eye(len(columns), dtype=columns.dtype, device=device)
        return [(identity + columns @ removal) * constraint.gain]


def _open_directions(constraint: Constraint, device: torch.device) -> Tensor:
    """Return the directions in which the weight may still move, as the columns of ``F``.

    ``F Fᵀ = I - U diag(strengths) Uᵀ``, which is the constraint without its gain. ``F`` holds the
    orthogonal complement of the basis, followed by each soft direction scaled by
    ``sqrt(1 - strength)``.
    """
    soft = constraint.strengths < 1
    slack = constraint.basis[:, soft] * (1 - constraint.strengths[soft]).sqrt()
    return torch.cat([complement(upload(constraint.basis, device)), upload(slack, device)], dim=1)
