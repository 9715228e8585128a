"""Divides test examples among the tasks, where the test stream is not cut as the training one."""

from collections import Counter
from collections.abc import Sized
from typing import Any

from avalanche_sd.streams.scenario import classes_of, task_labels_of, whole_stream

#: The number of examples for each task label, class, and whether the prediction was right.
Tally = Counter[tuple[int, ...]]


def training_stream_of(experience: Any) -> tuple[Any, int]:
    """Return the training stream, unless it is as long as this one's stream, and that length."""
    own = whole_stream(experience)
    training: Any = getattr(own and own.benchmark, "streams", {}).get("train")
    is_known = isinstance(training, Sized) and hasattr(training, "__getitem__")
    return (training, len(own)) if is_known and len(training) != len(own) else (None, 1)


def by_task(tally: Tally, training: Any) -> dict[int, tuple[Tally, int]]:
    """Return the examples of each task, and how many of them no earlier task has.

    A task has the classes that it is the first to bring. If it brings none, it has all its classes.
    """
    has_labels, rest, tallies = len({key[0] for key in tally}) > 1, set(tally), {}
    for task, experience in enumerate(training):
        labels, classes = task_labels_of(experience), classes_of(experience) or ()
        own = {key for key in tally if key[1] in classes and (key[0] in labels or not has_labels)}
        new, rest = own & rest, rest - own
        if own:
            examples = Counter({key: tally[key] for key in new or own})
            tallies[task] = examples, examples.total() if new else 0
    return tallies
