"""Scaled Gradient Projection (Saha and Roy, AAAI 2023)."""

from pydantic import field_validator
from torch.nn.functional import pad

from avalanche_sd.engine.method import Memory, Position
from avalanche_sd.errors import InputError
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.methods.gpm import GPMMethod
from avalanche_sd.utils.settings import NonNegative


class SGPMethod(GPMMethod):
    """Keeps GPM's basis, and protects each direction only as strongly as the tasks rely on it."""

    alpha: NonNegative = 10.0
    """At 0, a direction's importance is proportional to its singular value. The higher it is, the
    more strongly weak directions are protected, and the nearer the method is to GPM."""

    @field_validator("softness", "two_sided")
    @classmethod
    def _refuse_soft_strengths(cls, value: float | None) -> float | None:
        if value:
            raise InputError("SGP has strengths of its own. Leave it out, or use GPM or TRGP.")
        return value

    def empty(self, size: int) -> Memory:
        memory = super().empty(size)
        return {**memory, "importance": memory["basis"].new_zeros(0)}

    def remember(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        basis = super().remember(memory, covariance, at)["basis"]
        importance = pad(memory["importance"], (0, basis.shape[1] - len(memory["importance"])))
        sigma = covariance.energies(basis).sqrt()
        if sigma.any():
            importance = importance + (self.alpha + 1) * sigma / (self.alpha * sigma + sigma.max())
        return {"basis": basis, "importance": importance.clamp(max=1)}

    def constrain(self, memory: Memory) -> Constraint:
        return Constraint(memory["basis"], memory["importance"])

    def is_intact(self, memory: Memory) -> bool:
        return super().is_intact(memory) and memory["importance"].shape == memory["basis"].shape[1:]
