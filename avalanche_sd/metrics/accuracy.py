"""The accuracy matrix, and the figures that papers take from it."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_sd.errors import ProjectionWarning
from avalanche_sd.metrics.tallies import Tally, by_task, training_stream_of

_Row = dict[int, float]


class _UndefinedError(Exception):
    """Says why a figure does not exist."""


class AccuracyMatrix(PluginMetric):
    """Publishes ``accuracy/ACC``, ``BWT``, ``last``, ``average`` and ``accuracy_by_task/<task>``.

    All are in percent. To fill the matrix, evaluate on all tasks seen so far after training each
    one. A task is an experience's position in its stream, and tasks may be trained in any order, in
    part, again, or as an online stream. One test set for all tasks is divided by their classes.

    Other streams are ignored. An evaluation within a task counts only if the task ends with those
    weights. A figure that does not exist is ``None``, and reading it warns of the reason.

    Args:
        stream: The name of the stream to watch.
    """

    def __init__(self, stream: str = "test") -> None:
        super().__init__()
        self._stream = stream
        self._prefix = "accuracy" if stream == "test" else f"{stream}_accuracy"
        self.reset()

    def reset(self) -> None:
        #: The task that was trained in each row. Training a task on without a break adds no row.
        self.trained: list[int] = []
        #: The number of each task's test examples, and whether the training stream blends tasks.
        self.test_sets: dict[str, Any] = {"sizes": {}, "is_blended": False}
        #: For each row, the accuracy on each task that has been evaluated since.
        self._rows: list[_Row] = []
        self._is_training = False
        #: The last evaluation within the present task, and the sums of the weights that it had.
        self._interim: _Row = {}
        self._sums: dict[str, float] = {}
        self._batches: list[Tensor] = []
        self._tallies: dict[int, Tally] = {}

    def result(self) -> list[list[float | None]]:
        """Return the matrix. Row ``t`` is taken after training the task ``trained[t]``.

        It holds the accuracy on each task so far, in the order in which they were first trained,
        or ``None`` if that task was not evaluated at that point.
        """
        return [
            [row.get(task) for task in dict.fromkeys(self.trained[: number + 1])]
            for number, row in enumerate(self._rows)
        ]

    @property
    def acc(self) -> float | None:
        """The mean accuracy on the trained tasks, each of which counts equally."""
        return self._figure("ACC")

    @property
    def bwt(self) -> float | None:
        """The backward transfer, or mean change on the other tasks since each was last trained."""
        return self._figure("BWT")

    @property
    def last(self) -> float | None:
        """The accuracy on all test examples of the trained tasks."""
        return self._figure("last")

    @property
    def average(self) -> float | None:
        """The average incremental accuracy, which is the mean of ``last`` after each task."""
        return self._figure("average")

    def restore(
        self,
        rows: list[list[float | None]],
        trained: Sequence[int] | None = None,
        test_sets: Mapping[str, Any] | None = None,
    ) -> None:
        """Go on from an earlier ``result()``, ``trained`` (or 0, 1, 2, ...) and ``test_sets``."""
        self.reset()
        self.trained = list(range(len(rows)) if trained is None else trained)
        if test_sets:
            self.test_sets = {**test_sets, "sizes": dict(test_sets["sizes"])}
        tasks = list(dict.fromkeys(self.trained))
        for row in rows:
            cells = zip(tasks, row, strict=False)
            self._rows.append({task: cell for task, cell in cells if cell is not None})

    def before_training_exp(self, strategy: SupervisedTemplate) -> None:
        self._is_training, self._interim = True, {}

    def after_training_exp(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        self._is_training, experience = False, strategy.experience
        if shares := getattr(experience, "n_samples_from_each_exp", None):
            self.test_sets["is_blended"] = True
            tasks = [
                task for task, count in enumerate(shares) if count and task not in self.trained
            ]
        else:  # the small experiences of an online stream name the one that they were cut from
            whole = getattr(experience, "origin_experience", None) or experience
            task = whole.logging().current_experience
            tasks = [] if self.trained[-1:] == [task] else [task]
        self.trained += tasks
        self._rows += [{} for _ in tasks]
        self._rows[-1] = {}
        now = _sums(strategy.model) if self._interim else {}
        is_final = all(now.get(name, total) == total for name, total in self._sums.items())
        return self._enter(self._interim if is_final else {})

    def before_eval(self, strategy: SupervisedTemplate) -> None:
        self._tallies = {}

    def before_eval_exp(self, strategy: SupervisedTemplate) -> None:
        self._batches = []

    def after_eval_iteration(self, strategy: SupervisedTemplate) -> None:
        if strategy.experience.origin_stream.name == self._stream:
            labels, batch = strategy.mb_y, strategy.mbatch
            is_labelled = len(batch) > 2 and hasattr(strategy.experience, "task_labels")
            tasks = batch[-1] if is_labelled else torch.zeros_like(labels)
            hits = strategy.mb_output.argmax(1) == labels
            self._batches.append(torch.stack([each.long() for each in (tasks, labels, hits)], 1))

    def after_eval_exp(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        if not self._batches:
            return []
        experience, outcomes = strategy.experience, torch.cat(self._batches).tolist()
        tally = self._tallies[experience.current_experience] = Counter(map(tuple, outcomes))
        training, parts = training_stream_of(experience)
        if training is None:
            tallies = {experience.current_experience: (tally, tally.total())}
        elif len(self._tallies) == parts:
            tallies = by_task(sum(self._tallies.values(), Counter()), training)
        else:
            return []
        row = {}
        for task, (own, size) in tallies.items():
            self.test_sets["sizes"][task] = size
            row[task] = 100 * sum(own[key] for key in own if key[2]) / own.total()
        if not self._is_training:
            return self._enter(row)
        self._interim = row if len(self._tallies) == 1 else self._interim | row
        return []

    def after_eval(self, strategy: SupervisedTemplate) -> None:
        if self._is_training and self._tallies:
            self._sums = _sums(strategy.model)

    def _enter(self, row: _Row) -> list[MetricValue]:
        """Put these accuracies into the last row, and return what is new."""
        new = {t: row[t] for t in row if t in self.trained and self._rows[-1].get(t) != row[t]}
        if not new:
            return []
        self._rows[-1] |= new
        values: dict[str, Any] = {f"{self._prefix}_by_task/{task:02}": new[task] for task in new}
        for name in ("ACC", "BWT", "last", "average"):
            values[f"{self._prefix}/{name}"] = self._figure(name, warns=False)
        return [
            MetricValue(self, name, value, len(self._rows))
            for name, value in values.items()
            if value is not None
        ]

    def _figure(self, name: str, warns: bool = True) -> float | None:
        try:
            return self._compute(name, len(self._rows) - 1)
        except _UndefinedError as reason:
            if warns:
                message = f"AccuracyMatrix.{name.lower()} is None, because {reason}."
                warnings.warn(message, ProjectionWarning, stacklevel=3)
            return None

    def _compute(self, name: str, number: int) -> float:
        if number < 0:
            raise _UndefinedError("nothing has been trained")
        if name in ("BWT", "average") and self.test_sets["is_blended"]:
            raise _UndefinedError("the stream blends its tasks, so none of them has an end")
        tasks = list(dict.fromkeys(self.trained[: number + 1]))
        final = self._cells(number, tasks)
        if name == "ACC":
            return fmean(final)
        if name == "average":
            return fmean(self._compute("last", each) for each in range(number + 1))
        if name == "last":
            if not self.test_sets["sizes"].keys() >= set(tasks):
                raise _UndefinedError("the sizes of the test sets were not stored. Evaluate again")
            sizes = [self.test_sets["sizes"][task] for task in tasks]
            return fmean(final, sizes if any(sizes) else None)
        ends = {task: row for row, task in enumerate(self.trained) if task != self.trained[-1]}
        learned = [self._cells(row, [task])[0] for task, row in ends.items()]
        return fmean(self._cells(number, ends)) - fmean(learned) if ends else 0.0

    def _cells(self, number: int, tasks: Iterable[int]) -> list[float]:
        try:
            return [self._rows[number][task] for task in tasks]
        except KeyError as missing:
            raise _UndefinedError(
                f"task {missing} was not evaluated with the final weights of task "
                f"{self.trained[number]}. Call eval on the {self._stream} stream after each task"
            ) from None


def _sums(model: nn.Module) -> dict[str, float]:
    named = [*model.named_parameters(), *model.named_buffers()]
    return {name: float(tensor.detach().float().sum()) for name, tensor in named}
