"""Makes batches by indexing tensors on the device, avoiding a DataLoader's per-example cost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from avalanche.benchmarks.utils.data_loader import SingleDatasetDataLoader, TaskBalancedDataLoader
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from avalanche_sd.maths.tensors import upload
from avalanche_sd.streams.conversion import examples_of
from avalanche_sd.streams.examples import Examples
from avalanche_sd.utils.distributed import Peers

#: The arguments that a strategy gives its loader. Any other one may change the batches.
_USUAL_ARGUMENTS = {
    "collate_fn",
    "drop_last",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "shuffle",
}


@dataclass(frozen=True)
class Batches:
    """An iterable over mini-batches of ``examples``, which takes the place of a DataLoader."""

    examples: Examples
    size: int
    shuffle: bool = False
    drop_last: bool = False
    training: bool = False
    #: The ranks in distributed training. Each gets ``size`` examples of every global batch.
    peers: Peers | None = None

    def __len__(self) -> int:
        return len(self._bounds()) - 1

    def __iter__(self) -> Iterator[list[Tensor]]:
        count = len(self.examples)
        # The order is drawn on the CPU, so that a seed gives the same order on every device.
        order = (torch.randperm if self.shuffle else torch.arange)(count, device="cpu")
        rank, ranks = (self.peers.rank, self.peers.count) if self.peers else (0, 1)
        if self.peers:
            order = self.peers.broadcast(0, order)
        order = upload(order, self.examples.labels.device)
        for start, stop in pairwise(self._bounds()):
            yield self.examples.batch(order[start + rank : stop : ranks], self.training)

    def _bounds(self) -> list[int]:
        """Return the offset at which each global batch starts, followed by the end of the last."""
        count, ranks = len(self.examples), self.peers.count if self.peers else 1
        bounds = list(range(0, count + 1, self.size * ranks))
        if self.drop_last or bounds[-1] == count:
            return bounds
        # BatchNorm needs two examples on each rank, so a smaller last batch joins the previous one.
        if count - bounds[-1] < 2 * ranks and len(bounds) > 1:
            bounds.pop()
        return [*bounds, count]


class TensorBatches(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """A plugin that replaces a strategy's DataLoader with faster batches indexed from tensors.

    It works with any strategy, on the benchmarks of ``avalanche_sd.streams`` and on Avalanche's own
    over CIFAR and MNIST. The loader is kept if a transform, a data set or a collate function is not
    recognised, or if the strategy or another plugin has changed the loader, as replay does.
    """

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if batches := _in_place_of_loader(
            strategy, "make_train_dataloader", strategy.train_mb_size
        ):
            strategy.dataloader = replace(batches, training=True, peers=Peers(strategy.model))

    def before_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        batches = _in_place_of_loader(strategy, "make_eval_dataloader", strategy.eval_mb_size)
        if batches and batches.examples.augmentation is None:
            strategy.dataloader = batches


def _in_place_of_loader(strategy: SupervisedTemplate, maker: str, size: int) -> Batches | None:
    """Return the equivalent of the strategy's loader on its device, or ``None`` to keep that.

    The examples are taken from the loader itself, since a plugin may have given it other ones.
    """
    is_stock = getattr(type(strategy), maker) is getattr(SupervisedTemplate, maker)
    settings = _settings(strategy.dataloader, size) if is_stock else None
    if settings is None:
        return None
    dataset, shuffle, drop_last = settings
    examples = examples_of(dataset)
    if examples is None or len(examples) != len(strategy.adapted_dataset):
        return None
    return Batches(examples.to(strategy.device), size, shuffle, drop_last)


def _settings(loader: Any, size: int) -> tuple[Any, bool, bool] | None:
    """Return the data set, ``shuffle`` and ``drop_last`` of a loader that has nothing else set."""
    if type(loader) in (TaskBalancedDataLoader, SingleDatasetDataLoader):
        arguments = loader.loader_kwargs
        is_plain = arguments.keys() <= _USUAL_ARGUMENTS and not loader.never_ending
        if is_plain and loader.batch_sizes == [size] and arguments["collate_fn"] is default_collate:
            shuffle, drop_last = (bool(arguments.get(key)) for key in ("shuffle", "drop_last"))
            return loader.datasets[0], shuffle, drop_last
    # Avalanche trains with PyTorch's own loader on experiences that have no task labels.
    elif type(loader) is DataLoader and type(loader.batch_sampler) is BatchSampler:
        sampler: Any = loader.sampler
        dataset: Any = loader.dataset
        shuffle = type(sampler) is RandomSampler and not (sampler.replacement or sampler.generator)
        is_plain = shuffle or type(sampler) is SequentialSampler
        is_whole = is_plain and len(sampler) == len(sampler.data_source) == len(dataset)
        if is_whole and loader.batch_size == size and loader.collate_fn is default_collate:
            return dataset, shuffle, loader.drop_last
    return None
