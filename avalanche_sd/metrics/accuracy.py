"""The accuracy matrix, and from it the average accuracy (ACC) and backward transfer (BWT)."""

from statistics import fmean
from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training.templates import SupervisedTemplate


class AccuracyMatrix(PluginMetric):
    """Publishes ``accuracy/ACC``, ``accuracy/BWT`` and ``accuracy_by_task/<task>``, in percent.

    To fill the matrix, evaluate on all tasks seen so far after training each one. Unlike
    Avalanche's stream metrics, this metric gives every task the same weight, whatever its size.
    It ignores other streams, and evaluations that run while a task is being trained.

    Args:
        stream: The name of the stream to watch.
    """

    def __init__(self, stream: str = "test") -> None:
        super().__init__()
        self._stream = stream
        self._prefix = "accuracy" if stream == "test" else f"{stream}_accuracy"
        self.reset()

    def reset(self) -> None:
        #: The accuracies, indexed by the last task trained and then by the task evaluated.
        self._cells: dict[int, dict[int, float]] = {}
        self._last_task = -1
        self._is_training = False
        self._hits: Any = 0
        self._count = 0

    def result(self) -> list[list[float | None]]:
        """Return the matrix. Row ``t`` holds the accuracy on tasks 0 to ``t`` after task ``t``.

        An entry is ``None`` if that task was not evaluated at that point.
        """
        return [self._row(task) for task in range(self._last_task + 1)]

    @property
    def acc(self) -> float | None:
        """The mean accuracy after the latest task, or ``None`` until all tasks are evaluated."""
        row: list[Any] = self._row(self._last_task)
        return fmean(row) if row and None not in row else None

    @property
    def bwt(self) -> float | None:
        """Backward transfer: the mean change in accuracy on earlier tasks since each was trained.

        It is 0 after the first task, and ``None`` if an accuracy that it needs is missing.
        """
        final: list[Any] = self._row(self._last_task)[:-1]
        learned: list[Any] = [self._cells.get(task, {}).get(task) for task in range(len(final))]
        if self.acc is None or None in learned:
            return None
        return fmean(final) - fmean(learned) if final else 0.0

    def restore(self, rows: list[list[float | None]]) -> None:
        """Restore the matrix from an earlier ``result()``, to resume a run."""
        self.reset()
        for self._last_task, row in enumerate(rows):
            self._cells[self._last_task] = {
                task: cell for task, cell in enumerate(row) if cell is not None
            }

    def before_training_exp(self, strategy: SupervisedTemplate) -> None:
        self._is_training = True

    def after_training_exp(self, strategy: SupervisedTemplate) -> None:
        self._is_training = False
        self._last_task += 1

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
        row = self._cells.setdefault(self._last_task, {})
        if task > self._last_task or row.get(task) == accuracy:
            return []
        row[task] = accuracy
        values = {
            f"{self._prefix}_by_task/{task:02}": accuracy,
            f"{self._prefix}/ACC": self.acc,
            f"{self._prefix}/BWT": self.bwt,
        }
        return [
            MetricValue(self, name, value, self._last_task + 1)
            for name, value in values.items()
            if value is not None
        ]

    def _row(self, trained: int) -> list[float | None]:
        return [self._cells.get(trained, {}).get(task) for task in range(trained + 1)]
