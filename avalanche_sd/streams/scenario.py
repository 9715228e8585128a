"""Tells which scenario a stream of experiences is."""

from collections.abc import Iterable, Sized
from typing import Any

from avalanche.benchmarks import NIScenario
from avalanche.benchmarks.scenarios.online import OnlineCLExperience

#: Below this share of the examples, new classes are taken for rare ones that were missed by chance.
NEW_SHARE = 0.1


def scenario_of(stream: Iterable[Any]) -> str:
    """Return ``"task-incremental"``, ``"class-incremental"`` or ``"domain-incremental"``.

    It is the first if there is more than one task label. Otherwise it is the second if classes that
    the first experience lacks make up ``NEW_SHARE`` of a later one.
    """
    experiences = list(stream)
    if len(set().union(*map(task_labels_of, experiences))) > 1:
        return "task-incremental"
    first = classes_of(experiences[0]) if experiences else None
    if first is None or isinstance(getattr(stream, "benchmark", None), NIScenario):
        return "domain-incremental"
    has_new = any(_brings_new_classes(each, first) for each in experiences[1:])
    return "class-incremental" if has_new else "domain-incremental"


def _brings_new_classes(experience: Any, old: set[int]) -> bool:
    classes = classes_of(experience) or set()
    if classes <= old or classes.isdisjoint(old):
        return not classes <= old
    targets = experience.dataset.targets
    return sum(int(label) not in old for label in targets) >= NEW_SHARE * len(targets)


def is_online(experience: Any) -> bool:
    return isinstance(experience, OnlineCLExperience)


def whole_stream(experience: Any) -> Any:
    """Return the experience's unsliced stream, or ``None`` if that is online or lazy."""
    # The public property raises if there is none.
    stream = None if is_online(experience) else experience._origin_stream
    if stream is not None:
        stream = getattr(stream.benchmark, "streams", {}).get(stream.name, stream)
    return stream if isinstance(stream, Sized) and hasattr(stream, "__getitem__") else None


def task_labels_of(experience: Any) -> frozenset[int]:
    return frozenset(map(int, getattr(experience, "task_labels", ())))


def classes_of(experience: Any) -> set[int] | None:
    """Return the experience's classes, or ``None`` if its targets are not class labels."""
    listed = getattr(experience, "classes_in_this_experience", None)
    return classes_in(experience.dataset) if listed is None else _as_labels(listed)


def classes_in(dataset: Any) -> set[int] | None:
    try:
        return _as_labels(dataset.targets.uniques)
    except (AttributeError, TypeError):  # it has no targets, or they cannot be hashed
        return None


def _as_labels(values: Iterable[Any]) -> set[int] | None:
    plain = [each.tolist() if hasattr(each, "tolist") else each for each in values]
    return set(plain) if all(isinstance(each, int) and each >= 0 for each in plain) else None
