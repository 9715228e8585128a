"""Calls the hooks of a projector's extensions, and keeps the state that they work with."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_sd.engine.added_parameters import AddedParameters
from avalanche_sd.engine.batches.runner import BatchRunner
from avalanche_sd.engine.batches.sampling import TaskData
from avalanche_sd.engine.checks import storable
from avalanche_sd.engine.contexts import Context, Step, Task
from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.enforcement.optimizers import add_gradient
from avalanche_sd.engine.extension import HOOKS, Extension
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.loop_check import LoopCheck
from avalanche_sd.engine.method import Method
from avalanche_sd.engine.state import OWN_KEYS, State, reading_state
from avalanche_sd.errors import InputError, abridge
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.utils.module_tree import unwrapped
from avalanche_sd.utils.nested import map_tensors, tensors_in


class ExtensionSet:
    """All the extensions of one projector: the method's own, and then those of the user."""

    def __init__(self, method: Method, extensions: Sequence[Extension]) -> None:
        self._extensions: dict[str, Extension] = {}
        self._added_by_user = tuple(extensions)
        for extension in (*method.make_extensions(), *extensions):
            key = extension.state_key or type(extension).__name__
            if key in self._extensions or key in OWN_KEYS:
                raise InputError(
                    f"extensions: {key!r} appears twice, or is reserved. List each extension "
                    "once, or give its class another state_key."
                )
            if not any(_overrides(extension, hook) for hook in HOOKS):
                raise InputError(
                    f"{type(extension).__name__} overrides no hook, so it would do nothing. The "
                    f"hooks are {', '.join(HOOKS)}."
                )
            self._extensions[key] = extension
        # Until there is a model, an empty one stands in for it.
        self._contexts = {
            key: Context(nn.Module(), method, {}, {}, {}, {}, State(), {})
            for key in self._extensions
        }
        self._constraints: Mapping[str, Sequence[Constraint]] = {}
        self.added = AddedParameters()
        #: The labels of the tasks that have begun and are not remembered yet, the latest last.
        self.begun: list[int] = []
        self._ended: set[int] = set()
        #: The label of the innermost ``as_task`` block, and the extensions' open blocks for it.
        self._label: int | None = None
        self._task_blocks = ExitStack()
        #: The arguments of the open training step, and the extensions' open blocks around it.
        self._step: dict[str, Any] | None = None
        self._step_blocks = ExitStack()
        self._loop = LoopCheck()

    @property
    def keys(self) -> Collection[str]:
        """The keys under which the extensions' state is stored."""
        return self._extensions.keys()

    @property
    def needs_task_labels(self) -> bool:
        return bool(self.with_hook("as_task"))

    @property
    def resumes_within_a_task(self) -> bool:
        return all(extension.resumes_within_a_task for extension in self._extensions.values())

    def settings(self) -> dict[str, Any]:
        """Return the settings of the extensions that the user has added, by class name."""
        return {type(each).__name__: each.model_dump() for each in self._added_by_user}

    def with_hook(self, hook: str) -> list[str]:
        """Return the class names of the extensions that override this hook."""
        return [type(extension).__name__ for extension, _ in self._overriding(hook)]

    def needing(self, hook: str) -> dict[str, bool]:
        """Return the extensions that need this hook called, and whether each is the method's."""
        return {
            type(extension).__name__: all(extension is not each for each in self._added_by_user)
            for extension, context in self._overriding(hook)
            if extension.needs_calls(context)
        }

    def bind(
        self, model: nn.Module | None, state: State, constraints: Mapping[str, Sequence[Constraint]]
    ) -> None:
        """Show the extensions this model and state from now on."""
        self._contexts, self._constraints = self._contexts_for(model, state), constraints

    def check(self, model: nn.Module, state: State) -> None:
        """Raise ``InputError`` if an extension cannot work with this model and state."""
        for key, context in self._contexts_for(model, state).items():
            with reading_state() if state.tasks else nullcontext():
                self._extensions[key].check_state(context)

    def reports(self, model: nn.Module | None, state: State) -> dict[str, Any]:
        """Return the extensions' reports in one dict, with their ``treatments`` merged."""
        reports: dict[str, Any] = {"treatments": {}}
        for key, context in self._contexts_for(model, state).items():
            report = map_tensors(Tensor.tolist, self._extensions[key].report(context))
            try:
                json.dumps(report, allow_nan=False)
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"{key}.report should return finite numbers, text, lists and dicts ({error})."
                ) from error
            reports["treatments"] |= report.pop("treatments", {})
            if taken := sorted(reports.keys() & report.keys()):
                raise InputError(
                    f"{key}.report: another extension reports {taken[0]!r}. Rename it."
                )
            reports |= report
        return reports

    # A task, from its beginning until it is remembered

    def begin_task(
        self, label: int, runner: BatchRunner, data: TaskData, optimizers: Sequence[Optimizer]
    ) -> None:
        try:
            with self.as_task(None):
                for extension, task in self._tasks("begin_task", label, runner, data):
                    extension.begin_task(task)
        except BaseException:
            if label not in self.begun:
                self._discard([label], optimizers)
            raise
        self.added.settle(runner.model)
        self._ended.discard(label)
        self._loop.restart(has_begun=True)
        self.added.join(optimizers)
        self.begun = [*(other for other in self.begun if other != label), label]

    def end_task(
        self,
        label: int,
        runner: BatchRunner,
        data: TaskData,
        trainer: Callable[[bool], None] | None,
    ) -> None:
        with self.as_task(label):
            for extension, task in self._tasks("end_task", label, runner, data):
                extension.end_task(replace(task, trainer=trainer))
        self._ended.add(label)

    def check_ended(self, label: int) -> None:
        # An extension that prepares tasks has nothing to end if the data is only remembered.
        idle = [] if label in self.begun else self.with_hook("begin_task")
        names = [name for name in self.with_hook("end_task") if name not in idle]
        if label not in self._ended and names:
            raise InputError(
                f"{abridge(names)} must act at the end of each task. Call "
                "projector.end_task(loader, train=...) before projector.remember(loader)."
            )

    def output_watchers(
        self, label: int, runner: BatchRunner, data: TaskData
    ) -> list[Callable[[Any], None]]:
        tasks = self._tasks("watch_outputs", label, runner, data)
        return [watcher for extension, task in tasks if (watcher := extension.watch_outputs(task))]

    def remember(self, label: int, runner: BatchRunner, data: TaskData) -> dict[str, Any]:
        """Return what each extension stores after this task. Nothing is committed yet."""
        with self.as_task(label):
            return {
                key: _to_store(self._extensions[key], self._task(context, label, runner, data))
                for key, context in self._contexts.items()
            }

    def close_tasks(
        self, labels: Collection[int], model: nn.Module | None, optimizers: Iterable[Optimizer]
    ) -> None:
        """Drop all that was kept for these tasks, and empty the caches."""
        self.end_step()
        self._task_blocks.close()
        self._remove_hooks()
        self._discard(labels, optimizers)
        for context in self._contexts.values():
            context.cache.clear()
        self._loop.restart(has_begun=bool(self.begun))
        if model is not None:
            self.added.settle(model)
        self._reenter_task()

    def detach(self) -> None:
        """Take the extensions' hooks off the model, except those of an open ``as_task`` block."""
        self.abandon_step()
        self._task_blocks.close()
        self._remove_hooks()
        self._reenter_task()

    # Computing as one task

    @contextmanager
    def as_task(self, label: int | None) -> Iterator[None]:
        """Make the model compute as this task, or as none. An inner block suspends an outer one."""
        outer, self._label = self._label, label
        if self._is_in_training(label) and torch.is_grad_enabled():
            self._loop.reached.add("as_task")
        try:
            self._reenter_task()
            yield
        finally:
            self._label = outer
            self._reenter_task()

    @contextmanager
    def folded(self, label: int) -> Iterator[None]:
        """Make the model's own parameters hold the effective values of this task."""
        with self.as_task(None), ExitStack() as blocks:
            for extension, context in self._overriding("as_task"):
                _enter(blocks, extension, "as_task", context, label, True)
            yield

    def export(self, model: nn.Module, label: int) -> nn.Module:
        memo: dict[int, Any] = {}
        with self.folded(label):
            exported = deepcopy(unwrapped(model), memo)
        self.added.remove_from_copy(exported, memo)
        return exported

    # A training step

    def begin_step(self, runner: BatchRunner, batch: Any, task_labels: Tensor | None) -> None:
        self.end_step()
        step = {"runner": runner, "batch": batch, "task_labels": task_labels}
        with ExitStack() as blocks:
            for extension, context in self._overriding("around_step"):
                _enter(blocks, extension, "around_step", Step(**vars(context), **step))
            # If an interrupt leaves the step open, closing it later must not undo loaded weights.
            abandon = LocalHook(lambda *_: self.abandon_step())
            blocks.enter_context(runner.model.register_load_state_dict_pre_hook(abandon))
            self._step, self._step_blocks = step, blocks.pop_all()
        self._loop.reached.add("around_step")

    def end_step(self) -> None:
        self._step = None
        self._step_blocks.close()

    def abandon_step(self) -> None:
        """Close a step that an exception interrupted, so that the extensions only clean up."""
        if self._step is not None:
            self._step, interrupt = None, GeneratorExit()
            self._step_blocks.__exit__(GeneratorExit, interrupt, None)

    def complete_step(self, runner: BatchRunner, optimizer: Optimizer) -> Tensor | None:
        """Make up for the calls that the loop has left out, or else raise ``InputError``.

        Returns the penalty whose gradient was added here, if any.
        """
        if self._is_in_training(self._label):
            self._loop.reached.add("as_task")
        self._loop.check(optimizer, self.needing)
        self.added.clip_gradients(optimizer)
        return None if "penalty" in self._loop.reached else self.add_penalty(runner, optimizer)

    def add_penalty(self, runner: BatchRunner, optimizer: Optimizer) -> Tensor | None:
        """Add the gradients of the penalties that need no call, and return their sum."""
        hooks = [pair for pair in self._overriding("penalty") if not pair[0].needs_calls(pair[1])]
        with torch.enable_grad():
            penalty = _total_penalty(hooks, {"runner": runner, "batch": None})
        return None if penalty is None else add_gradient(optimizer, penalty)

    def penalty(
        self,
        runner: BatchRunner,
        batch: Any,
        output: Any,
        task_labels: Tensor | None = None,
        *,
        adds_rest: bool = False,
    ) -> Tensor | None:
        """Return the sum of the extensions' penalties, if there are any.

        Inside an open step, its batch and functions take the place of those given here. With
        ``adds_rest``, the caller promises to call ``add_penalty``, whose terms are then left out.
        """
        step = self._step or {"runner": runner, "batch": batch, "task_labels": task_labels}
        if runner.forward is not None and step["runner"].forward is None:
            step = step | {"runner": replace(step["runner"], forward=runner.forward)}
        if torch.is_grad_enabled():
            self._loop.reached.add("penalty")
        hooks = self._overriding("penalty")
        wanted = (pair for pair in hooks if not adds_rest or pair[0].needs_calls(pair[1]))
        return _total_penalty(wanted, step | {"output": output})

    def __getstate__(self) -> dict[str, Any]:
        # A copy is outside all blocks, since the hooks in a copied model do nothing.
        closed = {"_task_blocks": ExitStack(), "_step_blocks": ExitStack()}
        contexts = {key: replace(context, hooks={}) for key, context in self._contexts.items()}
        return {**self.__dict__, **closed, "_contexts": contexts, "_label": None, "_step": None}

    def _contexts_for(self, model: nn.Module | None, state: State) -> dict[str, Context]:
        model = nn.Module() if model is None else model
        layers = find_layers(model) if self._contexts else {}
        return {
            key: replace(
                context, model=model, layers=layers, stored=state.stored.get(key, {}), state=state
            )
            for key, context in self._contexts.items()
        }

    def _overriding(self, hook: str) -> Iterator[tuple[Extension, Context]]:
        for key, extension in self._extensions.items():
            if _overrides(extension, hook):
                yield extension, self._contexts[key]

    def _is_in_training(self, label: int | None) -> bool:
        return label is not None and (label in self.begun or not self.begun)

    def _tasks(
        self, hook: str, label: int, runner: BatchRunner, data: TaskData
    ) -> Iterator[tuple[Extension, Task]]:
        for extension, context in self._overriding(hook):
            yield extension, self._task(context, label, runner, data)

    def _task(self, context: Context, label: int, runner: BatchRunner, data: TaskData) -> Task:
        return Task(
            **vars(context),
            runner=runner,
            label=label,
            data=data,
            added=self.added,
            constraints=self._constraints,
        )

    def _remove_hooks(self) -> None:
        for context in self._contexts.values():
            handles = [handle for own in context.hooks.values() for handle in own]
            context.hooks.clear()
            for handle in handles:
                handle.remove()
            if handles:
                torch.compiler.reset()  # a compiled graph would go on running them

    def _reenter_task(self) -> None:
        self._task_blocks.close()
        if self._label is not None:
            for extension, context in self._overriding("as_task"):
                _enter(self._task_blocks, extension, "as_task", context, self._label, False)

    def _discard(self, labels: Collection[int], optimizers: Iterable[Optimizer]) -> None:
        self.added.remove(labels, optimizers)
        for context in self._contexts.values():
            for label in labels:
                context.open_tasks.pop(label, None)
        self.begun = [label for label in self.begun if label not in labels]
        self._ended.difference_update(labels)


def _overrides(extension: Extension, hook: str) -> bool:
    return getattr(type(extension), hook) is not getattr(Extension, hook)


def _to_store(extension: Extension, task: Task) -> Any:
    """Return a copy of what the extension remembers, since that may hold live parameters.

    Tensors that were stored before are kept as they are, so the cost does not grow with each task.
    """
    known = set(map(id, tensors_in(task.stored)))
    own = storable(extension.remember(task), f"{type(extension).__name__}.remember", known)
    return map_tensors(lambda t: t if id(t) in known else t.detach().to("cpu", copy=True), own)


def _total_penalty(
    extensions: Iterable[tuple[Extension, Context]], step: dict[str, Any]
) -> Tensor | None:
    terms = []
    for extension, context in extensions:
        term = extension.penalty(Step(**vars(context), **step))
        if term is not None and not (isinstance(term, Tensor) and term.numel() == 1):
            raise InputError(
                f"{type(extension).__name__}.penalty should return a scalar tensor or None."
            )
        terms += [] if term is None else [term]
    return sum(terms[1:], terms[0]) if terms else None


def _enter(blocks: ExitStack, extension: Extension, hook: str, *arguments: Any) -> None:
    """Call a hook that returns a context manager, and enter that."""
    block = getattr(extension, hook)(*arguments)
    if not isinstance(block, AbstractContextManager):
        raise InputError(
            f"{type(extension).__name__}.{hook} should return a context manager. Write it with "
            "one yield, under @contextlib.contextmanager."
        )
    blocks.enter_context(block)
