"""The progress of a whole run, with the time that remains."""

import sys
import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from tqdm import tqdm

#: A log file would keep every redraw of a bar, so it gets a plain line this often instead.
SECONDS_BETWEEN_LINES = 60


class Progress(SupervisedPlugin):
    """Counts epochs. Tasks may stop early, so later ones are assumed to last the mean so far.

    Until a task has ended there is no such mean, and the time is given as an upper limit.

    Args:
        title: The name of the run.
        tasks: How many it has.
        limit: The most epochs that a task may take.
        lengths: The epochs of each task that has ended.
        within: The epochs of the next task that are done already.
        pieces: On an online stream, the number of experiences in each task.
        may_stop_early: Whether a task may end before its limit.
    """

    def __init__(
        self,
        title: str,
        tasks: int,
        limit: int,
        lengths: Sequence[int],
        within: int,
        pieces: Sequence[int] | None = None,
        may_stop_early: bool = False,
    ) -> None:
        super().__init__()
        self._may_stop_early = may_stop_early
        self._title, self._tasks, self._limit, self._lengths = title, tasks, limit, list(lengths)
        #: The finished epochs of this task, and those of them from before its present phase.
        self._epochs = self._earlier_phases = 0
        self._pieces, self._finished_pieces = pieces or [1] * tasks, 0
        self._resumed_at = sum(lengths) + within
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(
            desc=title,
            total=self._resumed_at + self._epochs_left(within),
            initial=self._resumed_at,
            bar_format=self._bar_format(),
            mininterval=0.2,
            miniters=0,
            smoothing=0,
            dynamic_ncols=True,
            leave=False,
            disable=not sys.stderr.isatty(),
        )

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._bar.set_description_str(self._place())
        self._earlier_phases = self._epochs = 0

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._finished_pieces += 1

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._epochs = self._earlier_phases + strategy.clock.train_exp_epochs + 1

    def before_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if not strategy.clock.train_exp_epochs:  # the task has begun, or is being trained again
            self._earlier_phases = self._epochs

    def after_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        clock = strategy.clock
        share = (clock.train_epoch_iterations + 1) / len(strategy.dataloader)
        within = self._earlier_phases + clock.train_exp_epochs + share
        within = (self._finished_pieces * self._limit + within) / self._pieces[len(self._lengths)]
        done = sum(self._lengths) + within
        self._bar.total = done + self._epochs_left(within)
        self._bar.update(done - self._bar.n)
        if self._bar.disable and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            epoch = f"epoch {clock.train_exp_epochs + 1} of {strategy.train_epochs}"
            self._report(f"{self._place()}: {epoch}", within)

    def end_task(self, epochs: int, summary: str) -> None:
        line = f"{self._place()}: {summary}"
        self._lengths.append(epochs)
        self._finished_pieces, self._bar.bar_format = 0, self._bar_format()
        self._report(line, within=0)

    def close(self) -> None:
        self._bar.close()

    def _place(self) -> str:
        return f"{self._title}, task {len(self._lengths) + 1} of {self._tasks}"

    def _bar_format(self) -> str:
        left = self._time_left("{remaining}")
        return "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, " + left

    def _time_left(self, time_left: str) -> str:
        is_upper_limit = self._may_stop_early and not self._lengths
        return f"at most {time_left} left" if is_upper_limit else f"{time_left} left"

    def _epochs_left(self, within: float) -> float:
        usual = fmean(self._lengths or [self._limit])
        return usual * (self._tasks - len(self._lengths)) - min(within, usual)

    def _report(self, line: str, within: float) -> None:
        self._last_line = time.monotonic()
        trained, left = sum(self._lengths) + within - self._resumed_at, self._epochs_left(within)
        if self._bar.disable and trained > 0 and left > 0:
            pace = (self._last_line - self._started) / trained
            line += f" ({self._time_left(tqdm.format_interval(pace * left))})"
        tqdm.write(line, file=sys.stderr)
