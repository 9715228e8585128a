"""Gradient Projection Memory (Saha, Garg and Roy, ICLR 2021)."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from avalanche_sd.engine.method import Memory, Method, Position
from avalanche_sd.errors import InputError, setting
from avalanche_sd.maths import bases
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.ranks import energy_rank, numerical_rank
from avalanche_sd.methods.thresholds import DEFAULT, Threshold, check_patterns, threshold_of
from avalanche_sd.methods.two_sided import Importance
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
    two_sided: bool = False
    """Whether soft strengths also depend on the output direction: λ is multiplied by how much that
    direction matters to the old tasks' outputs, from 0.1 upwards and 1 on average. It needs a
    ``softness``."""

    @model_validator(mode="after")
    def _check_two_sided(self) -> Self:
        if self.two_sided and self.softness is None:
            raise InputError(
                f"Two-sided strengths are soft. Set {setting('method.softness', 0.003)} too."
            )
        return self

    @property
    def uses_output_gradients(self) -> bool:  # type: ignore[override]
        return self.two_sided

    def empty(self, size: int) -> Memory:
        memory = super().empty(size)
        if self.two_sided:
            memory["outputs"] = Importance.empty()._asdict()
        return {**memory, "ranking": memory["basis"].T} if self.softness else memory

    def remember(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        grown = self.grow(memory, covariance, at)
        if self.two_sided:
            importance = Importance(**memory["outputs"]).plus(at.output_gradients)
            grown = {**grown, "outputs": importance._asdict()}
        return {**grown, "ranking": self.ranking(memory, covariance)} if self.softness else grown

    def constrain(self, memory: Memory) -> Constraint:
        if self.softness is None:
            return super().constrain(memory)
        ranking = Covariance(memory["ranking"])
        spectrum = ranking.spectrum()
        used = spectrum.leading(numerical_rank(spectrum.values, ranking.trace()))
        if self.two_sided:
            return Importance(**memory["outputs"]).constraint(used, self.softness)
        return Constraint(used.vectors, used.values / (used.values + self.softness))

    def is_intact(self, memory: Memory) -> bool:
        different = memory.keys() ^ self.empty(0).keys()
        if different and different <= {"ranking", "outputs"}:
            what = "a softness" if "ranking" in different else "two-sided strengths"
            raise InputError(
                f"Only one of the state and this projector has {what}. Build the projector as "
                "the one that saved the state."
            )
        if self.two_sided and not Importance(**memory["outputs"]).is_intact:
            return False
        fits = not self.softness or memory["ranking"].shape[1] == len(memory["basis"])
        return super().is_intact(memory) and fits

    def grow(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        """Return the memory after one more task, without the entries of the soft strengths."""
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
