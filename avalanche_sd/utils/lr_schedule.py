"""How the learning rate moves within a task, and which weights the task ends with."""

import math
from typing import Annotated, Literal

from pydantic import Field

from avalanche_sd.utils.settings import Count, Real, Settings

LearningRate = Annotated[Real, Field(gt=0, le=1e30)]


class Schedule(Settings):
    schedule: Literal["constant", "cosine", "plateau", "steps"] = "constant"
    #: Under ``steps``, the rate is multiplied by ``decay`` after each of these epochs.
    milestones: tuple[Count, ...] = (30, 60)
    #: Epochs without a better validation loss, after which the rate is multiplied by ``decay``.
    patience: Count = 6
    decay: Annotated[Real, Field(gt=0, lt=1)] = 0.5
    #: The task ends when the rate has decayed to less than this.
    min_lr: Annotated[Real, Field(ge=0)] = 1e-5
    keep: Literal["last", "best"] = "last"
    #: The rate of the optimizer's first group from the second task on, if it differs.
    later_lr: LearningRate | None = None

    @property
    def needs_validation(self) -> bool:
        return self.schedule == "plateau" or self.keep == "best"


class Rate:
    """The course of a schedule through one task."""

    def __init__(self, schedule: Schedule, first: float) -> None:
        self._schedule, self._first = schedule, first
        self._decayed = 1.0
        self._best_loss = math.inf
        self._epochs_waited = 0

    @property
    def progress(self) -> tuple[float, float, int]:
        return self._decayed, self._best_loss, self._epochs_waited

    @progress.setter
    def progress(self, progress: tuple[float, float, int]) -> None:
        self._decayed, self._best_loss, self._epochs_waited = progress

    @property
    def is_spent(self) -> bool:
        return self._decayed < 1 and self._first * self._decayed < self._schedule.min_lr

    def factor(self, progress: float, epochs: int) -> float:
        """The multiple of the first rate, after this share of the steps and this many epochs."""
        if self._schedule.schedule == "steps":
            return self._schedule.decay ** sum(epochs >= at for at in self._schedule.milestones)
        if self._schedule.schedule == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return self._decayed

    def observe(self, loss: float) -> bool:
        """Take in an epoch's validation loss, and tell whether it is the best so far."""
        if loss < self._best_loss:
            self._best_loss, self._epochs_waited = loss, 0
            return True
        self._epochs_waited += 1
        if self._schedule.schedule == "plateau" and self._epochs_waited >= self._schedule.patience:
            self._decayed *= self._schedule.decay
            self._epochs_waited = 0
        return False
