"""Runs each example in Avalanche as its own task, for extensions that need task labels."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.engine.batches.sampling import Indexed
from avalanche_sd.engine.batches.tagged import tasks_in
from avalanche_sd.engine.core import Core
from avalanche_sd.engine.layers.norms import uses_batch_statistics
from avalanche_sd.errors import InputError
from avalanche_sd.plugins.backlog import starts_task
from avalanche_sd.plugins.strategy_access import indexed
from avalanche_sd.streams.scenario import whole_stream


def check_labels(core: Core, experience: Any) -> None:
    """Raise ``InputError`` unless the task labels tell this experience from the others."""
    labels, stream = _labels_of(experience), whole_stream(experience)
    if stream is None:
        indistinct = starts_task(experience) and core.labels == labels
    else:
        indistinct = len(stream) > 1 and all(_labels_of(each) == labels for each in stream)
    if indistinct:
        raise _no_labels(f"every experience here has the task labels {sorted(labels)}")


def by_label(strategy: SupervisedTemplate, datasets: Sequence[Any]) -> list[tuple[int, Indexed]]:
    """Return each task label in these data sets, with its examples."""
    subsets = defaultdict(list)
    for dataset in datasets:
        labels = dataset.targets_task_labels
        for label in labels.uniques:
            whole = len(labels.uniques) == 1
            own = dataset if whole else dataset.subset(labels.val_to_idx[label])
            subsets[int(label)].append(own)
    return [(label, indexed(strategy, subsets[label])) for label in sorted(subsets)]


class Router:
    """Runs a strategy's own ``forward`` and ``backward`` inside ``projector.task``.

    Callbacks would miss code that calls ``forward`` directly, such as a validation pass.
    """

    def __init__(self, core: Core, strategy: SupervisedTemplate) -> None:
        self._core, self.strategy, self._routes = core, strategy, True
        #: The task of the last batch, if it had only one.
        self._only_task: int | None = None

    def unrouted_forward(self) -> Any:
        """Run the strategy's ``forward`` as whichever task the projector has chosen."""
        try:
            self._routes = False
            return self.strategy.forward()
        finally:
            self._routes = True

    def forward(self, forward: Callable[[], Any]) -> Any:
        if not self._routes:
            return forward()
        strategy = self.strategy
        _labels_of(strategy.experience)
        batch, labels = strategy.mbatch, strategy.mb_task_id
        tasks = tasks_in(labels)
        self._only_task = tasks[0] if len(tasks) == 1 else None
        if self._only_task is not None:
            with self._core.as_task(self._only_task):
                return forward()

        # Batch statistics need the whole batch, so then each task runs all of it.
        whole = uses_batch_statistics(strategy.model)
        rows, outputs = [(labels == task).nonzero()[:, 0] for task in tasks], []
        try:
            for task, own in zip(tasks, rows, strict=True):
                strategy.mbatch = batch if whole else [tensor[own] for tensor in batch]
                with self._core.as_task(task):
                    output = forward()
                outputs.append(output[own] if whole else output)
        finally:
            strategy.mbatch = batch
        return torch.cat(outputs)[torch.cat(rows).argsort()]

    def backward(self, backward: Callable[[], None]) -> None:
        # Activation checkpointing runs parts of the forward pass again here.
        task = self._only_task
        with nullcontext() if task is None else self._core.as_task(task):
            backward()


def _labels_of(experience: Any) -> set[int]:
    if not hasattr(experience, "task_labels"):
        raise _no_labels("this experience has none")
    return set(map(int, experience.task_labels))


def _no_labels(cause: str) -> InputError:
    return InputError(
        f"This method keeps parameters for each task and so needs task labels, but {cause}. Build "
        "the benchmark with return_task_id=True or task_labels=True, pass an online stream "
        "through with_task_labels, or use a method that needs none, such as GPM or SGP."
    )
