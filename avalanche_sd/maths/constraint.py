"""Constraints on a layer's weight updates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from avalanche_sd.errors import InputError
from avalanche_sd.maths.bases import span
from avalanche_sd.maths.covariance import Covariance

#: The cost of a strength that float32 cannot tell from 1. Higher ones would drown out the others.
_HIGHEST_COST = 1e8


@dataclass(frozen=True, eq=False)
class Constraint:
    """Describes how far a layer's weight update is suppressed along each protected direction.

    A method returns one from ``constrain``, for each group of each layer. An update ``step`` of
    shape ``[out, d]`` becomes ``gain * (step - step U diag(strengths) Uᵀ)``, where ``U`` is the
    basis. ``d`` is the number of inputs of the layer, plus one if it has a bias, which is treated
    as the last column of the weight. All tensors are moved to float64 on the CPU.

    A *two-sided* constraint also has ``outputs``. The update's component along each of those is
    treated in the same way, but with its own row of ``pair_strengths`` in place of ``strengths``.

    Attributes:
        basis: The protected input directions, as the orthonormal columns of a ``d x k`` tensor.
            ``k`` may be 0.
        strengths: For each of the ``k`` directions, the fraction of the update along it that is
            removed, from 0 to 1. A direction is *hard* if its strength is exactly 1 for all
            outputs, and *soft* otherwise.
        gain: A factor that scales the whole update after the projection.
        spaces: The dimensions of the subspaces that the constraint was built from, by name. They
            are only used in reports.
        outputs: Output directions, as the orthonormal columns of an ``out x r`` tensor. A step's
            cost grows with ``r``. Only a method that ``uses_output_gradients`` may give them.
        pair_strengths: The ``r x k`` strengths for the pairs of an output and an input direction.
    """

    basis: Tensor
    strengths: Tensor
    gain: float = 1.0
    spaces: Mapping[str, int] = field(default_factory=dict)
    outputs: Tensor | None = None
    pair_strengths: Tensor | None = None

    def __post_init__(self) -> None:
        if not _fit(self.basis, self.strengths, ()):
            raise InputError(
                "A Constraint needs a d x k tensor as its basis, and a tensor of k strengths, such "
                "as basis.new_full((basis.shape[1],), 0.5). It got "
                f"{_described(self.basis, self.strengths)}."
            )
        sides = self.outputs, self.pair_strengths
        if any(each is not None for each in sides) and not _fit(*sides, self.strengths.shape):
            raise InputError(
                "A two-sided Constraint needs an out x r tensor as its outputs, and r x k "
                f"pair_strengths, where k is {len(self.strengths)}. It got {_described(*sides)}."
            )
        for name in ("basis", "strengths", "outputs", "pair_strengths"):
            if (tensor := getattr(self, name)) is not None:
                object.__setattr__(self, name, tensor.to("cpu", torch.float64))
        strengths = self._all_strengths()
        if not ((strengths >= 0) & (strengths <= 1)).all():
            raise InputError(
                f"A Constraint's strengths should lie between 0 and 1, but range from "
                f"{float(strengths.min()):g} to {float(strengths.max()):g}. Clamp them, or correct "
                "the method's settings."
            )
        if not 0 <= self.gain < math.inf:
            raise InputError(
                f"A Constraint's gain should be finite and at least 0, not {self.gain}."
            )
        if not _is_orthonormal(self.basis):
            raise InputError(
                "The columns of a Constraint's basis should be orthonormal. To grow a basis, "
                "append vectors from covariance.new_directions(basis) to it."
            )
        if self.outputs is not None and not _is_orthonormal(self.outputs):
            raise InputError(
                "The columns of a Constraint's outputs should be orthonormal. Use eigenvectors, "
                "such as those of at.output_gradients.spectrum()."
            )

    @property
    def pairs(self) -> Tensor:
        """The ``pair_strengths``, or a ``0 x k`` tensor if the constraint is not two-sided."""
        return self.strengths[None][:0] if self.pair_strengths is None else self.pair_strengths

    @property
    def hard_directions(self) -> Tensor:
        """For each of the ``k`` directions, whether it is hard."""
        return (self._all_strengths() == 1).all(0)

    @cached_property
    def is_hard(self) -> bool:
        """Whether all strengths are 1, so that the update is projected orthogonally."""
        return bool(self.hard_directions.all())

    @property
    def is_full(self) -> bool:
        """Whether all ``d`` directions are hard, so that the layer can no longer learn."""
        return self.basis.shape[1] == len(self.basis) and self.is_hard

    def hard_part(self) -> "Constraint":
        """Return the constraint with only its hard directions, and a gain of 1.

        This is an orthogonal projection. Applying it any number of times before the full constraint
        does not change the result, whereas soft strengths and the gain compound.
        """
        hard = self.hard_directions
        return Constraint(self.basis[:, hard], self.strengths[hard])

    def without_last_input(self) -> "Constraint":
        """Return the constraint for the first ``d - 1`` inputs, for use when the bias is frozen.

        A frozen bias cannot offset a change of the weight. So the last coordinate is dropped from
        each protected direction, and an orthonormal basis is rebuilt from what remains.

        A soft strength ``s`` amounts to the cost ``s / (1 - s)`` for moving along its direction. It
        is the costs that are carried over, since cutting the strengths would weaken them. The
        outputs of a two-sided constraint share the basis of their mean costs, which is exact if
        their costs are multiples of each other.
        """
        is_hard, cut, before = self.hard_directions, self.basis[:-1], self._all_strengths()
        costs = (before / (1 - before)).clamp(max=_HIGHEST_COST)[:, ~is_hard]
        hard, cut = span(cut[:, is_hard]), cut[:, ~is_hard]
        soft = Covariance.of((cut * costs.mean(0).sqrt()).T).new_directions(hard).vectors
        costs = costs @ (cut.T @ soft).square()
        after = pad(costs / (1 + costs), (hard.shape[1], 0), value=1.0)
        return replace(
            self,
            basis=torch.cat([hard, soft], dim=1),
            strengths=after[0],
            pair_strengths=None if self.outputs is None else after[1:],
        )

    def _all_strengths(self) -> Tensor:
        return torch.cat([self.strengths[None], self.pairs])


def _fit(directions: object, strengths: object, further_axes: tuple[int, ...]) -> bool:
    """Return whether ``strengths`` has an entry for each column of ``directions``."""
    return (
        isinstance(directions, Tensor)
        and isinstance(strengths, Tensor)
        and directions.ndim == 2
        and strengths.shape == (directions.shape[1], *further_axes)
    )


def _described(*values: object) -> str:
    return " and ".join(
        f"shape {list(each.shape)}" if isinstance(each, Tensor) else type(each).__name__
        for each in values
    )


def _is_orthonormal(columns: Tensor) -> bool:
    # One fixed vector tests UᵀU = I at a small share of the cost of forming that product.
    probe = columns.new_ones(columns.shape[1]).cumsum(0).sin()
    return torch.allclose(columns.T @ (columns @ probe), probe, rtol=0, atol=1e-3)
