"""The base class of the networks that keep BatchNorm's running statistics for each task."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from avalanche_sd.engine.batches.tagged import tasks_in
from avalanche_sd.models.heads import MultiHeadNetwork
from avalanche_sd.models.statistics import TaskNorm, TaskStatistics


class TaskNormNetwork(MultiHeadNetwork):
    """A multi-head network that keeps running statistics for each task, for its ``TaskNorm``s.

    A subclass builds its layers, calls ``keep_statistics`` and implements ``backbone``.
    """

    def keep_statistics(self, tasks: int, momentum: float, batch_statistics: bool) -> None:
        channels, norms = 0, [each for each in self.modules() if isinstance(each, TaskNorm)]
        for norm in norms:
            norm.columns = slice(channels, channels + norm.num_features)
            channels += norm.num_features
        self._layout = tasks, channels, momentum
        self._norms = norms
        #: Whether training updates the running statistics.
        self.gathers_statistics = True
        self.statistics: TaskStatistics | None = TaskStatistics(*self._layout)
        self.batch_statistics = batch_statistics

    @property
    def batch_statistics(self) -> bool:
        """Whether evaluation follows the papers, and normalises by each batch's own statistics."""
        return self._modules.get("statistics") is None or self._follows_papers

    @batch_statistics.setter
    def batch_statistics(self, value: bool) -> None:
        self._follows_papers = value
        for norm in self._norms:
            norm.batch_statistics = self.batch_statistics

    def add_task(self, task: int, classes: int = 0) -> None:
        if task not in self.heads and (statistics := self._modules.get("statistics")) is not None:
            cast(TaskStatistics, statistics).add(task)
        super().add_task(task, classes)

    def backbone(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def features(self, x: Tensor, task_labels: Tensor | int | None = None) -> Tensor:
        statistics: Any = self._modules.get("statistics")
        is_unused = not self.gathers_statistics if self.training else self.batch_statistics
        if statistics is None or is_unused:
            return self._run(x, None)
        tasks: Sequence[Any] = [*tasks_in(task_labels)] or [None]
        # A task that comes again after it was remembered must train as it will be evaluated.
        if self.training and not all(map(statistics.are_frozen, tasks)):
            # A mixed batch trains each of its tasks on the statistics of all of it.
            moments = torch.zeros_like(statistics.latest)
            features = self._run(x, (moments, True))
            for task in tasks:
                statistics.update(task, moments)
            return features
        if len(tasks) == 1:
            return self._run(x, (statistics.moments_of(tasks[0]), False))
        assert isinstance(task_labels, Tensor)
        rows = [(task_labels == task).nonzero()[:, 0] for task in tasks]
        parts = [self.features(x[own], task) for task, own in zip(tasks, rows, strict=True)]
        return torch.cat(parts)[torch.cat(rows).argsort()]

    def forward(self, x: Tensor, task_labels: Tensor | int | None) -> Any:
        if task_labels is None and not (self.training or self.batch_statistics):
            return {task: self.forward(x, task) for task in self.heads.known_train_tasks_labels}
        return self.heads(self.features(x, task_labels), task_labels)

    def _run(self, x: Tensor, lent: tuple[Tensor, bool] | None) -> Tensor:
        for norm in self._norms:
            norm.lent = lent  # it stays, as activation checkpointing repeats a part of the pass
        return self.backbone(x)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *args: Any) -> None:
        """Load a state. One from version 0.1 has no running statistics, so use the batch's."""
        if any(key.startswith(f"{prefix}statistics.") for key in state):
            if self.statistics is None:
                self.statistics = TaskStatistics(*self._layout).to(next(self.parameters()))
        elif all(prefix + name in state for name, _ in self.named_parameters()):
            # Only a whole state has metadata. A trained network's parameters may be put back alone.
            is_whole = bool(args[0])
            if self.statistics is not None and (is_whole or not self.statistics.is_trained):
                self.statistics = None
        self.batch_statistics = self._follows_papers
        super()._load_from_state_dict(state, prefix, *args)
