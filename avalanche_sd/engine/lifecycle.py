"""The phases of a task, the calls that are legal in each, and what every step must have had."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from avalanche_sd.errors import InputError, abridge

Call = Literal["begin_task", "step", "end_task", "remember"]
#: For a need, gives the names of the extensions that have it.
Needing = Callable[[str], Sequence[str]]


class Phase(Enum):
    #: The task has not begun, or has been remembered.
    CLOSED = auto()
    BEGUN = auto()
    ENDED = auto()


class Move(NamedTuple):
    to: Phase
    #: The call is refused, with this complaint, if an extension has this need.
    unless: str | None = None
    complaint: str = ""


_BEGIN = "must prepare each task in projector.begin_task(loader), but the optimizer stepped first"
_END = "must act in projector.end_task(loader, train=...) before the task is remembered"
_AGAIN = "has ended this task. Remember it, or call projector.begin_task(loader) to train it on"
MOVES: dict[tuple[Phase, Call], Move] = {
    (Phase.CLOSED, "begin_task"): Move(Phase.BEGUN),
    (Phase.CLOSED, "step"): Move(Phase.CLOSED, "begin_task", _BEGIN),
    (Phase.CLOSED, "end_task"): Move(Phase.ENDED),
    # An extension that prepares tasks has nothing to end if the data is only remembered.
    (Phase.CLOSED, "remember"): Move(Phase.CLOSED, "end_task alone", _END),
    (Phase.BEGUN, "begin_task"): Move(Phase.BEGUN),
    (Phase.BEGUN, "step"): Move(Phase.BEGUN),
    (Phase.BEGUN, "end_task"): Move(Phase.ENDED),
    (Phase.BEGUN, "remember"): Move(Phase.CLOSED, "end_task", _END),
    (Phase.ENDED, "begin_task"): Move(Phase.BEGUN),
    (Phase.ENDED, "step"): Move(Phase.ENDED, "end_task", _AGAIN),
    (Phase.ENDED, "end_task"): Move(Phase.ENDED),  # and does nothing
    (Phase.ENDED, "remember"): Move(Phase.CLOSED),
}
#: For each hook that the loop must reach in every step, the call that does so.
IN_EACH_STEP = {
    "around_step": "must wrap the forward and backward passes, in projector.task(t, batch=(x, y))",
    "as_task": "must wrap the forward pass, in projector.task(t) with the label of begin_task",
    "penalty": "must add projector.penalty(x, output) to the loss",
}


def incomplete(names: Sequence[str], complaint: str) -> InputError:
    return InputError(
        f"{abridge(names)} {complaint}. Otherwise only a part of the method would run. Use the "
        "full loop that help(Projector) shows."
    )


class Lifecycle:
    """Knows the phase of each task, and what the loop has reached since each optimizer stepped."""

    def __init__(self) -> None:
        #: The phases of the open tasks by label, the one that moved last at the end.
        self.phases: dict[int, Phase] = {}
        #: Each event gets the next number. These are the latest of each kind and of each optimizer.
        self._clock, self._events = 0, {"step": 0}
        self._steps: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()

    def check(self, label: int | None, call: Call, needing: Needing) -> None:
        """Raise ``InputError`` unless the call is legal. A step has no label."""
        if label is not None:
            phase = self.phases.get(label, Phase.CLOSED)
        elif Phase.BEGUN in self.phases.values():
            phase = Phase.BEGUN
        else:
            phase = Phase.ENDED if self.phases else Phase.CLOSED
        move = MOVES[phase, call]
        if move.unless and (names := needing(move.unless)):
            raise incomplete(names, move.complaint)

    def move(self, label: int, call: Call) -> None:
        """Record that the call has succeeded."""
        phase = MOVES[self.phases.pop(label, Phase.CLOSED), call].to
        if phase is not Phase.CLOSED:
            self.phases[label] = phase
        self._events = {"step": self._clock}

    def note(self, event: str) -> None:
        self._clock = self._events[event] = self._clock + 1

    def has_happened(self, event: str, optimizer: Optimizer | None = None) -> bool:
        """Return whether it was noted since this optimizer's last step, or else in this phase."""
        since = 0 if optimizer is None else self._steps.get(optimizer, 0)
        return self._events.get(event, 0) > since

    def follow(self, optimizer: Optimizer) -> None:
        """Start on an optimizer. Nothing counts for it that another one has stepped on."""
        self._steps.setdefault(optimizer, self._events["step"])

    def note_step(self, optimizer: Optimizer) -> None:
        self._steps[optimizer] = self._events["step"] = self._clock

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_steps": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _steps=WeakKeyDictionary())
