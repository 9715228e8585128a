"""Runs each example in Avalanche as its own task, for extensions that need task labels."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.engine.batches.sampling import Indexed
from avalanche_sd.engine.batches.tagged import tasks_in
from avalanche_sd.engine.layers.norms import uses_batch_statistics
from avalanche_sd.errors import InputError
from avalanche_sd.plugins.backlog import starts_task
from avalanche_sd.plugins.strategy_access import indexed, whole_stream
from avalanche_sd.projector import Projector


def install(projector: Projector, strategy: SupervisedTemplate) -> None:
    """Replace the strategy's ``forward`` and ``backward`` with versions that route by task label.

    Callbacks would miss code that calls ``forward`` directly, such as a validation pass.
    """
    if _router_of(strategy) is None:
        router = _Router(projector, strategy)
        strategy.forward, strategy.backward = router.forward, router.backward


def unrouted_forward(strategy: SupervisedTemplate) -> Callable[[], Any]:
    """Return the ``forward`` that the strategy had before ``install``."""
    router = _router_of(strategy)
    return strategy.forward if router is None else router.original_forward


def check_labels(projector: Projector, experience: Any) -> None:
    """Raise ``InputError`` unless the task labels tell this experience from the others."""
    labels, stream = _labels_of(experience), whole_stream(experience)
    if stream is None:
        indistinct = starts_task(experience) and projector.labels == labels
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


class _Router:
    """Runs a strategy's own ``forward`` and ``backward`` inside ``projector.task``."""

    def __init__(self, projector: Projector, strategy: SupervisedTemplate) -> None:
        self._projector, self._strategy = projector, strategy
        self.original_forward, self._backward = strategy.forward, strategy.backward
        #: The task of the last batch, if it had only one.
        self._only_task: int | None = None

    def forward(self) -> Any:
        strategy = self._strategy
        _labels_of(strategy.experience)
        batch, labels = strategy.mbatch, strategy.mb_task_id
        tasks = tasks_in(labels)
        self._only_task = tasks[0] if len(tasks) == 1 else None
        if self._only_task is not None:
            return self._forward_as(self._only_task)

        # Batch statistics need the whole batch, so then each task runs all of it.
        whole = uses_batch_statistics(strategy.model)
        rows, outputs = [(labels == task).nonzero()[:, 0] for task in tasks], []
        try:
            for task, own in zip(tasks, rows, strict=True):
                strategy.mbatch = batch if whole else [tensor[own] for tensor in batch]
                output = self._forward_as(task)
                outputs.append(output[own] if whole else output)
        finally:
            strategy.mbatch = batch
        return torch.cat(outputs)[torch.cat(rows).argsort()]

    def backward(self) -> None:
        # Activation checkpointing runs parts of the forward pass again here.
        task = self._only_task
        with nullcontext() if task is None else self._projector.task(task):
            self._backward()

    def _forward_as(self, task: int) -> Any:
        with self._projector.task(task):
            return self.original_forward()


def _router_of(strategy: SupervisedTemplate) -> _Router | None:
    owner = getattr(strategy.forward, "__self__", None)
    return owner if isinstance(owner, _Router) else None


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
