"""All that a projector puts on a model and its optimizers, and when it comes off again."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch import nn
from torch.optim import Optimizer

from avalanche_sd.engine.enforcement.drift import DriftDetector
from avalanche_sd.engine.enforcement.inputs import InputCopies
from avalanche_sd.engine.enforcement.optimizers import restart_lbfgs
from avalanche_sd.engine.enforcement.step_hooks import StepEvents, StepHooks
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.method import Method
from avalanche_sd.engine.selection import exempt
from avalanche_sd.errors import InputError
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.utils.module_tree import names_by_id


class Protected(NamedTuple):
    """What must be kept: the constraints by layer name, and the names of the frozen tensors."""

    constraints: Mapping[str, Sequence[Constraint]]
    held: frozenset[str]

    def without_exempt(self, model: nn.Module, method: Method) -> Self:
        unprotected, names = exempt(model, method), names_by_id(model)
        constraints = {
            name: self.constraints[name]
            for name, layer in find_layers(model).items()
            if name in self.constraints and names[id(layer.weight)] not in unprotected
        }
        return type(self)(constraints, self.held - unprotected)


class Protection:
    """Holds the step hooks while optimizers are attached, and the drift detector all the time."""

    def __init__(self) -> None:
        self.drift = DriftDetector()
        self._hooks: StepHooks | None = None
        self._input_copies = InputCopies()

    @property
    def hooks(self) -> StepHooks:
        if self._hooks is None:
            raise InputError("The projector is not attached. Call attach(optimizer) first.")
        return self._hooks

    @property
    def optimizers(self) -> list[Optimizer]:
        return [] if self._hooks is None else self._hooks.optimizers

    def attach(
        self, model: nn.Module, optimizer: Optimizer, outer: Any, events: StepEvents
    ) -> None:
        """Hook an optimizer. ``outer`` is the wrapper around it, or the optimizer itself."""
        if self._hooks is None:
            self.drift.check()
            self._hooks = StepHooks(model, self.drift, events)
        self._hooks.attach(optimizer, outer)

    def enforce(self, protected: Protected) -> None:
        if self._hooks is not None:
            self._hooks.enforce(*protected)

    def mark(self, model: nn.Module, protected: Protected) -> None:
        """Enforce this, and take the model's present outputs for those that must stay."""
        self.drift.mark(model, *protected)
        self.enforce(protected)

    def copy_inputs(self, model: nn.Module) -> None:
        """Hand the model copies of its arguments, for as long as an optimizer is attached."""
        if self._hooks is not None:
            self._input_copies.start(model)

    def outdate_optimizers(self, clears_state: bool) -> None:
        """Deal with what optimizers keep from before the task that has just been remembered."""
        if self._hooks is not None:
            self._hooks.mark_wrappers_stale()
        for optimizer in self.optimizers:
            restart_lbfgs(optimizer)  # its history points into directions that are now protected
            if clears_state:
                optimizer.state.clear()

    def detach(self) -> None:
        self._input_copies.stop()
        self.drift.stop_expecting_weights()
        if self._hooks is not None:
            self._hooks.remove()
            self._hooks = None
            self.drift.check()

    def __getstate__(self) -> dict[str, Any]:
        # A copy is detached, because the hooks in a copied model or optimizer are gone.
        return {**self.__dict__, "_hooks": None}
