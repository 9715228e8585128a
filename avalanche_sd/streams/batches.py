"""Makes batches by indexing tensors on the device, avoiding a DataLoader's per-example cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from avalanche.benchmarks.utils.data_loader import SingleDatasetDataLoader, TaskBalancedDataLoader
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_sd.streams.examples import Examples
from avalanche_sd.utils.distributed import Peers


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
        order = torch.randperm(count) if self.shuffle else torch.arange(count)
        rank, ranks = (self.peers.rank, self.peers.count) if self.peers else (0, 1)
        if self.peers:
            order = self.peers.broadcast(0, order)
        order = order.to(self.examples.labels.device)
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

    It works with any strategy, on the benchmarks of ``avalanche_sd.streams``. If the strategy or
    another plugin has changed the loader or its data set, as replay does, the loader is kept.
    """

    def before_training_exp(
        self,
        strategy: SupervisedTemplate,
        shuffle: bool = True,
        drop_last: bool = False,
        **kwargs: Any,
    ) -> None:
        if examples := _plain_examples(strategy, "make_train_dataloader", TaskBalancedDataLoader):
            size, peers = strategy.train_mb_size, Peers(strategy.model)
            strategy.dataloader = Batches(examples, size, shuffle, drop_last, True, peers)

    def before_eval_exp(
        self, strategy: SupervisedTemplate, shuffle: bool = False, **kwargs: Any
    ) -> None:
        if examples := _plain_examples(strategy, "make_eval_dataloader", SingleDatasetDataLoader):
            strategy.dataloader = Batches(examples, strategy.eval_mb_size, shuffle)


def _plain_examples(strategy: SupervisedTemplate, maker: str, loader: type) -> Examples | None:
    """Return the current examples on the strategy's device, or ``None`` to keep the loader.

    The loader can be replaced only if it is Avalanche's default and its data set is unmodified.
    """
    examples: Examples | None = getattr(strategy.adapted_dataset, "examples", None)
    is_stock = getattr(type(strategy), maker) is getattr(SupervisedTemplate, maker)
    if isinstance(examples, Examples) and is_stock and type(strategy.dataloader) is loader:
        return examples.to(strategy.device)
    return None
