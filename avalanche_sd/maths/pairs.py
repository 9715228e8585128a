"""The part of a two-sided constraint that tells output directions apart."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.tensors import fill_group


class PairTerm:
    """Computes ``V [(Vᵀ D U) ⊙ S] Uᵀ``, which is added to an update ``D`` after its ``Operator``.

    ``V`` holds a constraint's ``outputs`` and ``U`` its basis. ``S`` is
    ``gain * (strengths - pair_strengths)``. The term is returned as two factors, ``V`` and the
    rest. ``V`` has few columns, so two large matrices are never multiplied with each other.

    Args:
        constraints: One for each group. Those that are not two-sided contribute zeros.
        outputs: The outputs of each group. Any that were added since a constraint was built are
            outside all of its output directions.
    """

    def __init__(
        self,
        constraints: Sequence[Constraint],
        outputs: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        count = max(len(each.pairs) for each in constraints)
        rank, size = max(len(each.strengths) for each in constraints), len(constraints[0].basis)
        self._outputs, self._inputs, self._shortfalls = stacks = [
            torch.zeros(len(constraints), *shape, dtype=dtype, device=device)
            for shape in ((count, outputs), (rank, size), (count, rank))
        ]
        for group, each in enumerate(constraints):
            if each.outputs is not None:
                shortfalls = each.gain * (each.strengths - each.pairs)
                fill_group(stacks, group, (each.outputs[:outputs].T, each.basis.T, shortfalls))

    def of_update(self, update: Tensor, groups: slice) -> tuple[Tensor, Tensor]:
        """Return the factors for an update of shape ``[groups, out, d]``."""
        outputs, inputs = self._outputs[groups], self._inputs[groups]
        pairs = torch.bmm(torch.bmm(outputs, update), inputs.mT)
        return outputs.mT, torch.bmm(pairs.mul_(self._shortfalls[groups]), inputs)

    def of_product(self, deltas: Tensor, rows: Tensor, group: int) -> tuple[Tensor, Tensor]:
        """Return the factors for one group's update ``deltasᵀ rows``, without forming that."""
        outputs, inputs = self._outputs[group], self._inputs[group]
        pairs = (outputs @ deltas.T) @ (rows @ inputs.T)
        return outputs.T, pairs.mul_(self._shortfalls[group]) @ inputs
