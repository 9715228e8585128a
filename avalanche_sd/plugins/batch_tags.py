"""Reads a batch's task while its labels are still on the CPU, which saves a synchronisation."""

from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_sd.engine.batches.tagged import BatchTag, TaggedBatch, tasks_in


def install(strategy: SupervisedTemplate) -> None:
    """Replace the method that moves the strategy's batches, as no callback comes before it."""
    if not isinstance(getattr(strategy._unpack_minibatch, "__self__", None), _Tagger):
        strategy._unpack_minibatch = _Tagger(strategy).unpack


class _Tagger:
    def __init__(self, strategy: SupervisedTemplate) -> None:
        self._strategy, self._unpack = strategy, strategy._unpack_minibatch

    def unpack(self) -> None:
        """Move the batch to the device, and tag it if it has one task."""
        strategy, batch = self._strategy, self._strategy.mbatch
        is_labelled = hasattr(strategy.experience, "task_labels")
        labels = batch[-1] if isinstance(batch, list | tuple) and len(batch) > 2 else None
        self._unpack()
        # A strategy's own version may do more to the labels than to move them.
        is_stock = getattr(self._unpack, "__func__", None) is SupervisedTemplate._unpack_minibatch
        if not (is_labelled and is_stock and all(isinstance(x, Tensor) for x in strategy.mbatch)):
            return
        is_moved = isinstance(labels, Tensor) and labels.is_cpu and not strategy.mbatch[-1].is_cpu
        if is_moved and len(tasks := tasks_in(labels)) == 1:
            strategy.mbatch = TaggedBatch(strategy.mbatch, BatchTag(tasks[0]))
