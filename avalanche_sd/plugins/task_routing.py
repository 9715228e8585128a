"""TRGP in Avalanche, where each example runs under the scaling of its own task label."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_sd.engine.batches.sampling import Indexed
from avalanche_sd.engine.batches.tagged import BatchTag, TaggedBatch, tag_of
from avalanche_sd.engine.layers.norms import uses_batch_statistics
from avalanche_sd.errors import InputError
from avalanche_sd.plugins.backlog import starts_task
from avalanche_sd.plugins.projection import ProjectionPlugin, indexed, whole_stream
from avalanche_sd.projector import Projector


class TRGPPlugin(ProjectionPlugin):
    """Trust Region Gradient Projection (Lin et al., ICLR 2022). It needs task labels.

    Takes ``GPMPlugin``'s settings too.

    Args:
        trust (0.5): The share of a layer's gradient that must lie in an old task's space, for
            the layer to reuse that task.
        trusted_tasks (2): The most old tasks that a layer reuses.
    """

    method = "trgp"

    def before_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        super().before_training(strategy, **kwargs)
        self._intercept(strategy)

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        labels, stream = _labels_of(strategy.experience), whole_stream(strategy.experience)
        if stream is None:
            indistinct = (
                starts_task(strategy.experience) and self.projector.trust_regions().keys() == labels
            )
        else:
            indistinct = len(stream) > 1 and all(_labels_of(each) == labels for each in stream)
        if indistinct:
            raise _no_labels(f"every experience here has the task labels {sorted(labels)}")
        super().before_training_exp(strategy, **kwargs)

    def before_eval(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self.projector._model is not strategy.model:
            self.projector.model = strategy.model  # its state was loaded, not trained
        self._intercept(strategy)

    def _intercept(self, strategy: SupervisedTemplate) -> None:
        # Callbacks would miss those who call `forward` themselves, such as a validation pass.
        if not isinstance(getattr(strategy.forward, "__self__", None), _ByTask):
            by_task = _ByTask(self.projector, strategy)
            strategy.forward, strategy.backward = by_task.forward, by_task.backward
            strategy._unpack_minibatch = by_task.unpack

    def _tasks(
        self, strategy: SupervisedTemplate, datasets: Sequence[Any]
    ) -> list[tuple[int | None, Indexed]]:
        parts = defaultdict(list)
        for dataset in datasets:
            labels = dataset.targets_task_labels
            for label in labels.uniques:
                whole = len(labels.uniques) == 1
                own = dataset if whole else dataset.subset(labels.val_to_idx[label])
                parts[int(label)].append(own)
        return [(label, indexed(strategy, parts[label])) for label in sorted(parts)]

    def _openings(self, strategy: SupervisedTemplate) -> Iterable[tuple[int | None, Any]]:
        return self._tasks(strategy, [strategy.experience.dataset])

    def _forward(self, strategy: SupervisedTemplate) -> Any:
        return strategy.forward.__self__.unscaled_forward()


class _ByTask:
    """A strategy's own ``forward`` and ``backward``, under the scaling of the batch's tasks."""

    def __init__(self, projector: Projector, strategy: SupervisedTemplate) -> None:
        self._projector, self._strategy = projector, strategy
        self.unscaled_forward, self._backward = strategy.forward, strategy.backward
        self._unpack = strategy._unpack_minibatch
        self._only_task: int | None = None

    def unpack(self) -> None:
        """Notes a lone task label while it is on the host, where reading it makes nobody wait."""
        strategy, labels = self._strategy, self._strategy.mbatch[-1]
        self._unpack()
        is_moved = isinstance(labels, Tensor) and labels.is_cpu and not strategy.mbatch[-1].is_cpu
        if is_moved and isinstance(strategy.mbatch, list) and len(tasks := labels.unique()) == 1:
            strategy.mbatch = TaggedBatch(strategy.mbatch, BatchTag(int(tasks)))

    def forward(self) -> Any:
        strategy = self._strategy
        _labels_of(strategy.experience)
        batch, labels = strategy.mbatch, strategy.mb_task_id
        tag = tag_of(batch)
        tasks = labels.unique().tolist() if tag is None else [tag.task]
        self._only_task = tasks[0] if len(tasks) == 1 else None
        if self._only_task is not None:
            return self._forward_as(self._only_task)

        # Batch statistics need the whole batch, so then each task runs all of it.
        whole = uses_batch_statistics(strategy.model)
        rows, outputs = [(labels == task).nonzero()[:, 0] for task in tasks], []
        try:
            for task, own in zip(tasks, rows, strict=True):
                strategy.mbatch = batch if whole else [part[own] for part in batch]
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
            return self.unscaled_forward()


def _labels_of(experience: Any) -> set[int]:
    if not hasattr(experience, "task_labels"):
        raise _no_labels("this experience has none")
    return set(map(int, experience.task_labels))


def _no_labels(cause: str) -> InputError:
    return InputError(
        f"TRGP keeps a scaling for each task and so needs task labels, but {cause}. Build the "
        "benchmark with return_task_id=True or task_labels=True, pass an online stream through "
        "with_task_labels, or use GPM or SGP."
    )
