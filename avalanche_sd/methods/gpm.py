"""Gradient Projection Memory (Saha, Garg and Roy, ICLR 2021)."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from avalanche_sd.engine.method import Memory, Method, Position
from avalanche_sd.errors import InputError
from avalanche_sd.maths import bases
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.ranks import energy_rank, numerical_rank
from avalanche_sd.methods.thresholds import DEFAULT, Threshold, check_patterns, threshold_of
from avalanche_sd.utils.settings import Positive, Real


class GPMMethod(Method):
    """Grows the basis by the fewest directions that cover ``threshold`` of each task's energy."""

    threshold: Threshold = DEFAULT
    """The share of each task's input energy that the basis must cover. At 1 it protects all that
    the data spans. A dict sets it by module name or pattern: an exact name wins, then the longest
    pattern, and other layers get the default."""
    threshold_step: Annotated[Real, Field(ge=0, le=1)] = 0.0
    """This is added to the threshold with each task, up to 1."""
    softness: Positive | None = None
    """If set, every direction is protected with the strength ``λ / (λ + softness)``, where λ is its
    share of a task's energy, summed over the tasks."""

    def empty(self, size: int) -> Memory:
        memory = super().empty(size)
        return {**memory, "ranking": memory["basis"].T} if self.softness else memory

    def remember(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        grown = self.grow(memory, covariance, at)
        return {**grown, "ranking": self.ranking(memory, covariance)} if self.softness else grown

    def constrain(self, memory: Memory) -> Constraint:
        if self.softness is None:
            return super().constrain(memory)
        ranking = Covariance(memory["ranking"])
        spectrum = ranking.spectrum()
        values, vectors = spectrum.leading(numerical_rank(spectrum.values, ranking.trace()))
        return Constraint(vectors, values / (values + self.softness))

    def is_intact(self, memory: Memory) -> bool:
        if memory.keys() ^ self.empty(0).keys() == {"ranking"}:
            raise InputError(
                "Only one of the state and this projector has a softness. Build the projector as "
                "the one that saved the state."
            )
        fits = not self.softness or memory["ranking"].shape[1] == len(memory["basis"])
        return super().is_intact(memory) and fits

    def grow(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        """Return the memory after one more task, without its ``"ranking"``."""
        residual = covariance.outside(memory["basis"]).spectrum()
        new = residual.leading(
            energy_rank(residual.values, self.threshold_at(at), covariance.trace())
        )
        return {"basis": bases.extend(memory["basis"], new.vectors)}

    def threshold_at(self, at: Position) -> float:
        """Return the threshold for this layer and task. A value above 1 acts as 1."""
        return threshold_of(self.threshold, at.layer) + at.task * self.threshold_step

    def check(self, layers: Sequence[str]) -> None:
        check_patterns(self.threshold, layers)
