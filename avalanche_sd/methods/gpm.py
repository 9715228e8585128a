"""Gradient Projection Memory (Saha, Garg and Roy, ICLR 2021)."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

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
    threshold_step: Annotated[Real, Field(ge=0, le=1)] = 0.0
    #: If set, each eigenvector of the summed covariances is held at ``λ / (λ + softness)``.
    softness: Positive | None = None

    epsilons: ClassVar[tuple[float, float]] = (0.99, 0.92)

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
        fits = not self.softness or memory["ranking"].shape[1] == len(memory["basis"])
        return super().is_intact(memory) and fits

    def grow(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        """The historic space after one more task."""
        residual = covariance.outside(memory["basis"]).spectrum()
        new = residual.leading(energy_rank(residual.values, self.share(at), covariance.trace()))
        return {"basis": bases.extend(memory["basis"], new.vectors)}

    def share(self, at: Position) -> float:
        """The threshold of this layer and task."""
        return threshold_of(self.threshold, at.layer) + at.task * self.threshold_step

    def rank(self, values: Tensor, epsilon: float, whole: Covariance) -> int:
        return len(values) if epsilon == 1 else energy_rank(values, epsilon, float(values.sum()))

    def check(self, layers: Sequence[str]) -> None:
        check_patterns(self.threshold, layers)

    def check_epsilon(self, name: str, epsilon: float) -> None:
        if epsilon > 1:
            raise InputError(f"{name} is a share of energy here, so at most 1 (got {epsilon}).")
