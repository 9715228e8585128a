"""Adam-NSCL: training in the null space of the covariance (Wang, Li, Sun and Xu, CVPR 2021)."""

from typing import Annotated, ClassVar, Self

from pydantic import Field
from torch import Tensor

from avalanche_sd.engine.extension import Extension
from avalanche_sd.engine.method import Memory, Method, Position
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.ranks import ratio_rank
from avalanche_sd.methods.extensions.norm_ewc import NormEWC
from avalanche_sd.utils.settings import Count, NonNegative, Real

Ratio = Annotated[Real, Field(ge=1)]


class AdamNSCLMethod(Method):
    """Protects each eigenvector of the summed covariance whose eigenvalue is not near the least."""

    ratio: Ratio | None = None
    """Eigenvalues up to this multiple of the smallest are free. It is the paper's ``a``. ``None``
    means the method's default, 10 for Adam-NSCL, or under Space Decoupling its ε for I."""
    floor: Annotated[Real, Field(ge=1e-12, le=1)] = 1e-7
    """The smallest eigenvalue counts as at least this share of the largest. Below that it is
    rounding noise, and each device would pick another space."""
    frobenius_gain: bool = True
    """Whether to divide steps by the Frobenius norm of the projection matrix, as the published
    learning rates assume."""
    norm_penalty: NonNegative = 100.0
    """The weight of the EWC penalty on normalisation layers."""
    average_batches: bool = False
    """Whether to take each batch's mean input for one example, as the authors' code does."""
    samples: Count | None = None
    hold_norms: bool = False

    default_ratio: ClassVar[float] = 10.0
    epsilons: ClassVar[tuple[float, float]] = (5.0, 12.0)
    restarts_optimizer: ClassVar[bool] = True
    baseline_preset: ClassVar[str] = "naive-adam"

    @property
    def uses_batch_means(self) -> bool:
        return self.average_batches

    def make_extensions(self) -> list[Extension]:
        return [NormEWC(weight=self.norm_penalty)]

    def empty(self, size: int) -> Memory:
        memory = super().empty(size)
        # The sum is also what Space Decoupling ranks by, so it is stored once, under that name.
        return {**memory, "ranking": memory["basis"].T}

    def remember(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        total = Covariance(memory["ranking"]) + covariance.without_rows()
        return {"basis": self.historic_space(memory, total, at), "ranking": total.matrix}

    def historic_space(self, memory: Memory, total: Covariance, at: Position) -> Tensor:
        """Return the directions to protect, given the sum of all tasks' covariances."""
        spectrum = total.spectrum()
        return spectrum.leading(self.rank(spectrum.values, self.ratio_at(at), total)).vectors

    def ratio_at(self, at: Position) -> float:
        return self.ratio or self.default_ratio

    def rank(self, values: Tensor, epsilon: float, whole: Covariance) -> int:
        return ratio_rank(values, epsilon, self.smallest(whole))

    def smallest(self, covariance: Covariance) -> float:
        """Return the smallest eigenvalue, or the floor if that is higher."""
        values = covariance.eigenvalues()
        smallest = 0.0 if covariance.is_thin else float(values[-1])
        return max(smallest, self.floor * float(values[0]))

    def gain(self, strengths: Tensor, size: int) -> float:
        if not self.frobenius_gain:
            return 1.0
        squared_norm = size - len(strengths) + float((1 - strengths).square().sum())
        return squared_norm**-0.5 if squared_norm else 0.0

    def weigh(self, covariance: Covariance) -> Covariance:
        return covariance

    def under_decoupling(self, stability_epsilon: float | None) -> Self:
        """Unless ``ratio`` is set, use I's ε for it, so that S̄ holds all that Î could keep.

        An ε below 1 truncates nothing and is no valid ratio, so it leaves the default as it is.
        """
        epsilon = self.epsilons[0] if stability_epsilon is None else stability_epsilon
        return self if self.ratio or epsilon < 1 else self.model_copy(update={"ratio": epsilon})

    def is_intact(self, memory: Memory) -> bool:
        return super().is_intact(memory) and memory["ranking"].shape[1] == len(memory["basis"])
