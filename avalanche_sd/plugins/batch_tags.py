"""Reads a batch's task while its labels are still on the CPU, which saves a synchronisation."""

from collections.abc import Callable

from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_sd.engine.batches.tagged import BatchTag, TaggedBatch, tasks_in


def unpack_and_tag(strategy: SupervisedTemplate, unpack: Callable[[], None]) -> None:
    """Move the batch to the device, and tag it if it has one task. No callback comes before."""
    batch = strategy.mbatch
    labels = batch[-1] if isinstance(batch, list | tuple) and len(batch) > 2 else None
    unpack()
    if not (isinstance(labels, Tensor) and labels.is_cpu and strategy.device.type != "cpu"):
        return
    # A strategy's own version may do more to the labels than to move them.
    is_stock = getattr(unpack, "__func__", None) is SupervisedTemplate._unpack_minibatch
    is_plain = is_stock and all(isinstance(each, Tensor) for each in strategy.mbatch)
    is_labelled = hasattr(strategy.experience, "task_labels")
    if is_plain and is_labelled and len(tasks := tasks_in(labels)) == 1:
        strategy.mbatch = TaggedBatch(strategy.mbatch, BatchTag(tasks[0]))
