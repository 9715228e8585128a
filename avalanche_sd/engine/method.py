"""What a method is: settings, and pure functions from a layer's covariances to a constraint."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from avalanche_sd.errors import InputError
from avalanche_sd.maths import bases
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.ranks import energy_rank
from avalanche_sd.utils.settings import Count, Patterns, Settings

#: What a method keeps for one layer: float64 CPU tensors and plain data, in dicts and lists. It
#: is replaced after each task, never edited. ``memory["basis"]`` is always the historic space S̄,
#: which holds the input directions of all tasks so far.
Memory = dict[str, Any]


class Position(NamedTuple):
    """Which layer is being remembered, where in the stream of tasks, and its output gradients."""

    #: The name of the layer's module.
    layer: str
    #: The number of tasks that were remembered before this one.
    task: int
    #: The total number of tasks, if that is known.
    tasks: int | None = None
    #: If the method ``uses_output_gradients``, the covariance ``G`` of the gradients at the layer's
    #: output. If ``c`` is added to that output, the squares of the changes in the model's outputs
    #: sum to about ``cᵀ G c`` over the examples. It is ``None`` where that is not known: for a
    #: layer that no gradient reaches, and for the down-projection of a LoRA adapter.
    output_gradients: Covariance | None = None


class Rule(Settings):
    """The formulas that the engine applies to each layer. They never see a model or an optimizer.

    A rule is either a ``Method`` or a wrapper around one, such as Space Decoupling.
    """

    #: The entries that a memory may have besides those of the empty one.
    optional_entries: ClassVar[frozenset[str]] = frozenset()
    #: Whether ``remember`` gets ``at.output_gradients``, and constraints may be two-sided.
    uses_output_gradients: ClassVar[bool] = False

    def check(self, layers: Sequence[str]) -> None:
        """Raise ``InputError`` if the settings do not fit a model with these layer names."""

    def empty(self, size: int) -> Memory:
        """Return the memory of a layer with ``size`` inputs, before any task."""
        return {"basis": bases.empty(size)}

    def is_intact(self, memory: Memory) -> bool:
        """Return whether the entries of a memory fit each other. Loading a state checks this."""
        size, rank = memory["basis"].shape
        return rank <= size

    @abstractmethod
    def remember(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        """Return the memory after one more task, whose inputs to the layer have this covariance."""

    def constrain(self, memory: Memory) -> Constraint:
        """Return the constraint on later steps. By default they are projected out of all of S̄."""
        basis = memory["basis"]
        strengths = basis.new_ones(basis.shape[1])
        return Constraint(basis, strengths, self.gain(strengths, len(basis)))

    def gain(self, strengths: Tensor, size: int) -> float:
        """Return the factor that multiplies a step after it is projected with these strengths."""
        return 1.0


class Method(Rule):
    """The base class of gradient-projection methods. Each field of a subclass is a setting.

    A subclass defines ``remember``, and may override ``empty`` and ``constrain``. Anything that
    needs the model itself goes in an extension, which ``make_extensions`` returns. Space
    Decoupling calls the functions from ``rank`` on.
    """

    samples: Count | None = 125
    """The examples of each task that its covariances are built from. ``None`` means all."""
    include: Patterns | None = None
    """Patterns of the modules to project. The others are frozen. ``None`` projects all."""
    exclude: Patterns = ()
    """Patterns of the modules to leave unprotected."""
    hold_norms: bool = True
    """Whether normalisation layers are frozen after the first task."""

    overridable: ClassVar = ("empty", "remember", "constrain", "make_extensions", "rank")
    #: Whether the method needs a ``d x d`` covariance even for fewer than ``d`` input rows.
    needs_dense_covariance: ClassVar[bool] = False
    #: Whether layers with ``requires_grad=False`` get a basis too, as for adapters on them.
    remembers_frozen_layers: ClassVar[bool] = False
    #: Whether the optimizer's state, such as Adam's moments, is cleared after each task.
    restarts_optimizer: ClassVar[bool] = False
    #: The preset that the baselines take when they are compared with this method.
    baseline_preset: ClassVar[str] = "naive"
    #: Space Decoupling's default ε for I and for R, in the units of ``rank``.
    epsilons: ClassVar[tuple[float, float]] = (0.99, 0.92)

    @property
    def uses_batch_means(self) -> bool:
        """Whether covariances are built from each batch's mean input, and not from its examples."""
        return False

    def make_extensions(self) -> Sequence[Settings]:
        """Return the extensions that are part of this method, such as a penalty on the loss."""
        return []

    def rank(self, values: Tensor, epsilon: float, whole: Covariance) -> int:
        """Return how many of ``values``, the eigenvalues of ``whole`` inside a subspace, to keep.

        By default that is the fewest that cover the share ``epsilon`` of their sum.
        """
        return len(values) if epsilon == 1 else energy_rank(values, epsilon, float(values.sum()))

    def check_epsilon(self, name: str, epsilon: float) -> None:
        """Raise ``InputError`` if ``rank`` cannot work with this ε, whose setting is ``name``."""
        if epsilon > 1 and type(self).rank is Method.rank:
            raise InputError(f"{name} is a share of energy here, so at most 1 (got {epsilon}).")

    def under_decoupling(self, stability_epsilon: float | None) -> Self:
        """Return the method with any defaults that differ under Space Decoupling."""
        return self

    def weigh(self, covariance: Covariance) -> Covariance:
        """Return a task's term in the sum that ranks directions. By default tasks weigh alike."""
        return covariance.normalised()

    def ranking(self, memory: Memory, covariance: Covariance) -> Tensor:
        """Return ``memory["ranking"]`` with this task's term added.

        That entry is the ``matrix`` of a summed covariance, and ``0 x d`` before the first task.
        """
        return (Covariance(memory["ranking"]) + self.weigh(covariance).without_rows()).matrix

    def task_space(self, covariance: Covariance, at: Position) -> Tensor:
        """Return the space S_t: what the method would protect if this task were the only one.

        By default this calls ``remember`` with an empty memory, whatever ``at.task`` is.
        """
        return self.remember(self.empty(covariance.size), covariance, at)["basis"]
