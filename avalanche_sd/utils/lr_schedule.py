"""Learning rate schedules within a task."""

import math
from typing import Annotated, Literal

from pydantic import Field

from avalanche_sd.utils.settings import Count, NonNegative, Positive, Real, Settings

LearningRate = Annotated[Real, Field(gt=0, le=1e30)]


class Schedule(Settings):
    """Settings for the size of a task's steps, and for which weights the task ends with."""

    #: How the learning rate falls within a task. ``cosine`` takes it to 0, step by step.
    schedule: Literal["constant", "cosine", "plateau", "steps"] = "constant"
    #: Under ``steps``, the learning rate is multiplied by ``decay`` after each of these epochs.
    milestones: tuple[Count, ...] = (30, 60)
    #: Under ``plateau``, the learning rate is multiplied by ``decay`` after this many epochs
    #: without a better validation loss.
    patience: Count = 6
    decay: Annotated[Real, Field(gt=0, lt=1)] = 0.5  #: The factor of ``steps`` and ``plateau``.
    #: Under ``plateau``, the task ends once the learning rate has decayed below this.
    min_lr: Annotated[Real, Field(ge=0)] = 1e-5
    #: Whether a task ends with the last epoch's weights, or those with the best validation loss.
    keep: Literal["last", "best"] = "last"
    #: If set, the learning rate of the backbone (the first parameter group) after the first task.
    later_lr: LearningRate | None = None
    #: The epochs at the start of each task in which the learning rate rises from 0.
    warmup: NonNegative = 0.0
    #: If set, the largest norm of the gradient, over all parameters.
    clip: Positive | None = None

    @property
    def needs_validation(self) -> bool:
        return self.schedule == "plateau" or self.keep == "best"


class Rate:
    """The state of a learning rate schedule during one task. ``first`` is the initial value."""

    def __init__(self, schedule: Schedule, first: float) -> None:
        self._schedule, self._first = schedule, first
        self._decayed = 1.0
        self._best_loss = math.inf
        self._epochs_waited = 0

    @property
    def progress(self) -> tuple[float, float, int]:
        """The state to checkpoint: the decay so far, the best loss and the patience used up."""
        return self._decayed, self._best_loss, self._epochs_waited

    @progress.setter
    def progress(self, progress: tuple[float, float, int]) -> None:
        self._decayed, self._best_loss, self._epochs_waited = progress

    @property
    def is_spent(self) -> bool:
        """Whether the learning rate has decayed below ``min_lr``, so that the task should end."""
        return self._decayed < 1 and self._first * self._decayed < self._schedule.min_lr

    def factor(self, step: int, epochs: int, steps_per_epoch: int, most_epochs: int) -> float:
        """Return the factor of the initial learning rate, after so many steps and whole epochs.

        These are the closed forms of PyTorch's ``LinearLR``, ``MultiStepLR`` and
        ``CosineAnnealingLR``, so a resumed run needs only its clock.
        """
        rising = round(self._schedule.warmup * steps_per_epoch)
        if step < rising:
            return (step + 1) / (rising + 1)
        if self._schedule.schedule == "steps":
            return self._schedule.decay ** sum(epochs >= at for at in self._schedule.milestones)
        if self._schedule.schedule == "cosine":
            progress = (step - rising) / max(1, most_epochs * steps_per_epoch - rising)
            return (1 + math.cos(math.pi * progress)) / 2
        return self._decayed

    def observe(self, loss: float, epochs: int) -> bool:
        """Record the validation loss after so many epochs, and return whether it is the best."""
        if loss < self._best_loss:
            self._best_loss, self._epochs_waited = loss, 0
            return True
        self._epochs_waited += epochs > self._schedule.warmup
        if self._schedule.schedule == "plateau" and self._epochs_waited >= self._schedule.patience:
            self._decayed *= self._schedule.decay
            self._epochs_waited = 0
        return False
