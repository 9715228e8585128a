"""The accuracy matrix, and from it the average accuracy (ACC) and backward transfer (BWT)."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training.templates import SupervisedTemplate


class AccuracyMatrix(PluginMetric):
    """Publishes ``accuracy/ACC``, ``accuracy/BWT`` and ``accuracy_by_task/<task>``, in percent.

    To fill the matrix, evaluate on all tasks seen so far after training each one. A task is an
    experience's position in its stream, and tasks may be trained in any order, in part, again, or
    as an online stream. Unlike Avalanche's stream metrics, this metric gives every task the same
    weight. It ignores other streams, and evaluations that run while a task is being trained.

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
        #: For each row, the accuracy on each task that has been evaluated since.
        self._rows: list[dict[int, float]] = []
        self._is_training = False
        self._hits: Any = 0
        self._count = 0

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
        """The mean accuracy on the trained tasks, or ``None`` until all of them are evaluated."""
        final: list[Any] = [self._rows[-1].get(task) for task in dict.fromkeys(self.trained)]
        return fmean(final) if final and None not in final else None

    @property
    def bwt(self) -> float | None:
        """The backward transfer, or mean change on the other tasks since each was last trained.

        It is 0 after the first task, and ``None`` if an accuracy that it needs is missing.
        """
        if self.acc is None:
            return None
        pairs = zip(self.trained, self._rows, strict=True)
        learned: dict[int, Any] = {task: row.get(task) for task, row in pairs}
        del learned[self.trained[-1]]
        if None in learned.values():
            return None
        final = [self._rows[-1][task] for task in learned]
        return fmean(final) - fmean(learned.values()) if learned else 0.0

    def restore(self, rows: list[list[float | None]], trained: Sequence[int] | None = None) -> None:
        """Go on from an earlier ``result()`` and ``trained``, which by default is 0, 1, 2, ..."""
        self.reset()
        self.trained = list(range(len(rows)) if trained is None else trained)
        tasks = list(dict.fromkeys(self.trained))
        for row in rows:
            cells = zip(tasks, row, strict=False)
            self._rows.append({task: cell for task, cell in cells if cell is not None})

    def before_training_exp(self, strategy: SupervisedTemplate) -> None:
        self._is_training = True

    def after_training_exp(self, strategy: SupervisedTemplate) -> None:
        self._is_training = False
        # The small experiences of an online stream name the one that they were cut from.
        whole = getattr(strategy.experience, "origin_experience", None) or strategy.experience
        task = whole.logging().current_experience
        if self.trained[-1:] == [task]:
            self._rows[-1] = {}
        else:
            self.trained.append(task)
            self._rows.append({})

    def before_eval_exp(self, strategy: SupervisedTemplate) -> None:
        self._hits, self._count = 0, 0

    def after_eval_iteration(self, strategy: SupervisedTemplate) -> None:
        self._hits += (strategy.mb_output.argmax(1) == strategy.mb_y).sum()
        self._count += len(strategy.mb_y)

    def after_eval_exp(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        experience = strategy.experience
        if self._is_training or not self._count or experience.origin_stream.name != self._stream:
            return []
        task, accuracy = experience.current_experience, 100 * int(self._hits) / self._count
        if task not in self.trained or self._rows[-1].get(task) == accuracy:
            return []
        self._rows[-1][task] = accuracy
        values = {
            f"{self._prefix}_by_task/{task:02}": accuracy,
            f"{self._prefix}/ACC": self.acc,
            f"{self._prefix}/BWT": self.bwt,
        }
        return [
            MetricValue(self, name, value, len(self._rows))
            for name, value in values.items()
            if value is not None
        ]
