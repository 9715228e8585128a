"""Constraints on a layer's weight updates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from avalanche_sd.errors import InputError
from avalanche_sd.maths.bases import span
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.ranks import numerical_rank


@dataclass(frozen=True, eq=False)
class Constraint:
    """Describes how far a layer's weight update is suppressed along each protected direction.

    A method returns one from ``constrain``, for each group of each layer. An update ``step`` of
    shape ``[out, d]`` becomes ``gain * (step - step U diag(strengths) Uᵀ)``, where ``U`` is the
    basis. ``d`` is the number of inputs of the layer, plus one if it has a bias, which is treated
    as the last column of the weight. Both tensors are moved to float64 on the CPU.

    Attributes:
        basis: The protected input directions, as the orthonormal columns of a ``d x k`` tensor.
            ``k`` may be 0.
        strengths: For each of the ``k`` directions, the fraction of the update along it that is
            removed, from 0 to 1. A direction is *hard* if its strength is exactly 1, and *soft*
            otherwise.
        gain: A factor that scales the whole update after the projection.
        spaces: The dimensions of the subspaces that the constraint was built from, by name. They
            are only used in reports.
    """

    basis: Tensor
    strengths: Tensor
    gain: float = 1.0
    spaces: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        basis, strengths = self.basis, self.strengths
        are_tensors = isinstance(basis, Tensor) and isinstance(strengths, Tensor)
        if not (are_tensors and basis.ndim == 2 and strengths.shape == basis.shape[1:]):
            first, second = (
                f"shape {list(each.shape)}" if isinstance(each, Tensor) else type(each).__name__
                for each in (basis, strengths)
            )
            raise InputError(
                "A Constraint needs a d x k tensor as its basis, and a tensor of k strengths, such "
                f"as basis.new_full((basis.shape[1],), 0.5). It got {first} and {second}."
            )
        for name in ("basis", "strengths"):
            object.__setattr__(self, name, getattr(self, name).to("cpu", torch.float64))
        if not ((self.strengths >= 0) & (self.strengths <= 1)).all():
            raise InputError(
                f"A Constraint's strengths should lie between 0 and 1, but range from "
                f"{float(strengths.min()):g} to {float(strengths.max()):g}. Clamp them, or correct "
                "the method's settings."
            )
        if not 0 <= self.gain < math.inf:
            raise InputError(
                f"A Constraint's gain should be finite and at least 0, not {self.gain}."
            )
        # One fixed vector tests UᵀU = I at a small share of the cost of forming that product.
        probe = torch.ones_like(self.strengths).cumsum(0).sin()
        if not torch.allclose(self.basis.T @ (self.basis @ probe), probe, rtol=0, atol=1e-3):
            raise InputError(
                "The columns of a Constraint's basis should be orthonormal. To grow a basis, "
                "append vectors from covariance.new_directions(basis) to it."
            )

    @property
    def is_hard(self) -> bool:
        """Whether all strengths are 1, so that the update is projected orthogonally."""
        return bool((self.strengths == 1).all())

    @property
    def is_full(self) -> bool:
        """Whether all ``d`` directions are hard, so that the layer can no longer learn."""
        return self.basis.shape[1] == len(self.basis) and self.is_hard

    def hard_part(self) -> "Constraint":
        """Return the constraint with only its hard directions, and a gain of 1.

        This is an orthogonal projection. Applying it any number of times before the full constraint
        does not change the result, whereas soft strengths and the gain compound.
        """
        hard = self.strengths == 1
        return Constraint(self.basis[:, hard], self.strengths[hard])

    def without_last_input(self) -> "Constraint":
        """Return the constraint for the first ``d - 1`` inputs, for use when the bias is frozen.

        A frozen bias cannot offset a change of the weight. So the last coordinate is dropped from
        each protected direction, and an orthonormal basis is rebuilt from what remains.
        """
        is_hard, cut = self.strengths == 1, self.basis[:-1]
        hard = span(cut[:, is_hard])
        soft = Covariance.of((cut * self.strengths.sqrt())[:, ~is_hard].T).outside(hard).spectrum()
        soft = soft.leading(numerical_rank(soft.values, total=1.0))
        strengths = torch.cat([hard.new_ones(hard.shape[1]), soft.values.clamp(max=1)])
        return Constraint(torch.cat([hard, soft.vectors], dim=1), strengths, self.gain)
