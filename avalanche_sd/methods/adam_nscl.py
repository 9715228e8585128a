"""Adam-NSCL: training in the null space of the covariance (Wang, Li, Sun and Xu, CVPR 2021)."""

from typing import Annotated, ClassVar, Self

from pydantic import Field
from torch import Tensor

from avalanche_sd.engine.method import Memory, Method, Position
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.ranks import ratio_rank
from avalanche_sd.utils.settings import Count, NonNegative, Real

Ratio = Annotated[Real, Field(ge=1)]


class AdamNSCLMethod(Method):
    """Protects each direction of the summed covariance that stands well above the weakest."""

    #: The paper's ``a``: eigenvalues up to this multiple of the smallest are free.
    ratio: Ratio | None = None
    #: The smallest eigenvalue counts as at least this share of the largest.
    floor: Annotated[Real, Field(ge=1e-12, le=1)] = 1e-7
    frobenius_gain: bool = True
    #: The weight of the EWC penalty on norm layers.
    norm_penalty: NonNegative = 100.0
    #: Take each batch's mean for one example, as the authors' code does.
    average_batches: bool = False
    samples: Count | None = None
    hold_norms: bool = False

    default_ratio: ClassVar[float] = 10.0
    epsilons: ClassVar[tuple[float, float]] = (5.0, 12.0)

    def empty(self, size: int) -> Memory:
        memory = super().empty(size)
        # The sum is also what Space Decoupling ranks by, so it is stored once, under that name.
        return {**memory, "ranking": memory["basis"].T}

    def remember(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        total = Covariance(memory["ranking"]) + covariance.without_rows()
        return {"basis": self.historic_space(memory, total, at), "ranking": total.matrix}

    def historic_space(self, memory: Memory, total: Covariance, at: Position) -> Tensor:
        spectrum = total.spectrum()
        return spectrum.leading(self.rank(spectrum.values, self.ratio_at(at), total)).vectors

    def ratio_at(self, at: Position) -> float:
        return self.ratio or self.default_ratio

    def rank(self, values: Tensor, epsilon: float, whole: Covariance) -> int:
        return ratio_rank(values, epsilon, self.smallest(whole))

    def smallest(self, covariance: Covariance) -> float:
        values = covariance.spectrum().values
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
        """By default S̄ holds all that Î could keep. An ε that cuts nothing leaves it alone."""
        epsilon = self.epsilons[0] if stability_epsilon is None else stability_epsilon
        return self if self.ratio or epsilon < 1 else self.model_copy(update={"ratio": epsilon})

    def is_intact(self, memory: Memory) -> bool:
        return super().is_intact(memory) and memory["ranking"].shape[1] == len(memory["basis"])
