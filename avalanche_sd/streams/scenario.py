"""Tells which scenario a stream of experiences is."""

from collections.abc import Iterable
from typing import Any


def scenario_of(stream: Iterable[Any]) -> str:
    """Return ``"task-incremental"``, ``"class-incremental"`` or ``"domain-incremental"``.

    It is the first if there is more than one task label, and otherwise the second if
    a later experience has a class that the first one lacks.
    """
    experiences = list(stream)
    if len(set().union(*map(task_labels_of, experiences))) > 1:
        return "task-incremental"
    classes = map(classes_of, experiences)
    first = next(classes, None)
    has_new = first is not None and any(each and each - first for each in classes)
    return "class-incremental" if has_new else "domain-incremental"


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
