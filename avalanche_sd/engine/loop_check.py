"""Refuses a training loop that would run only a part of the method."""

import warnings
from collections.abc import Callable
from weakref import WeakSet

from torch.optim import Optimizer

from avalanche_sd.errors import InputError, ProjectionWarning, abridge

#: For each hook that a training loop must reach, the call that does so.
_CALLS = {
    "begin_task": "must prepare each task in projector.begin_task(loader)",
    "around_step": "must wrap the forward and backward passes, in projector.task(t, batch=(x, y))",
    "as_task": "must wrap the forward pass, in projector.task(t) with the label of begin_task",
    "penalty": "must add projector.penalty(x, output) to the loss",
}
_REMEDY = "Use the full loop that help(Projector) shows."


class LoopCheck:
    """Records which hooks the loop has reached in the present task.

    There is one exception. ``remember``, ``attach`` and ``step`` alone must keep a model's outputs
    under any method. So a single fine-tuning, with an optimizer that has trained no earlier task,
    may go without the method's own extensions, and gets a warning.
    """

    def __init__(self) -> None:
        self.reached: set[str] = set()
        self._checked: WeakSet[Optimizer] = WeakSet()
        self._earlier: WeakSet[Optimizer] = WeakSet()
        self._goes_without = self._has_gone_without = False

    def restart(self, has_begun: bool) -> None:
        """Start on another task, for which ``begin_task`` may have been called."""
        self.reached = {"begin_task"} if has_begun else set()
        self._earlier |= self._checked
        self._checked.clear()
        self._has_gone_without |= self._goes_without
        self._goes_without = False

    def check(self, optimizer: Optimizer, needing: Callable[[str], dict[str, bool]]) -> None:
        """Raise ``InputError`` if the optimizer is about to step without a call that is needed.

        Args:
            needing: For a hook, gives the names of the extensions that need it, each with whether
                it is one of the method's own.
        """
        if optimizer in self._checked:
            return
        missing = {hook: needing(hook) for hook in _CALLS if hook not in self.reached}
        if hook := next((hook for hook, names in missing.items() if names), None):
            problem = (
                f"{abridge(missing[hook])} {_CALLS[hook]}, but the optimizer stepped without that"
            )
            is_own = all(all(names.values()) for names in missing.values())
            is_first = not (self._has_gone_without or optimizer in self._earlier)
            if not (hook == "begin_task" and is_own and is_first) or missing.get("around_step"):
                raise InputError(f"{problem}, so only a part of the method would run. {_REMEDY}")
            warnings.warn(
                f"{problem}. What was remembered is kept, but by projection alone, and a further "
                f"task like this will be refused. {_REMEDY}",
                ProjectionWarning,
                stacklevel=2,
            )
            self._goes_without = True
        self._checked.add(optimizer)

    def __getstate__(self) -> dict[str, object]:
        return {"reached": self.reached, "_has_gone_without": self._has_gone_without}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(vars(LoopCheck()) | state)  # a copy has seen no optimizer
