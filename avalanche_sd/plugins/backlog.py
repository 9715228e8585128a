"""Decides when the projection plugin rebuilds its bases.

By default that is after each experience. The experiences of an online stream are too small to be
treated as tasks, so they are collected until a task boundary or a number of examples is reached.
"""

import warnings
from typing import Any

from avalanche_sd.errors import ProjectionWarning, remedy
from avalanche_sd.streams.scenario import is_online, whole_stream
from avalanche_sd.utils.settings import Count, Settings

#: The default number of examples between rebuilds, on a stream that hides its task boundaries.
DEFAULT_INTERVAL = 1000


class _Interval(Settings):
    rebuild_every: Count | None


class Backlog:
    """The data sets that have been trained on and not yet remembered."""

    def __init__(self, rebuild_every: int | None) -> None:
        self.interval = _Interval(rebuild_every=rebuild_every).rebuild_every
        self.datasets: list[Any] = []
        self._examples = 0
        self._since_boundary = 0
        #: How many experiences the present call of ``train`` has had.
        self.in_this_call = 0
        self._has_warned = False

    def add(self, experience: Any) -> None:
        self.datasets.append(experience.dataset)
        self._examples += len(experience.dataset)
        self.in_this_call += 1
        is_first = not is_online(experience) or experience.is_first_subexp
        self._since_boundary = 1 if is_first else self._since_boundary + 1

    def clear(self) -> None:
        self.datasets, self._examples = [], 0

    def is_due_before(self, experience: Any) -> bool:
        """Whether to rebuild before this experience, because it starts a new online task."""
        return bool(self.datasets) and is_online(experience) and starts_task(experience)

    def is_due_after(self, experience: Any) -> bool:
        """Whether to rebuild after this experience, which must have been added already."""
        if self.interval is not None and self._examples >= self.interval:
            return True
        if not is_online(experience):
            return self.interval is None
        if experience.access_task_boundaries:
            return self._ends_task(experience)
        if self.interval is None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "This online stream hides its task boundaries, so the bases are rebuilt every "
                f"{DEFAULT_INTERVAL} examples. "
                + remedy(python="Set rebuild_every, or split", command="Split")
                + " the stream with access_task_boundaries=True.",
                ProjectionWarning,
                stacklevel=2,
            )
        return self._examples >= (self.interval or DEFAULT_INTERVAL)

    def is_due_at_end(self, experience: Any) -> bool:
        """Whether an online stream has ended with this experience, the last that ``train`` got.

        It has if ``train`` got a stream. A single experience must say that it is the last of all.
        """
        if not (self.datasets and is_online(experience)) or hasattr(experience, "is_followed"):
            return False
        if self.in_this_call > 1 or experience.sub_stream_length == 1:
            return True
        if not self._ends_task(experience):
            return False
        whole = experience.origin_experience
        stream = whole and whole_stream(whole)
        return not whole or (stream is not None and whole.current_experience + 1 == len(stream))

    def _ends_task(self, experience: Any) -> bool:
        # Avalanche does not set `is_last_subexp` if the task divides evenly into experiences.
        return self._since_boundary == experience.sub_stream_length or experience.is_last_subexp


def starts_task(experience: Any) -> bool:
    """Whether the experience starts a task. False on online streams that hide their boundaries."""
    if not is_online(experience):
        return True
    return experience.access_task_boundaries and experience.is_first_subexp
