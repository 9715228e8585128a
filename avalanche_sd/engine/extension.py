"""The protocol for all behaviour that touches the model."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from torch import Tensor

from avalanche_sd.engine.contexts import Context, Step, Task
from avalanche_sd.errors import InputError
from avalanche_sd.utils.settings import Settings

#: The names of all hooks.
HOOKS = (
    *("begin_task", "as_task", "around_step", "penalty", "end_task", "watch_outputs", "remember"),
    *("check_state", "report"),
)


class Extension(Settings):
    """Adds parameters, penalties, phases of training or stored state to any method.

    Each field of a subclass is a setting, and each hook does nothing unless it is overridden.
    The hooks are listed in the order in which a task meets them.

    An extension is immutable, and the projector keeps its state for it. What must outlast a task
    is returned by ``remember``, and comes back as ``stored``. Anything else goes in
    ``task.scratch`` or ``cache``.
    """

    #: The key of its entry in the projector's ``state_dict()``. By default, the class's name.
    state_key: ClassVar[str | None] = None
    #: Set this if no step leaves anything in ``scratch`` or ``cache`` that a later one reads. A run
    #: is then also saved between epochs, about once a minute, and not only after each task.
    resumes_within_a_task: ClassVar[bool] = False
    #: Set this if ``end_task`` changes the model's outputs on old tasks. The class-incremental
    #: classifier then corrects its statistics for drift by default.
    moves_old_outputs: ClassVar[bool] = False

    overridable: ClassVar = (*HOOKS, "needs_calls")

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise InputError(
                f"{type(self).__name__}.{name} cannot be set, since an extension is immutable. "
                "Use task.scratch or cache, and return from remember what must be saved."
            )
        super().__setattr__(name, value)

    def needs_calls(self, context: Context) -> bool:
        """Return whether a plain loop is refused if it does not reach this extension's hooks.

        If this is false and the loop does not call ``projector.penalty``, each step adds the
        gradient of ``penalty`` by itself. That hook then gets neither a batch nor an output.
        """
        return True

    def begin_task(self, task: Task) -> None:
        """Prepare for a task before it trains. This is the place for ``task.add_parameter``.

        A task may begin again before it is remembered, as it does on an online stream. It then
        still has its ``scratch`` and its added parameters.
        """

    def as_task(self, context: Context, label: int, folded: bool) -> AbstractContextManager[None]:
        """Return a context manager inside which the model computes as the task with this label.

        If ``folded`` is true, the model is about to be remembered or exported, so the change must
        be made in the values of its own parameters, and not by hooks. An extension with this
        hook needs task labels, since Avalanche runs each example as its own task.
        """
        return nullcontext()

    def around_step(self, step: Step) -> AbstractContextManager[None]:
        """Return a context manager around the forward and backward passes of a training step.

        It exits before the gradients are projected and the optimizer steps.
        """
        return nullcontext()

    def penalty(self, step: Step) -> Tensor | None:
        """Return a scalar to add to the step's loss, or ``None``."""
        return None

    def end_task(self, task: Task) -> None:
        """Act once a task has trained, before it is remembered.

        This is the only hook that may change protected weights for good, or call ``task.train``.
        """

    def watch_outputs(self, task: Task) -> Callable[[Any], None] | None:
        """Return a function that gets each of the model's outputs while the task is remembered.

        The outputs have their autograd graph. This saves a second pass over the task's data.
        """
        return None

    def remember(self, task: Task) -> Mapping[Any, Any]:
        """Return what to store from now on: a dict of tensors and plain data.

        It must not edit ``task.stored``, so that nothing has changed if remembering fails.
        """
        return task.stored

    def check_state(self, context: Context) -> None:
        """Raise ``InputError`` if ``context.stored`` cannot be used with this model and settings.

        This hook and ``report`` also run before the first task, when ``stored`` is empty.
        """

    def report(self, context: Context) -> Mapping[str, Any]:
        """Return plain data for ``Projector.extension_reports()`` and a run's ``results.json``.

        The entry ``"treatments"`` is special. It maps the names of unprotected parameters to a
        word, such as ``"penalised"``, for the table of ``Projector.report()``.
        """
        return {}
