"""What is remembered about a model, and the constraints that follow from it."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn

from avalanche_sd.engine.checks import checked_constraint
from avalanche_sd.engine.enforcement.drift import DriftDetector
from avalanche_sd.engine.extension_set import ExtensionSet
from avalanche_sd.engine.installed import Installed
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.layers.norms import running_statistics
from avalanche_sd.engine.method import Method, Rule
from avalanche_sd.engine.new_adapters import with_new_adapters
from avalanche_sd.engine.overview import Overview
from avalanche_sd.engine.selection import exempt
from avalanche_sd.engine.state import State
from avalanche_sd.errors import InputError, ProjectionWarning
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.linalg import computing_on
from avalanche_sd.utils.module_tree import names_by_id, tensors_of

Constraints = Mapping[str, Sequence[Constraint]]


class Protection:
    """Holds the state. A change is computed in full, and only then replaces what was there.

    Args:
        rule: The method itself, or a wrapper around it.
    """

    def __init__(
        self, method: Method, rule: Rule, extensions: ExtensionSet, installed: Installed
    ) -> None:
        self.method, self.rule, self._extensions = method, rule, extensions
        self.bound: nn.Module | None = None
        self.state = State()
        self.constraints: Constraints = {}
        self.drift = DriftDetector(installed)
        #: For each module that is treated as if ``exclude`` named it, what a report says of it.
        self.exemptions: dict[str, str] = {}
        #: Whether norm layers train on each batch's statistics, and keep their running ones.
        self.norms_train_on_batches = False
        self._warnings_given: set[str] = set()

    @property
    def model(self) -> nn.Module:
        if self.bound is None:
            raise InputError("The projector has no model yet. Train first, or set projector.model.")
        return self.bound

    @property
    def is_hard(self) -> bool:
        """Whether every direction of every constraint is hard."""
        return all(each.is_hard for groups in self.constraints.values() for each in groups)

    def enforced(self) -> tuple[Constraints, frozenset[str]]:
        """Return what must be kept: the constraints by layer, and the names of frozen tensors."""
        unprotected, names = exempt(self.model, self.method), names_by_id(self.model)
        constraints = {
            name: self.constraints[name]
            for name, layer in find_layers(self.model).items()
            if name in self.constraints and names[id(layer.weight)] not in unprotected
        }
        held = self.state.held - unprotected
        if self.norms_train_on_batches and self.state.tasks:
            excluded = exempt(self.model, self.method.model_copy(update={"hold_norms": True}))
            held |= running_statistics(self.model) - excluded
        return constraints, held

    def with_new_adapters(self, refuse: bool = True) -> State:
        """Return the state with the model's new LoRA adapters. Its weights must be loaded."""
        by_task = self._extensions.needs_task_labels
        return with_new_adapters(self.state, self.model, self.method, self.rule, by_task, refuse)

    def adopt_adapters(self) -> bool:
        """Protect the model's new LoRA adapters, and return whether it has any."""
        if (state := self.with_new_adapters()) is self.state:
            return False
        self.drift.check()
        self.commit(state)
        self.mark()
        return True

    def commit(self, state: State) -> None:
        """Make this the present state, or raise and change nothing."""
        with self.algebra():
            constraints = {
                name: self.constraints[name]
                if memories is self.state.layers.get(name)
                else [checked_constraint(self.rule, memory) for memory in memories]
                for name, memories in state.layers.items()
            }
        if self.bound is not None:  # first, since a warnings filter may turn one into an error
            self.warn(self._overview(state, constraints))
        self.set(state, constraints)

    def set(self, state: State, constraints: Constraints) -> None:
        self.state, self.constraints = state, constraints
        self._extensions.bind(self.bound, state, constraints)

    def mark(self) -> None:
        """Take the model's present outputs for those that must stay."""
        self.drift.mark(self.model, *self.enforced())

    def overview(self) -> Overview:
        return self._overview(self.state, self.constraints)

    def _overview(self, state: State, constraints: Constraints) -> Overview:
        treatments = self._extensions.reports(self.model, state)["treatments"] | self.exempted()
        return Overview(self.model, self.method, state, constraints, treatments)

    def exempted(self) -> dict[str, str]:
        """Return the treatment of each tensor in the modules of ``exemptions``."""
        return {
            name: treatment
            for module, treatment in self.exemptions.items()
            for name in tensors_of(self.model)
            if name.startswith(f"{module}.")
        }

    def warn(self, overview: Overview) -> None:
        for concern in overview.concerns():
            if concern not in self._warnings_given:
                warnings.warn(concern, ProjectionWarning, stacklevel=5)
                self._warnings_given.add(concern)

    def algebra(self) -> AbstractContextManager[None]:
        """Have large matrices decomposed and multiplied on the model's device."""
        parameter = None if self.bound is None else next(self.bound.parameters(), None)
        return computing_on(torch.device("cpu") if parameter is None else parameter.device)
