"""The calls that change a projector. Plain loops, Avalanche and Hugging Face all make these."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from avalanche_sd.engine.batches.runner import BatchRunner, Criterion, Forward, check_iterable
from avalanche_sd.engine.batches.sampling import Indexed, TaskData, has_sequence_first_layers
from avalanche_sd.engine.enforcement import unattached
from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.enforcement.optimizers import innermost
from avalanche_sd.engine.extension import Extension
from avalanche_sd.engine.extension_set import ExtensionSet
from avalanche_sd.engine.installed import Installed, Scope
from avalanche_sd.engine.layers.support import check_initialised, check_precision, check_supported
from avalanche_sd.engine.lifecycle import Lifecycle, Phase
from avalanche_sd.engine.method import Method, Rule
from avalanche_sd.engine.protection import Protection
from avalanche_sd.engine.remember import remembered
from avalanche_sd.engine.selection import check_coverage, included
from avalanche_sd.engine.state import State
from avalanche_sd.engine.step_guard import StepGuard
from avalanche_sd.errors import InputError, NumericalError, ProjectionWarning
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.module_tree import modules_of, unwrapped
from avalanche_sd.utils.nested import map_tensors

Batches = Iterable[Any] | Indexed
#: Tensors made in inference mode could not take part in later training.
_outside_inference_mode = torch.inference_mode(False)
#: Those that have been attached, or have begun a task, since they were last detached.
_in_use: WeakSet["Core"] = WeakSet()


class Core:
    """Moves tasks through their phases. A call that fails has changed nothing."""

    def __init__(self, method: Method, rule: Rule, given: Sequence[Extension], seed: int) -> None:
        self.installed, self.lifecycle, self._seed = Installed(), Lifecycle(), seed
        self.extensions = ExtensionSet(method, given, self.installed)
        self.protection = Protection(method, rule, self.extensions, self.installed)
        self._guard: StepGuard | None = None
        #: Whether the open tasks are off the model outside our own calls, and how many are running.
        self._is_detached, self._depth = False, 0
        self._copies_inputs = False

    @property
    def model(self) -> nn.Module:
        return self.protection.model

    @property
    def labels(self) -> set[int]:
        """The labels of the tasks that have been remembered or are open."""
        return {*self.protection.state.labels, *self.lifecycle.phases}

    @property
    def guard(self) -> StepGuard:
        if self._guard is None:
            raise InputError("The projector is not attached. Call attach(optimizer) first.")
        return self._guard

    def set_model(self, model: nn.Module) -> None:
        check_coverage(model, self.protection.method)
        self._check_fits(model, self.protection.state)
        self.detach(but=Scope.STRATEGY)
        before = self.protection.bound
        self.protection.bound = model
        self.protection.set(self.protection.state, self.protection.constraints)
        if before is None or unwrapped(model) is not unwrapped(before):
            self._close(list(self.lifecycle.phases))
            self._mark(is_loaded=True)
        self._watch()

    def bind(self, model: nn.Module) -> None:
        """Set the model, unless it is set already."""
        if self.protection.bound is not model:
            self.set_model(model)

    def exempt(self, name: str, treatment: str) -> None:
        """Treat a module as if ``exclude`` named it. A report shows ``treatment`` for it."""
        protection = self.protection
        method = protection.method.model_copy(
            update={"exclude": (*protection.method.exclude, name)}
        )
        if name not in protection.exemptions and included(self.model, method):
            protection.method, protection.exemptions[name] = method, treatment
            self._mark(is_loaded=True)

    @_outside_inference_mode
    def load(self, state: State) -> None:
        if self.protection.bound is not None:
            self._check_fits(self.model, state)
        self.extensions.end_step(abandon=True)
        self.protection.commit(state)
        self._close(list(self.lifecycle.phases))
        if self.protection.bound is not None:
            self._mark(is_loaded=True)

    @_outside_inference_mode
    def attach(self, outer: Any) -> None:
        self._prepare()
        optimizer = innermost(outer, self.model)
        self.protection.warn(self.protection.overview())
        if self._guard is None:
            self.protection.drift.check()
        with self._displacing():
            self._claim()
        parts = self.protection, self.extensions, self.lifecycle, self.installed
        self._guard = self._guard or StepGuard(*parts)
        self._guard.attach(optimizer, outer)
        self._settle()
        self._guard.refresh()
        self._watch()

    def detach(self, but: Scope | None = None) -> None:
        """Take everything off. Within one of our blocks, the open tasks stay until it ends."""
        self.extensions.end_step(abandon=True)
        was_attached, self._guard = self._guard is not None, None
        self._is_detached, self._copies_inputs = True, False
        _in_use.discard(self)
        if self.protection.bound is not None:
            unattached.unwatch(self.model, self._attach_unattached)
        try:
            if was_attached:
                self.protection.drift.check()
        finally:
            self.installed.close(*(scope for scope in Scope if scope is not but))
            self._suspend_tasks()

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Detach for another projector, and attach again if the block fails."""
        optimizers = self._guard.optimizers if self._guard else []
        try:
            self.detach(but=Scope.STRATEGY)
            yield
        except BaseException:
            self._claim()
            self._settle()
            for optimizer in optimizers:
                self.attach(optimizer)
            raise

    @_outside_inference_mode
    def begin_task(self, batches: Batches, label: int | None, runner: BatchRunner) -> None:
        protection, data = self.protection, self._data(batches)
        label = protection.state.tasks if label is None else label
        self._prepare()
        state, constraints = protection.state, protection.constraints
        with self._displacing(), self._open_tasks(), self._all_or_nothing("begin_task", label):
            try:
                if (adopting := protection.with_new_adapters()) is not state:
                    protection.drift.check()
                    protection.commit(adopting)
                with protection.algebra(), self.extensions.as_task(None):
                    self.extensions.call("begin_task", label, runner, data)
            except BaseException:
                protection.set(state, constraints)
                raise
            self._claim()
            self.lifecycle.move(label, "begin_task")
        self._settle()
        if adopting is not state:
            self._mark()

    @_outside_inference_mode
    def end_task(
        self,
        batches: Batches,
        label: int | None,
        runner: BatchRunner,
        train: Callable[[], None] | None,
    ) -> None:
        def train_again(projected: bool) -> None:
            assert train is not None
            guard = self.guard
            try:
                guard.projects = projected
                guard.refresh()
                train()
            finally:
                self.extensions.end_step(abandon=True)
                guard.projects = True
                guard.refresh()

        label = self._current(label)
        if not self.extensions.with_hook("end_task") or self._phase(label) is Phase.ENDED:
            return
        data = self._data(batches)
        self._prepare()
        self.protection.drift.check()
        # Here the extensions may change protected weights on purpose.
        self.protection.drift.mark(self.model, {}, ())
        try:
            with self._open_tasks(), self._all_or_nothing("end_task", label):
                with self.extensions.as_task(label):
                    self.extensions.call("end_task", label, runner, data, train and train_again)
                self.lifecycle.move(label, "end_task")
        finally:
            self._mark()

    @_outside_inference_mode
    def remember(
        self, batches: Batches, label: int | None, runner: BatchRunner, stream_length: int | None
    ) -> None:
        protection, extensions, label = self.protection, self.extensions, self._current(label)
        data = self._data(batches)
        self._prepare()
        check_initialised(self.model)
        self.lifecycle.check(label, "remember", extensions.needing)
        protection.drift.check()
        with self._open_tasks(), self._all_or_nothing("remember", label):
            watchers = extensions.call("watch_outputs", label, runner, data).values()
            with _naming_task(label), extensions.as_task(label, folded=True), protection.algebra():
                state = remembered(
                    protection.with_new_adapters(refuse=False),
                    protection.method,
                    protection.rule,
                    runner,
                    replace(data, count=protection.method.samples),
                    stream_length=stream_length,
                    output_watchers=list(filter(None, watchers)),
                    added={*extensions.added.names(self.model), *protection.exempted()},
                    readouts=[modules_of(self.model)[name] for name in protection.exemptions],
                )
            with extensions.as_task(label):
                stored = extensions.remember(label, runner, data)
            protection.commit(replace(state, labels=(*state.labels, label), stored=stored))
            self._close([label])
        self._mark()
        if self._guard is not None:
            self._guard.outdate_optimizers(protection.method.restarts_optimizer)

    def export(self, label: int) -> nn.Module:
        with self._open_tasks(), self.extensions.as_task(label, folded=True):
            may_fold = self.extensions.needs_task_labels or self._phase(label) is not Phase.BEGUN
            if not may_fold and self.extensions.added.would_be_lost(label):
                raise InputError(
                    f"Task {label} computes with parameters that an extension has added, and an "
                    "export has none. Export it after remember, or fold them in as_task."
                )
            return self.installed.plain_copy(unwrapped(self.model))

    # The parts of a training step. ``StepGuard`` has the rest.

    def as_task(self, label: int) -> AbstractContextManager[None]:
        if self._guard is not None and torch.is_grad_enabled():
            self._guard.note_task(label)
        if self._is_detached and self.lifecycle.phases:
            return self._as_detached_task(label)
        return self.extensions.as_task(label)

    def begin_step(self, runner: BatchRunner, batch: Any, task_labels: Tensor | None) -> None:
        self.extensions.begin_step(runner, batch, task_labels)
        self.lifecycle.note("around_step")

    def penalty(self, runner: BatchRunner, leaves_rest: bool = False, **step: Any) -> Tensor | None:
        """Return the penalties' sum. With ``leaves_rest``, the step adds those that it can."""

        def note(_: Any = None) -> None:
            self.lifecycle.note("penalty")
            if not leaves_rest:
                self.lifecycle.note("all penalties")

        total = self.extensions.penalty(lambda is_due: is_due or not leaves_rest, runner, **step)
        if total is not None and total.requires_grad:
            total.register_hook(note)  # a value that is only logged trains nothing
        elif torch.is_grad_enabled():
            note()
        return total

    def runner(
        self, forward: Forward | None = None, criterion: Criterion | None = None
    ) -> BatchRunner:
        """Return what the extensions run batches with."""
        return BatchRunner(self.model, forward, criterion, on_changed_input=self._copy_inputs)

    def attached(self, optimizer: Any) -> Optimizer:
        """Return the optimizer that has the hooks, which may be inside this one."""
        return optimizer if optimizer in self.guard.optimizers else innermost(optimizer, self.model)

    def __getstate__(self) -> dict[str, Any]:
        is_watched = self.protection.bound is not None and unattached.is_watched(self.model)
        # A copy is not attached, because a copied optimizer has no hooks.
        detached = {"_guard": None, "_depth": 0, "_copies_inputs": False}
        return {**vars(self), **detached, "is_watched": is_watched}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_watched = state.pop("is_watched")
        vars(self).update(state)
        if is_watched and vars(self.model):  # a model that holds its projector is restored last
            self._watch()

    @contextmanager
    def _as_detached_task(self, label: int) -> Iterator[None]:
        with self._open_tasks(), self.extensions.as_task(label):
            yield

    @contextmanager
    def _open_tasks(self) -> Iterator[None]:
        """Have the open tasks on the model within the block, even if they were taken off."""
        self._depth += 1
        try:
            if self._is_detached:
                self._settle()
            yield
        finally:
            self._depth -= 1
            if self._is_detached:
                self._suspend_tasks()

    def _suspend_tasks(self) -> None:
        if not self._depth and self.lifecycle.phases:
            if self.extensions.label in self.lifecycle.phases:
                self.extensions.switch(None)  # going back into that block would hook the model anew
            with self.extensions.as_task(None):
                if self.installed.remove_tasks():  # an adapter was merged, which is no drift
                    self.protection.drift.mark_again()

    @contextmanager
    def _all_or_nothing(self, hook: str, label: int) -> Iterator[None]:
        """If the block fails, undo what the extensions have done in it."""
        added = self.extensions.added.entries
        may_write = hook != "remember" and self.extensions.with_hook(hook)
        tensors: list[Tensor] = [part for entry in added for part in entry.layer.parameters]
        tensors += [each for each in self.model.parameters() if each.requires_grad]
        before = {
            each: each.detach().clone() for each in tensors if may_write and not is_lazy(each)
        }
        try:
            with self.extensions.restoring_on_error():
                yield
        except BaseException:
            for tensor, values in before.items():
                tensor.data.copy_(values)
            if self._phase(label) is Phase.CLOSED:
                self.extensions.added.discard([label])
                self._settle()
            raise

    @contextmanager
    def _displacing(self) -> Iterator[None]:
        """Detach the projectors that train what we do, as after a notebook's cell has rerun."""
        others = (other for other in _in_use if other is not self)
        rivals = [each for each in others if _trained(each.model) & _trained(self.model)]
        if any(other.protection.state.tasks > self.protection.state.tasks for other in rivals):
            warnings.warn(
                "This projector takes the place of another one, whose remembered tasks are then no "
                "longer protected. To keep them, load its state_dict() into this one.",
                ProjectionWarning,
                stacklevel=6,
            )
        with ExitStack() as stack:
            for other in rivals:
                stack.enter_context(other.giving_way())
            yield

    def _claim(self) -> None:
        if self not in _in_use:
            self._is_detached = False
            _in_use.add(self)
            self.installed.attribute(
                Scope.ATTACHMENT, unwrapped(self.model), "_projector_in_use", _Owner(self)
            )

    def _close(self, labels: list[int]) -> None:
        self.extensions.close_tasks(labels)
        for label in labels:
            self.lifecycle.move(label, "remember")
        if self.protection.bound is not None:
            if self._depth or not self._is_detached:
                self._settle()
            self._watch()

    def _settle(self) -> None:
        self.extensions.added.settle(self.model, self._guard.optimizers if self._guard else ())

    def _mark(self, is_loaded: bool = False) -> None:
        self.protection.mark()
        if self._guard is not None:
            self._guard.refresh()
        if is_loaded and self.protection.state.tasks:
            self.protection.drift.expect_weights()

    def _prepare(self) -> None:
        """Catch up with the model, which may have new heads or wrappers since the last call."""
        protection = self.protection
        self.extensions.end_step(abandon=True)
        check_supported(self.model)
        for layer in included(self.model, protection.method):
            if layer.weight.requires_grad:
                check_precision(layer.name, layer.weight)
        self._check_fits(self.model, protection.state)
        protection.set(protection.state, protection.constraints)

    def _check_fits(self, model: nn.Module, state: State) -> None:
        state.check_fits(model)
        self.extensions.check(model, state)

    def _phase(self, label: int) -> Phase:
        return self.lifecycle.phases.get(label, Phase.CLOSED)

    def _current(self, label: int | None) -> int:
        latest = next(reversed(self.lifecycle.phases), self.protection.state.tasks)
        return latest if label is None else label

    def _data(self, batches: Batches) -> TaskData:
        check_iterable(batches)
        peers, seed = Peers(self.model), (self._seed, self.protection.state.tasks)
        whole = has_sequence_first_layers(self.model)
        return TaskData(batches, seed, peers.rank, peers.count, whole_batches=whole)

    def _copy_inputs(self) -> None:
        """Hand copies to a model that changes its input, as a penalty runs the batch again."""
        if self._guard and self.extensions.with_hook("penalty") and not self._copies_inputs:
            hook, self._copies_inputs = LocalHook(_copied_arguments), True
            model = unwrapped(self.model)
            handle = model.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
            self.installed.hooks(Scope.ATTACHMENT, [handle])

    def _watch(self) -> None:
        if self.protection.state.tasks:
            unattached.watch(self.model, self._attach_unattached)

    def _attach_unattached(self, optimizer: Optimizer) -> None:
        warnings.warn(
            f"A {type(optimizer).__name__} is stepping the model outside the projector, so it has "
            "been attached. Call projector.attach(optimizer) to confirm that, or "
            "projector.detach() to train without protection.",
            ProjectionWarning,
            stacklevel=2,
        )
        self.attach(optimizer)


@dataclass
class _Owner:
    """Keeps a projector alive while it acts on a model, so that a later one can still detach it."""

    core: Core

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copy of the model has none


def _trained(model: nn.Module) -> set[int]:
    return {id(unwrapped(model)), *(id(each) for each in model.parameters() if each.requires_grad)}


def _copied_arguments(_: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_tensors(Tensor.clone, (args, kwargs))


@contextmanager
def _naming_task(label: int) -> Iterator[None]:
    try:
        yield
    except NumericalError as error:
        raise NumericalError(f"Task {label}: {error}") from error
