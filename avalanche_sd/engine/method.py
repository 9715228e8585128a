"""What a method is: pure functions from a layer's covariances to a constraint."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from avalanche_sd.maths import bases
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.utils.settings import Count, Patterns, Settings

#: What a method keeps for one layer: tensors, in dicts and lists. It is replaced, never edited.
#: ``memory["basis"]`` is always the historic space S̄.
Memory = dict[str, Any]


class Position(NamedTuple):
    """Which layer is being remembered, after how many earlier tasks."""

    layer: str
    task: int
    #: How many tasks there will be, if that is known.
    tasks: int | None = None


class Rule(Settings):
    """A method's settings and formulas. It never sees a model, an optimizer or Avalanche."""

    def check(self, layers: Sequence[str]) -> None:
        """Raise ``InputError`` if the settings do not fit a model with these layers."""

    def empty(self, size: int) -> Memory:
        """The memory of a layer with ``size`` inputs, before any task."""
        return {"basis": bases.empty(size)}

    def is_intact(self, memory: Memory) -> bool:
        """Whether the parts of a loaded memory fit each other."""
        size, rank = memory["basis"].shape
        return rank <= size

    @abstractmethod
    def remember(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        """The memory after one more task, whose inputs have this covariance."""

    def constrain(self, memory: Memory) -> Constraint:
        """What later steps must obey. By default: stay out of S̄ altogether."""
        basis = memory["basis"]
        strengths = basis.new_ones(basis.shape[1])
        return Constraint(basis, strengths, self.gain(strengths, len(basis)))

    def gain(self, strengths: Tensor, size: int) -> float:
        """The factor on a step that has been constrained with these strengths."""
        return 1.0


class Method(Rule):
    """A method that Space Decoupling can wrap, by lending it its rank rule."""

    #: Examples per task that its covariance is built from; ``None`` means all.
    samples: Count | None = 125
    #: Patterns of the modules to project, where the rest is held still; ``None`` means all.
    include: Patterns | None = None
    #: Patterns of the modules to leave unprotected.
    exclude: Patterns = ()
    hold_norms: bool = True

    #: Whether it forms ``d x d`` matrices even from fewer than ``d`` rows.
    needs_dense_covariance: ClassVar[bool] = False
    #: Space Decoupling's ε for I and for R, in the units of ``rank``.
    epsilons: ClassVar[tuple[float, float]]

    @abstractmethod
    def rank(self, values: Tensor, epsilon: float, whole: Covariance) -> int:
        """How many of ``values``, the spectrum of ``whole`` inside a subspace, to keep."""

    def check_epsilon(self, name: str, epsilon: float) -> None:
        """Raise ``InputError`` if ``rank`` cannot work with this ε."""

    def under_decoupling(self, stability_epsilon: float | None) -> Self:
        """The method, with any defaults that differ under Space Decoupling."""
        return self

    def weigh(self, covariance: Covariance) -> Covariance:
        """A task's part in the covariance that ranks directions. By default all weigh alike."""
        return covariance.normalised()

    def ranking(self, memory: Memory, covariance: Covariance) -> Tensor:
        """``memory["ranking"]``, the sum of the tasks' parts, with this task's added."""
        return (Covariance(memory["ranking"]) + self.weigh(covariance).without_rows()).matrix

    def task_space(self, covariance: Covariance, at: Position) -> Tensor:
        """The space S_t: what the method would protect if this task were the only one."""
        return self.remember(self.empty(covariance.size), covariance, at)["basis"]
