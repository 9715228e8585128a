"""Space Decoupling (Zhao et al., CVPR 2023), reconstructed from its abstract and supplement.

The historic space S̄ splits into a stability space I, where the tasks' spaces intersect, and a
plasticity space R, the rest. Each is truncated by its own ε, to Î and R̂, and protected with its
own slack ζ.

Two additions are ours, and a fixed ``min_cosine`` turns both off. Without them SD forgets more than
its base wherever tasks are less alike than those of Split CIFAR-100: the tolerance of the
intersection follows the data, and R is truncated only as far as new tasks use the old directions.
"""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from avalanche_sd.engine.checks import checked_constraint, checked_memory
from avalanche_sd.engine.method import Memory, Method, Position, Rule
from avalanche_sd.errors import InputError
from avalanche_sd.maths import bases
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.linalg import Spectrum, eigh, product
from avalanche_sd.methods.overlap import ENTRY, Overlap, energy_share, stored_overlap
from avalanche_sd.utils.settings import NonNegative, Real, Settings, Share

Zeta = Annotated[Real, Field(ge=0, le=1)]


class SpaceDecoupling(Settings):
    """Settings of Space Decoupling. ``SpaceDecoupling()`` has the paper's ε and ζ.

    Attributes:
        stability_epsilon: ε for I, in the base method's units. ``None`` is the paper's value for
            that method: for GPM, SGP and TRGP 0.99 of the energy in I, where 1 keeps all; for the
            null-space methods 5 times the smallest eigenvalue, where 0 keeps all.
        plasticity_epsilon: ε for R. ``None`` is 0.92 for GPM, SGP and TRGP, and 12 for the
            null-space methods.
        stability_zeta: ζ, the slack on Î. 0 is hard projection.
        plasticity_zeta: ζ on R̂.
        strength: How strongly a direction with eigenvalue λ is protected: ``λ / (λ + ζ)`` for
            ``"ridge"``, ``1 - ζ`` for ``"constant"``.
        min_cosine: The cosine from which a direction counts as shared by two spaces. ``None``
            adapts to each layer and task: the cosine is that of the task's inputs to their own
            space, and R is truncated in proportion to the task's overlap with the earlier ones.
            With a number, R's ε applies in full. 0.999 fits the paper's table of dimensions.
        accumulate: Whether I keeps earlier tasks' overlaps too, and not only the latest.
        forced: Whether I takes in the ``k₁ + k₂ - d`` directions that any two spaces of ``k₁`` and
            ``k₂`` dimensions must share. ``False`` with ``accumulate`` fits the paper's table best.
        split: ``False`` leaves I empty, so that R's ε and ζ apply to all of S̄. For ablations.
    """

    stability_epsilon: NonNegative | None = None
    plasticity_epsilon: NonNegative | None = None
    stability_zeta: Zeta = 1e-6
    plasticity_zeta: Zeta = 5e-5
    strength: Literal["ridge", "constant"] = "ridge"
    min_cosine: Share | None = None
    accumulate: bool = False
    forced: bool = True
    split: bool = True


class Decoupled(Rule):
    """Wraps any method in Space Decoupling.

    It adds the entries ``"stability"``, ``"ranking"`` and ``"task_overlap"`` to the method's
    memory, and restricts the method's constraint to Î and R̂.
    """

    base: Method
    settings: SpaceDecoupling

    optional_entries: ClassVar[frozenset[str]] = frozenset([ENTRY])

    @property
    def epsilons(self) -> tuple[float, float]:
        stability, plasticity = self.settings.stability_epsilon, self.settings.plasticity_epsilon
        return (
            self.base.epsilons[0] if stability is None else stability,
            self.base.epsilons[1] if plasticity is None else plasticity,
        )

    @model_validator(mode="after")
    def _check_base(self) -> Self:
        if self.base.uses_output_gradients:
            raise InputError(
                "Space Decoupling splits only the input space, so it cannot be combined "
                "with two-sided strengths. Turn one of the two off."
            )
        for part, epsilon in zip(("stability", "plasticity"), self.epsilons, strict=True):
            self.base.check_epsilon(f"decoupling.{part}_epsilon", epsilon)
        if taken := {"stability", ENTRY} & self.base.empty(0).keys():
            raise InputError(
                f"{type(self.base).__name__} stores {min(taken)!r} in its memory, which Space "
                "Decoupling uses. Rename that key."
            )
        return self

    def check(self, layers: Sequence[str]) -> None:
        self.base.check(layers)

    def is_intact(self, memory: Memory) -> bool:
        sizes = {len(memory["basis"]), len(memory["stability"]), memory["ranking"].shape[1]}
        overlap = stored_overlap(memory)
        is_in_range = overlap is None or all(0 <= value <= 1 for value in overlap[1:])
        return self.base.is_intact(memory) and len(sizes) == 1 and is_in_range

    def empty(self, size: int) -> Memory:
        nothing = bases.empty(size)
        return {**self.base.empty(size), "stability": nothing, "ranking": nothing.T}

    def remember(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        grown = checked_memory(self.base, self._base_memory(memory), covariance, at)
        added: Memory = {"stability": memory["stability"]}
        if self.settings.split:
            added = self._split(memory, grown["basis"], covariance, at)
        ranking = self.base.ranking(memory, covariance)
        if "ranking" in grown and torch.equal(ranking, grown["ranking"]):
            ranking = grown["ranking"]  # whose eigenvalues are known
        return {**grown, **added, "ranking": ranking}

    def constrain(self, memory: Memory) -> Constraint:
        ranking = Covariance(memory["ranking"]).normalised()
        stability = memory["stability"]
        plasticity = bases.without(memory["basis"], stability)
        stable = self._approximate(stability, self.epsilons[0], ranking)
        plastic = self._approximate(plasticity, self.epsilons[1], ranking, self._freed(memory))
        own = checked_constraint(self.base, self._base_memory(memory))
        basis, strengths = _restrict(
            own,
            memory["basis"],
            torch.cat([stable.vectors, plastic.vectors], dim=1),
            torch.cat(
                [
                    self._strengths(stable.values, self.settings.stability_zeta),
                    self._strengths(plastic.values, self.settings.plasticity_zeta),
                ]
            ),
        )
        spaces = {
            "I": stability.shape[1],
            "I_hat": len(stable.values),
            "R": plasticity.shape[1],
            "R_hat": len(plastic.values),
        }
        # A gain that comes from the method's formula is computed anew for these strengths.
        follows_formula = own.gain == self.base.gain(own.strengths, len(basis))
        gain = self.base.gain(strengths, len(basis)) if follows_formula else own.gain
        return Constraint(basis, strengths, gain, spaces)

    def _base_memory(self, memory: Memory) -> Memory:
        """Return the memory as the method would have it without Space Decoupling."""
        return {key: memory[key] for key in self.base.empty(0)}

    def _split(self, memory: Memory, grown: Tensor, covariance: Covariance, at: Position) -> Memory:
        """Return the entries for I and for the task's overlap. ``grown`` is the new S̄."""
        historic, own = memory["basis"], self.base.task_space(covariance, at)
        tolerance = self._tolerance(covariance, own)
        met, cosines = bases.intersect_with_cosines(historic, own, tolerance)
        if not self.settings.forced:  # those have the cosine 1, and so come first
            met = met[:, max(0, historic.shape[1] + own.shape[1] - len(own)) :]
        if self.settings.accumulate:
            met = bases.add(memory["stability"], met, tolerance)
        # A method may recompute S̄ rather than grow it, and I must stay inside.
        entries: Memory = {"stability": bases.intersect(grown, met, tolerance)}
        if len(cosines):
            largest, median, smallest = cosines.quantile(cosines.new_tensor([1, 0.5, 0])).tolist()
            energy = energy_share(covariance, historic)
            overlap = Overlap(at.task, energy, largest, median, smallest, tolerance)
            entries[ENTRY] = overlap._asdict()
        return entries

    def _tolerance(self, covariance: Covariance, own: Tensor) -> float:
        """Return the cosine from which a direction counts as lying in the task's ``own`` space.

        The method takes the task's inputs to lie in that space, so by default any direction does
        that is as near as they are. The root of their share of energy in it is their cosine to it.
        """
        if self.settings.min_cosine is not None:
            return self.settings.min_cosine
        return min(bases.MIN_COSINE, energy_share(covariance, own) ** 0.5)

    def _freed(self, memory: Memory) -> float:
        """Return the share that is set free of the directions that R's ε would cut.

        Freeing an old direction always costs the old tasks, but helps only tasks that use the old
        directions. So by default the share is that of the newest task's energy in them.
        """
        overlap = stored_overlap(memory)
        adapts = self.settings.min_cosine is None and self.settings.split
        return overlap.energy if overlap and adapts else 1.0

    def _approximate(
        self, space: Tensor, epsilon: float, ranking: Covariance, freed: float = 1.0
    ) -> Spectrum:
        """Return the leading directions of ``space``, as many as the method's rank rule keeps.

        Of those that the rule cuts, only the weakest share ``freed`` is left out.
        """
        spectrum, size = ranking.spectrum_inside(space), space.shape[1]
        cut = size - self.base.rank(spectrum.values, epsilon, ranking)
        return spectrum.leading(size - round(freed * cut))

    def _strengths(self, values: Tensor, zeta: float) -> Tensor:
        """Return the strength of each direction. The supplement gives ζ but not this formula."""
        if self.settings.strength == "constant" or zeta == 0:
            return torch.full_like(values, 1 - zeta)
        return values / (values + zeta)


def decouple(method: Method, settings: SpaceDecoupling | None) -> Rule:
    """Return the method under Space Decoupling, or as it is if ``settings`` is ``None``."""
    if settings is None:
        return method
    if not isinstance(settings, SpaceDecoupling):
        raise InputError(f"decoupling should be SpaceDecoupling() or None (got {settings!r}).")
    return Decoupled(base=method.under_decoupling(settings.stability_epsilon), settings=settings)


def _restrict(
    base: Constraint, historic: Tensor, kept: Tensor, strengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the eigenvectors and eigenvalues of ``K D^½ (Kᵀ A K) D^½ Kᵀ``.

    ``K`` is ``kept``, ``D`` holds the ``strengths``, and ``A`` is what ``base`` removes.
    """
    if base.is_hard and torch.equal(base.basis, historic):  # A is the identity on K
        return kept, strengths
    half = strengths.sqrt()[:, None] * product(kept.T, base.basis) * base.strengths.sqrt()
    values, rotation = eigh(product(half, half.T))
    return product(kept, rotation), values.clamp(max=1)
