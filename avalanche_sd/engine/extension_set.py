"""Calls the hooks of a projector's extensions, and keeps the state that they work with."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from avalanche_sd.engine.added_parameters import AddedParameters
from avalanche_sd.engine.batches.runner import BatchRunner
from avalanche_sd.engine.batches.sampling import TaskData
from avalanche_sd.engine.checks import storable
from avalanche_sd.engine.contexts import Context, Step, Task
from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.extension import HOOKS, Extension
from avalanche_sd.engine.installed import Installed, Scope
from avalanche_sd.engine.method import Method
from avalanche_sd.engine.state import OWN_KEYS, State, reading_state
from avalanche_sd.errors import InputError
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.utils.nested import map_tensors, tensors_in


class ExtensionSet:
    """All the extensions of one projector: the method's own, and then those of the user."""

    def __init__(self, method: Method, given: Sequence[Extension], installed: Installed) -> None:
        self._extensions: dict[str, Any] = {}
        for extension in (*method.make_extensions(), *given):
            key = getattr(extension, "state_key", None) or type(extension).__name__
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
        #: For each hook, the keys of the extensions that override it.
        self._with = {
            hook: [key for key, each in self._extensions.items() if _overrides(each, hook)]
            for hook in HOOKS
        }
        # Until there is a model, an empty one stands in for it.
        self._contexts = {
            key: Context(
                nn.Module(), method, {}, {}, {}, {}, State(), installed.extension_hooks[key]
            )
            for key in self._extensions
        }
        self._constraints: Mapping[str, Sequence[Constraint]] = {}
        self._installed, self.added = installed, AddedParameters(installed)
        #: The label of the innermost ``as_task`` block, and the extensions' open blocks for it.
        self.label: int | None = None
        self._task_blocks: ExitStack | None = None
        #: The arguments of the open training step, and the extensions' open blocks around it.
        self._step: tuple[dict[str, Any], ExitStack] | None = None

    @property
    def keys(self) -> Collection[str]:
        """The keys under which the extensions' state is stored."""
        return self._extensions.keys()

    @property
    def needs_task_labels(self) -> bool:
        return bool(self._with["as_task"])

    @property
    def resumes_within_a_task(self) -> bool:
        return all(extension.resumes_within_a_task for extension in self._extensions.values())

    @property
    def moves_old_outputs(self) -> bool:
        return any(extension.moves_old_outputs for extension in self._extensions.values())

    def with_hook(self, hook: str) -> list[str]:
        """Return the class names of the extensions that override this hook."""
        return [type(self._extensions[key]).__name__ for key in self._with[hook]]

    def needing(self, need: str) -> list[str]:
        """Return the class names of the extensions that need a loop to reach this hook."""
        if need.startswith("end_task"):
            prepared = self.with_hook("begin_task") if need == "end_task alone" else ()
            return [name for name in self.with_hook("end_task") if name not in prepared]
        return [
            type(each).__name__ for each, own in self._overriding(need) if each.needs_calls(own)
        ]

    def bind(
        self, model: nn.Module | None, state: State, constraints: Mapping[str, Sequence[Constraint]]
    ) -> None:
        """Show the extensions this model and state from now on."""
        self._contexts, self._constraints = self._contexts_for(model, state), constraints

    def check(self, model: nn.Module, state: State) -> None:
        """Raise ``InputError`` if an extension cannot work with this model and state."""
        for key, context in self._contexts_for(model, state, "check_state").items():
            with reading_state() if state.tasks else nullcontext():
                self._extensions[key].check_state(context)

    def reports(self, model: nn.Module | None, state: State) -> dict[str, Any]:
        """Return the extensions' reports in one dict, with their ``treatments`` merged."""
        reports: dict[str, Any] = {"treatments": {}}
        for key, context in self._contexts_for(model, state, "report").items():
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

    def call(
        self, hook: str, label: int, runner: BatchRunner, data: TaskData, trainer: Any = None
    ) -> dict[str, Any]:
        """Call one of the hooks that take a ``Task``, and return the results by extension."""
        task: dict[str, Any] = {"runner": runner, "label": label, "data": data, "trainer": trainer}
        task |= {"added": self.added, "constraints": self._constraints}
        return {
            key: getattr(self._extensions[key], hook)(Task(**vars(self._contexts[key]), **task))
            for key in self._with[hook]
        }

    def remember(self, label: int, runner: BatchRunner, data: TaskData) -> dict[str, Any]:
        """Return what each extension stores after this task. Nothing is committed yet."""
        stored = {key: context.stored for key, context in self._contexts.items()}
        for key, own in self.call("remember", label, runner, data).items():
            stored[key] = _to_store(self._extensions[key], own, stored[key])
        return stored

    @contextmanager
    def restoring_on_error(self) -> Iterator[None]:
        """If the block fails, put each ``scratch`` and ``cache`` back as it was."""
        contexts = self._contexts.values()
        tables = [each for own in contexts for each in (own.cache, *own.open_tasks.values())]
        before = [(table, dict(table)) for table in (*tables, *(c.open_tasks for c in contexts))]
        try:
            yield
        except BaseException:
            for table, items in before:
                table.clear()
                table.update(items)
            raise

    def close_tasks(self, labels: Collection[int]) -> None:
        """Drop all that was kept for these tasks, and empty the caches."""
        self.end_step()
        with self.as_task(None):
            self._installed.close(Scope.EXTENSION_HOOKS)
            self.added.discard(labels)
            for context in self._contexts.values():
                context.cache.clear()
                for label in labels:
                    context.open_tasks.pop(label, None)

    # Computing as one task

    @contextmanager
    def as_task(self, label: int | None, folded: bool = False) -> Iterator[None]:
        """Make the model compute as this task, or as none. An inner block suspends an outer one.

        If ``folded``, the model's own parameters hold the task's effective values.
        """
        outer = self.label
        try:
            self.switch(label, folded)
            yield
        finally:
            self.switch(outer)

    def switch(self, label: int | None, folded: bool = False) -> None:
        blocks, self._task_blocks, self.label = self._task_blocks, None, label
        if blocks is not None:
            blocks.close()
        if label is not None and self._with["as_task"]:
            self._task_blocks = ExitStack()
            for extension, context in self._overriding("as_task"):
                _enter(self._task_blocks, extension, "as_task", context, label, folded)

    # A training step

    def begin_step(self, runner: BatchRunner, batch: Any, task_labels: Tensor | None) -> None:
        self.end_step()
        step = {"runner": runner, "batch": batch, "task_labels": task_labels}
        with ExitStack() as blocks:
            for extension, context in self._overriding("around_step"):
                _enter(blocks, extension, "around_step", Step(**vars(context), **step))
            # If an interrupt leaves the step open, closing it later must not undo loaded weights.
            abandon = LocalHook(lambda *_: self.end_step(abandon=True))
            handle = runner.model.register_load_state_dict_pre_hook(abandon)
            self._installed.hooks(Scope.STEP, [handle])
            self._step = step, blocks.pop_all()

    def end_step(self, abandon: bool = False) -> None:
        """Close the open step, if any. One that an error has interrupted is only cleaned up."""
        if self._step is not None:
            (_, blocks), self._step = self._step, None
            self._installed.close(Scope.STEP)
            blocks.__exit__(*((GeneratorExit, GeneratorExit(), None) if abandon else [None] * 3))

    def penalty(
        self, chosen: Callable[[bool], bool], runner: BatchRunner, **step: Any
    ) -> Tensor | None:
        """Return the sum of the penalties that are ``chosen`` by whether they need a call.

        Inside an open step, its batch and functions take the place of those given here.
        """
        step["runner"], terms = runner, []
        if self._step is not None:
            step |= self._step[0]
            if step["runner"].forward is None:
                step["runner"] = replace(step["runner"], forward=runner.forward)
        for extension, context in self._overriding("penalty"):
            is_chosen = chosen(extension.needs_calls(context))
            term = extension.penalty(Step(**vars(context), **step)) if is_chosen else None
            if term is not None and not (isinstance(term, Tensor) and term.numel() == 1):
                raise InputError(
                    f"{type(extension).__name__}.penalty should return a scalar tensor or None."
                )
            terms += [] if term is None else [term]
        return sum(terms[1:], terms[0]) if terms else None

    def __getstate__(self) -> dict[str, Any]:
        # A copy is outside all blocks, since the hooks in a copied model do nothing.
        return {**vars(self), "label": None, "_task_blocks": None, "_step": None}

    def _contexts_for(
        self, model: nn.Module | None, state: State, hook: str | None = None
    ) -> dict[str, Context]:
        keys, model = (
            self._with[hook] if hook else self.keys,
            nn.Module() if model is None else model,
        )
        layers = state.layers_of(model) if keys else {}
        now: dict[str, Any] = {"model": model, "layers": layers, "state": state}
        return {
            key: replace(self._contexts[key], stored=state.stored.get(key, {}), **now)
            for key in keys
        }

    def _overriding(self, hook: str) -> list[tuple[Extension, Context]]:
        return [(self._extensions[key], self._contexts[key]) for key in self._with[hook]]


def _overrides(extension: object, hook: str) -> bool:
    return getattr(type(extension), hook) is not getattr(Extension, hook)


def _to_store(extension: Extension, remembered: Any, before: Any) -> Any:
    """Return a copy of what the extension remembers, since that may hold live parameters.

    Tensors that were stored before are kept as they are, so the cost does not grow with each task.
    """
    known = set(map(id, tensors_in(before)))
    own = storable(remembered, f"{type(extension).__name__}.remember", known)
    return map_tensors(lambda t: t if id(t) in known else t.detach().to("cpu", copy=True), own)


def _enter(blocks: ExitStack, extension: Extension, hook: str, *arguments: Any) -> None:
    """Call a hook that returns a context manager, and enter that."""
    block = getattr(extension, hook)(*arguments)
    if not isinstance(block, AbstractContextManager):
        raise InputError(
            f"{type(extension).__name__}.{hook} should return a context manager. Write it with "
            "one yield, under @contextlib.contextmanager."
        )
    blocks.enter_context(block)
