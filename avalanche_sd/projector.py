"""The projector: the one stateful object of the library, and its interface for plain PyTorch."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_sd.engine.batches.runner import (
    BatchRunner,
    Criterion,
    Forward,
    Mask,
    check_iterable,
)
from avalanche_sd.engine.batches.sampling import Indexed, TaskData, has_sequence_first_layers
from avalanche_sd.engine.checks import checked_constraint
from avalanche_sd.engine.enforcement import unattached
from avalanche_sd.engine.enforcement.optimizers import innermost
from avalanche_sd.engine.enforcement.protection import Protected, Protection
from avalanche_sd.engine.enforcement.step_hooks import StepEvents
from avalanche_sd.engine.extension_set import ExtensionSet
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.layers.support import check_initialised, check_precision, check_supported
from avalanche_sd.engine.new_adapters import with_new_adapters
from avalanche_sd.engine.overview import Overview, dimensions
from avalanche_sd.engine.remember import remembered
from avalanche_sd.engine.selection import check_coverage, included
from avalanche_sd.engine.state import State
from avalanche_sd.errors import InputError, NumericalError, ProjectionWarning, suggest
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.linalg import decomposing_on
from avalanche_sd.methods.decoupling import SpaceDecoupling, decouple
from avalanche_sd.methods.overlap import overlaps_of
from avalanche_sd.methods.registry import (
    ExtensionChoice,
    MethodChoice,
    make_extensions,
    make_method,
    name_of,
)
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.module_tree import tensors_of, unwrapped
from avalanche_sd.utils.settings import Seed, Settings
from avalanche_sd.utils.variant import Variant

Constraints = dict[str, list[Constraint]]


#: Tensors made in inference mode could not take part in later training.
_outside_inference_mode = torch.inference_mode(False)


class _Sampling(Settings):
    seed: Seed


class Projector:
    """Remembers which inputs a model's layers have seen, and keeps later updates away from them.

    ``attach`` and ``remember`` are all that GPM, SGP and Adam-NSCL need. The other calls in this
    loop run extensions, such as TRGP's scaling and AdNS's distillation::

        projector = Projector(model, method="trgp", threshold=0.97)
        projector.attach(optimizer)
        for task, loader in enumerate(loaders):

            def train():
                for x, y in loader:
                    optimizer.zero_grad()
                    with projector.task(task, batch=(x, y)):
                        output = model(x)
                        (criterion(output, y) + projector.penalty(x, output)).backward()
                    optimizer.step()

            projector.begin_task(loader)
            train()
            projector.end_task(loader, train=train)
            projector.remember(loader)

    Args:
        model: Any module. Its linear, convolutional and attention layers are projected. Whatever
            else takes part in a remembered forward pass is frozen, and the rest stays free.
        method: ``"gpm"``, ``"sgp"``, ``"trgp"``, ``"adam-nscl"``, ``"adns"`` or ``"inflora"``, or a
            subclass of ``avalanche_sd.methods.Method``, or an instance of one.
        decoupling: Turns Space Decoupling on.
        extensions: Further extensions, as instances, classes or names.
        seed: Seeds the choice of examples. The global generators are left alone.
        **settings: The fields of the method's class, such as ``samples`` and ``threshold``.
    """

    def __init__(
        self,
        model: nn.Module | None,
        method: MethodChoice = "gpm",
        *,
        decoupling: SpaceDecoupling | None = None,
        extensions: Sequence[ExtensionChoice] = (),
        seed: int = 0,
        **settings: Any,
    ) -> None:
        self._method = make_method(method, **settings)
        self._given = self._method  # as it was before `exempt`
        self._exemptions: dict[str, str] = {}
        self._rule, self._decoupling = decouple(self._method, decoupling), decoupling
        self._name = str(Variant(name_of(type(self._method)), decoupling is not None))
        self._seed = _Sampling(seed=seed).seed
        self._state = State()
        self._constraints: Constraints = {}
        self._extensions = ExtensionSet(self._method, make_extensions(extensions))
        self._protection = Protection()
        self._warnings_given: set[str] = set()
        self._model: nn.Module | None = None
        if model is not None:
            self.model = model

    @property
    def model(self) -> nn.Module:
        """The protected model. A plugin's projector gets it when training starts."""
        if self._model is None:
            raise InputError("The projector has no model yet. Train first, or set projector.model.")
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        check_coverage(model, self._method)
        self._check_fits(model, self._state)
        self.detach()
        is_other = self._model is None or unwrapped(model) is not unwrapped(self._model)
        if self._model is not None and is_other:
            self._extensions.close_tasks(self._extensions.begun, self._model, [])
        self._model = model
        self._extensions.bind(model, self._state, self._constraints)
        if is_other:
            self._mark_loaded()
        self._watch()

    @property
    def tasks(self) -> int:
        """The number of tasks that have been remembered."""
        return self._state.tasks

    @property
    def labels(self) -> set[int]:
        """The labels of the tasks that have been remembered or have begun."""
        return {*self._state.labels, *self._extensions.begun}

    # Training

    @_outside_inference_mode
    def attach(self, optimizer: Optimizer) -> None:
        """From here on, ``optimizer.step()`` keeps what has been, or will be, remembered.

        Any optimizer works whose ``step`` makes the update, and several may be attached.
        """
        self._prepare()
        outer, optimizer = optimizer, innermost(optimizer, self.model)
        self._warn(self._overview(self._state, self._constraints))
        events = StepEvents(self._adopt_adapters, self._extensions.end_step, self._complete_step)
        self._protection.attach(self.model, optimizer, outer, events)
        self._watch()
        self._extensions.added.join(self._protection.optimizers)
        self._protection.enforce(self._protected())

    @_outside_inference_mode
    def begin_task(
        self,
        batches: Iterable[Any] | Indexed,
        *,
        task: int | None = None,
        forward: Forward | None = None,
        criterion: Criterion | None = None,
    ) -> None:
        """Let the extensions prepare for a task: TRGP chooses its trust regions here, for one.

        Args:
            batches: The new task's ``(x, y, ...)`` tuples, or dicts that hold ``labels``.
            task: Its label; by default the number of tasks remembered.
            forward: As for ``remember``.
            criterion: The loss of an output and its targets. By default it is the output's own
                ``loss``, or else cross-entropy.
        """
        label, data = self.tasks if task is None else _label(task), self._data(batches)
        self._prepare()
        self._adopt_adapters()
        runner = self.runner(forward, criterion)
        with self._algebra():
            self._extensions.begin_task(label, runner, data, self._protection.optimizers)

    def task(
        self,
        task: int,
        batch: Any = None,
        *,
        forward: Forward | None = None,
        criterion: Criterion | None = None,
    ) -> AbstractContextManager[None]:
        """Return a context in which the model computes as that task, as with TRGP's scaling.

        With a labelled ``batch``, the block is also one training step for the extensions, and
        must hold the forward pass, ``penalty`` and the backward pass. ``forward`` and
        ``criterion`` are as for ``begin_task``.
        """
        block = self._extensions.as_task(_label(task))
        return block if batch is None else self._as_step(block, batch, forward, criterion)

    def penalty(
        self, batch: Any = None, output: Any = None, *, forward: Forward | None = None
    ) -> Tensor:
        """Return what the extensions add to the loss, which is zero for plain GPM, SGP and TRGP.

        Some, such as AdNS's distillation, need the arguments: the batch, the model's output for
        it, and ``forward`` as for ``remember``.
        """
        penalty = self._extensions.penalty(self.runner(forward), batch, output)
        return next(self.model.parameters()).new_zeros(()) if penalty is None else penalty

    def step(self, optimizer: Optimizer, loss: Tensor) -> None:
        """Run ``loss.backward()`` and ``optimizer.step()``, with the same result in less time.

        As nothing comes between the two, wide linear layers can be projected on their input side.
        """
        self.before_backward(optimizer, loss)
        loss.backward()
        optimizer.step()

    def project_gradients(self, optimizer: Optimizer, *, final: bool = False) -> None:
        """Drop now the parts of the gradients that the step would drop, before you clip them.

        Those are the gradients of frozen parameters and, under plain SGD, the hard-protected
        directions. A soft constraint must act only once, so it waits for the step, unless you
        promise with ``final`` that nothing will edit the gradients any more.
        """
        self._protection.hooks.project_gradients(self._attached(optimizer), final)

    @_outside_inference_mode
    def end_task(
        self,
        batches: Iterable[Any] | Indexed,
        *,
        train: Callable[[], None] | None = None,
        task: int | None = None,
        forward: Forward | None = None,
        criterion: Criterion | None = None,
    ) -> None:
        """Let the extensions act on a trained task before it is remembered, as merging does.

        Args:
            train: Trains on the task once more, for all its epochs, from the present weights.
            batches, forward, criterion: As for ``begin_task``.
            task: As for ``remember``.
        """

        def train_again(projected: bool) -> None:
            assert train is not None
            constraints, held = self._protected()
            self._protection.hooks.enforce(constraints if projected else {}, held)
            try:
                train()
            finally:
                self._extensions.abandon_step()
                self._protection.enforce(self._protected())

        if not self._extensions.with_hook("end_task"):
            return
        label, data = self._current_label(task), self._data(batches)
        self._prepare()
        self._protection.drift.check()
        # Here the extensions may change protected weights on purpose.
        self._protection.drift.mark(self.model, {}, ())
        try:
            runner = self.runner(forward, criterion)
            self._extensions.end_task(label, runner, data, train_again if train else None)
        finally:
            self._mark()

    @_outside_inference_mode
    def remember(
        self,
        batches: Iterable[Any] | Indexed,
        *,
        task: int | None = None,
        forward: Forward | None = None,
        mask: Mask | None = None,
        criterion: Criterion | None = None,
        stream_length: int | None = None,
    ) -> None:
        """Protect the model's present outputs on one task. If this fails, nothing has changed.

        Args:
            batches: Tensors, ``(x, y, ...)`` tuples, or dicts of keyword arguments.
            task: Its label; by default that of ``begin_task``, or the number of tasks remembered.
            forward: Runs the model on one batch, where ``model(x)`` or ``model(**batch)`` is not
                enough: ``lambda batch: model(batch[0], task)``.
            mask: Gives a batch's ``[batch, tokens]`` mask, true at real tokens, so that padding
                takes no directions. By default that is a dict's ``attention_mask``.
            criterion: As for ``begin_task``. Only an extension may need it here.
            stream_length: The total number of tasks, for methods whose settings follow it.
        """
        model, extensions, label = self.model, self._extensions, self._current_label(task)
        data = self._data(batches)
        self._prepare()
        check_initialised(model)
        extensions.check_ended(label)
        self._protection.drift.check()
        self._adopt_adapters(refuse=False)

        runner = replace(self.runner(forward, criterion), mask=mask)
        watchers = extensions.output_watchers(label, runner, data)
        with _naming_task(label), extensions.folded(label), self._algebra():
            state = remembered(
                self._state,
                self._method,
                self._rule,
                runner,
                replace(data, count=self._method.samples),
                stream_length=stream_length,
                output_watchers=watchers,
                added={*extensions.added.names(model), *self._exempted()},
            )
        stored = extensions.remember(label, runner, data)
        self._commit(replace(state, labels=(*state.labels, label), stored=stored), ending=[label])
        self._mark()
        self._protection.outdate_optimizers(self._method.restarts_optimizer)

    def detach(self) -> None:
        """Take all hooks off the model and the optimizers. What was remembered stays."""
        self._extensions.detach()
        if self._model is not None:
            unattached.unwatch(self._model, self._attach_unattached)
        for optimizer in self._protection.optimizers:
            self._extensions.added.leave(optimizer)
        self._protection.detach()

    # Inspecting and storing

    def basis(self, name: str, *, group: int = 0) -> Tensor:
        """Return the protected directions of the module ``name``: ``d x k``, orthonormal columns.

        A bias adds a last row, for its constant input. Under Space Decoupling the columns span
        Î and R̂. Each group of a grouped convolution has its own basis, and so have the query, key
        and value of ``nn.MultiheadAttention``.
        """
        layers = find_layers(self.model)
        if name not in layers:
            raise InputError(f"No projectable layer is named {name!r}. {suggest(name, layers)}")
        layer = layers[name]
        if not 0 <= group < layer.groups:
            raise InputError(f"Layer {name!r} has groups 0 to {layer.groups - 1}, not {group}.")
        if name not in self._constraints:
            return layer.weight.new_zeros(layer.size, 0)
        return self._constraints[name][group].basis.to(layer.weight, copy=True)

    def constraints(self) -> Mapping[str, Sequence[Constraint]]:
        """Return the constraints of each remembered layer, one for each of its groups."""
        return dict(self._constraints)

    def dimensions(self) -> dict[str, dict[str, float]]:
        """Return how large each remembered layer's spaces are, as the mean over its groups.

        The keys are ``S`` for the historic space S̄; with Space Decoupling ``I``, ``I_hat``, ``R``
        and ``R_hat``; and ``free``, the share of directions under no constraint.
        """
        return dimensions(self._state, self._constraints)

    def overlaps(self) -> dict[str, dict[str, float]]:
        """Under Space Decoupling, return how far the last task overlaps the others, by layer.

        ``largest_cosine``, ``median_cosine`` and ``smallest_cosine`` summarise the principal
        cosines between its space and the historic one. Those from ``tolerance`` up make I.
        ``energy`` is the share of its input energy that lies in the historic space.
        """
        return overlaps_of(self._state.layers, self.tasks - 1) if self._decoupling else {}

    def report(self) -> str:
        """Return a table of each parameter's treatment, each layer's directions and the memory."""
        return self._overview(self._state, self._constraints).table()

    def extension_reports(self) -> dict[str, Any]:
        """Return what the extensions report, such as the coefficients of weight merging."""
        reports = self._extensions.reports(self._model, self._state)
        return {key: value for key, value in reports.items() if key != "treatments"}

    def trust_regions(self) -> dict[int, dict[str, list[int]]]:
        """Under TRGP, return for each task and layer the old tasks that it reuses, best first."""
        return self.extension_reports().get("trust_regions", {})

    def export(self, task: int) -> nn.Module:
        """Return a copy of the model that computes as that task without the projector."""
        label, known = _label(task), sorted(self.labels)
        if label not in known:
            raise InputError(f"No task has the label {label}. Those trained so far are {known}.")
        return self._extensions.export(self.model, label)

    def state_dict(self) -> dict[str, Any]:
        """Return all that was remembered, as ``torch.load(..., weights_only=True)`` can read it."""
        return self._state.to_dict(self._name)

    @_outside_inference_mode
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace what was remembered. The settings stay those of this projector."""
        loaded = State.from_dict(state, self._name, self._rule, self._extensions.keys)
        if self._model is not None:
            self._check_fits(self._model, loaded)
        self._extensions.abandon_step()
        self._commit(loaded, ending=self._extensions.begun)
        self._mark_loaded()

    # For adapters to training frameworks, which get callbacks and cannot use `task` or `step`

    @property
    def extensions(self) -> ExtensionSet:
        """The running extensions. An adapter asks them which hooks it must serve."""
        return self._extensions

    def runner(
        self, forward: Forward | None = None, criterion: Criterion | None = None
    ) -> BatchRunner:
        """Return what the extensions run batches with."""
        return BatchRunner(self.model, forward, criterion, on_changed_input=self._copy_inputs)

    def settings(self) -> dict[str, Any]:
        """Return all settings as plain data, so that a checkpoint can be compared with them."""
        return {
            **self._given.model_dump(),
            "decoupling": self._decoupling and self._decoupling.model_dump(mode="json"),
            "extensions": self._extensions.settings(),
            "seed": self._seed,
        }

    def concerns(self) -> list[str]:
        """Return the warnings that hold for what is remembered now, such as of full layers."""
        return list(self._overview(self._state, self._constraints).concerns())

    def exempt(self, name: str, treatment: str) -> None:
        """Treat a module as if ``exclude`` named it. ``report`` shows ``treatment`` for it."""
        method = self._method.model_copy(update={"exclude": (*self._method.exclude, name)})
        if name not in self._exemptions and included(self.model, method):
            self._method, self._exemptions[name] = method, treatment
            self._mark_loaded()

    def is_bound_to(self, model: nn.Module) -> bool:
        return self._model is model

    def bind(self, model: nn.Module) -> None:
        """Set ``model``, unless it is set already."""
        if not self.is_bound_to(model):
            self.model = model

    def before_backward(self, optimizer: Optimizer, loss: Tensor) -> None:
        """Take the fast path of ``step``. Nothing may touch the gradients until the step."""
        hooks = self._protection.hooks
        if optimizer in hooks.optimizers:  # a wrapper may edit the gradients
            hooks.expect_backward(optimizer, loss)

    def applied_gradients(self, optimizer: Optimizer) -> list[Tensor]:
        """Within a step, return its gradients without the parts that the update will lose."""
        return self._protection.hooks.applied_gradients(self._attached(optimizer))

    def discard_rounding_residuals(self) -> None:
        """Drop the rounding error that steps carry over, which a resumed run would not have."""
        self._protection.hooks.discard_rounding_residuals()

    def __getstate__(self) -> dict[str, Any]:
        is_watched = self._model is not None and unattached.is_watched(self._model)
        return {**self.__dict__, "is_watched": is_watched}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_watched = state.pop("is_watched", False)
        vars(self).update(state)
        if is_watched and vars(self.model):  # a model that holds its projector is restored last
            self._watch()

    @contextmanager
    def _as_step(
        self,
        as_task: AbstractContextManager[None],
        batch: Any,
        forward: Forward | None,
        criterion: Criterion | None,
    ) -> Iterator[None]:
        with as_task:
            self._extensions.begin_step(self.runner(forward, criterion), batch, None)
            try:
                yield
                self._extensions.end_step()
            finally:
                self._extensions.abandon_step()

    def _attached(self, optimizer: Optimizer) -> Optimizer:
        """Return the optimizer that has the hooks, which may be inside this one."""
        is_hooked = optimizer in self._protection.optimizers
        return optimizer if is_hooked else innermost(optimizer, self.model)

    def _copy_inputs(self) -> None:
        if self._extensions.with_hook("penalty"):
            self._protection.copy_inputs(self.model)

    def _attach_unattached(self, optimizer: Optimizer) -> None:
        warnings.warn(
            f"A {type(optimizer).__name__} is stepping the model outside the projector, so it has "
            "been attached. Call projector.attach(optimizer) to confirm that, or "
            "projector.detach() to train without protection.",
            ProjectionWarning,
            stacklevel=2,
        )
        self.attach(optimizer)

    def _current_label(self, task: int | None) -> int:
        if task is not None:
            return _label(task)
        return self._extensions.begun[-1] if self._extensions.begun else self.tasks

    def _data(self, batches: Iterable[Any] | Indexed) -> TaskData:
        check_iterable(batches)
        peers = Peers(self.model)
        seed, whole_batches = (self._seed, self.tasks), has_sequence_first_layers(self.model)
        return TaskData(batches, seed, peers.rank, peers.count, whole_batches=whole_batches)

    def _prepare(self) -> None:
        """Catch up with the model, which may have new heads or wrappers since the last call."""
        self._extensions.abandon_step()
        check_supported(self.model)
        for layer in included(self.model, self._method):
            if layer.weight.requires_grad:
                check_precision(layer.name, layer.weight)
        self._check_fits(self.model, self._state)
        self._extensions.bind(self.model, self._state, self._constraints)

    def _check_fits(self, model: nn.Module, state: State) -> None:
        state.check_fits(model)
        self._extensions.check(model, state)

    def _mark(self) -> None:
        self._protection.mark(self.model, self._protected())

    def _mark_loaded(self) -> None:
        if self._model is not None:
            self._mark()
            if self.tasks:
                self._protection.drift.expect_weights()

    def _adopt_adapters(self, refuse: bool = True) -> None:
        """Protect new LoRA adapters. The weights must be loaded by now, as they are in a step."""
        depends_on_task = self._extensions.needs_task_labels
        state = with_new_adapters(
            self._state, self.model, self._method, self._rule, depends_on_task, refuse
        )
        if state is not self._state:
            self._protection.drift.check()
            constraints = self._constraints_for(state)
            self._warn(self._overview(state, constraints))
            self._set_state(state, constraints)
            self._mark()

    def _complete_step(self, optimizer: Optimizer) -> Tensor | None:
        return self._extensions.complete_step(self.runner(), optimizer)

    def _overview(self, state: State, constraints: Constraints) -> Overview:
        treatments = self._extensions.reports(self.model, state)["treatments"]
        treatments = {**treatments, **self._exempted()}
        return Overview(self.model, self._method, state, constraints, treatments)

    def _exempted(self) -> dict[str, str]:
        """Return the treatment of each tensor in a module that ``exempt`` was given."""
        return {
            name: treatment
            for module, treatment in self._exemptions.items()
            for name in tensors_of(self.model)
            if name.startswith(f"{module}.")
        }

    def _warn(self, overview: Overview) -> None:
        for concern in overview.concerns():
            if concern not in self._warnings_given:
                warnings.warn(concern, ProjectionWarning, stacklevel=3)
                self._warnings_given.add(concern)

    def _protected(self) -> Protected:
        everything = Protected(self._constraints, self._state.held)
        return everything.without_exempt(self.model, self._method)

    def _commit(self, state: State, ending: list[int]) -> None:
        """Make ``state`` the present one and close these tasks, or raise and change nothing."""
        constraints = self._constraints_for(state)
        if self._model is not None:  # first, since a warnings filter may turn one into an error
            self._warn(self._overview(state, constraints))
        self._set_state(state, constraints)
        self._extensions.close_tasks(ending, self._model, self._protection.optimizers)
        self._watch()

    def _constraints_for(self, state: State) -> Constraints:
        with self._algebra():
            return {
                name: self._constraints[name]
                if memories is self._state.layers.get(name)
                else [checked_constraint(self._rule, memory) for memory in memories]
                for name, memories in state.layers.items()
            }

    def _algebra(self) -> AbstractContextManager[None]:
        parameter = None if self._model is None else next(self._model.parameters(), None)
        return decomposing_on(torch.device("cpu") if parameter is None else parameter.device)

    def _set_state(self, state: State, constraints: Constraints) -> None:
        self._state, self._constraints = state, constraints
        self._extensions.bind(self._model, state, constraints)

    def _watch(self) -> None:
        if self._model is not None and self.tasks:
            unattached.watch(self._model, self._attach_unattached)


@contextmanager
def _naming_task(label: int) -> Iterator[None]:
    try:
        yield
    except NumericalError as error:
        raise NumericalError(f"Task {label}: {error}") from error


def _label(task: Any) -> int:
    try:
        return operator.index(task)
    except TypeError:
        raise InputError(
            f"A task's label is one whole number, not {type(task).__name__}. "
            "Run a batch of several tasks once for each."
        ) from None
