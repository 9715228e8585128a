"""Chooses the examples of a task that its bases are built from.

Each example is given a random key, and those with the lowest keys are kept. A stream of batches and
an indexed data set therefore give the same sample.
"""

from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from avalanche_sd.engine.batches.runner import inputs_of, targets_of
from avalanche_sd.errors import InputError, setting
from avalanche_sd.utils.nested import map_leaves, map_tensors, tensors_in

#: These number the random streams of a task. The examples for the covariances use stream 0. Each
#: rank has a stream of its own for the labels or signs that it draws, from ``FIRST_NOISE_DRAW`` on.
SAMPLE_DRAW, FIRST_NOISE_DRAW = 1, 2


@dataclass(frozen=True)
class Indexed:
    """A data set with random access, so that only the sampled examples need to be loaded."""

    dataset: Any
    batch_size: int
    collate: Callable[[list[Any]], Any]
    #: A faster way to the same batch, which takes the indices of all its examples at once.
    load_batch: Callable[[Tensor], Any] | None = None

    def batch(self, indices: NDArray[Any]) -> Any:
        if self.load_batch is not None:
            return self.load_batch(torch.from_numpy(indices))
        return self.collate([self.dataset[index] for index in indices.tolist()])


@dataclass(frozen=True)
class TaskData:
    """One task's examples, or a random sample of them. Each iteration gives the same batches."""

    source: Iterable[Any] | Indexed
    seed: tuple[int, ...]
    rank: int = 0
    ranks: int = 1
    #: The size of the sample, or ``None`` for all examples.
    count: int | None = None
    #: Samples with different numbers are independent.
    draw: int = 0
    #: Whether a sample must consist of whole batches, because the model may be sequence-first.
    whole_batches: bool = False

    def __iter__(self) -> Iterator[Any]:
        random = self.random(self.draw)
        return sample(self.source, self.count, random, self.rank, self.ranks, self.whole_batches)

    def random(self, draw: int) -> np.random.Generator:
        """Return a generator that depends only on the seed and on the number ``draw``."""
        return np.random.default_rng([*self.seed, draw])

    def noise(self) -> np.random.Generator:
        """Return this rank's generator for labels or signs."""
        return self.random(FIRST_NOISE_DRAW + self.rank)


def sample(
    source: Iterable[Any] | Indexed,
    count: int | None,
    random: np.random.Generator,
    rank: int = 0,
    ranks: int = 1,
    whole_batches: bool = False,
) -> Iterator[Any]:
    """Yield batches with ``count`` examples in all, drawn uniformly from ``source``.

    With ``count=None``, all examples are used. In distributed training ``count`` is divided among
    the ranks. Each rank must pass either the whole indexed data set or its own part of a stream.
    """
    if isinstance(source, Indexed):
        batches = _batched(random.random(len(source.dataset)), source.batch_size, count)
        yield from map(source.batch, batches[rank::ranks])
    elif count is None:
        yield from source
    else:
        share = len(range(rank, count, ranks))
        random, rest = random.spawn(rank)[-1] if rank else random, iter(source)
        first = list(islice(rest, 1))
        can_split = not whole_batches and all(map(_has_a_row_for_each_example, first))
        draw = _sample_stream if can_split else _sample_batches
        yield from draw(chain(first, rest), share, random)


def has_sequence_first_layers(model: nn.Module) -> bool:
    """Return whether a recurrent or attention layer takes the examples along its second axis."""
    return any(getattr(module, "batch_first", True) is False for module in model.modules())


def _has_a_row_for_each_example(batch: Any) -> bool:
    """Return false for packed sequences, graphs and any other batch that cannot be cut by rows."""
    packed: list[PackedSequence] = []
    map_leaves(packed.append, batch, PackedSequence)
    tensors = [tensor for tensor in tensors_in(batch) if tensor.ndim]
    if packed or not tensors or any(tensor.layout != torch.strided for tensor in tensors):
        return False
    # A square matrix beside other inputs may be an adjacency matrix or an attention mask.
    inputs = list(tensors_in(inputs_of(batch)))
    is_pairwise = any(each.shape == (len(tensors[0]),) * 2 for each in inputs[1:])
    return len({len(tensor) for tensor in tensors}) == 1 and not is_pairwise


def _sample_batches(
    source: Iterable[Any], count: int, random: np.random.Generator
) -> Iterator[Any]:
    """Draw the fewest whole batches that hold ``count`` examples, in one pass.

    Examples are counted by a vector of labels. A batch without one counts as a single example.
    """
    kept: list[tuple[float, int, Any]] = []
    for batch in source:
        labels = targets_of(batch)
        size = len(labels) if isinstance(labels, Tensor) and labels.ndim == 1 else 1
        # The source may reuse its buffers, so the batch is copied.
        insort(kept, (random.random(), size, map_tensors(Tensor.clone, batch)), key=itemgetter(0))
        while kept and sum(size for _, size, _ in kept[:-1]) >= count:
            kept.pop()
    return (batch for _, _, batch in kept)


@dataclass(frozen=True)
class _Slot:
    """A placeholder for a tensor with one row per example. ``shape`` is that of one row."""

    shape: torch.Size
    dtype: torch.dtype


class _Rows(NamedTuple):
    """Some examples of a batch: their random keys, and the tensors with one row per example."""

    keys: NDArray[np.float64]
    tensors: list[Tensor]
    #: The structure of the batch, with a ``_Slot`` in place of each of ``tensors``.
    frame: Any

    @classmethod
    def of(cls, batch: Any, random: np.random.Generator) -> "_Rows":
        length = next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), None)
        if length is None:
            raise InputError(
                f"Cannot count the examples in a batch of type {type(batch).__name__}. Pass "
                "tensors with the examples along their first axis, or set "
                f"{setting('method.samples', None)}."
            )
        tensors = []

        def lift(tensor: Tensor) -> Tensor | _Slot:
            if tensor.shape[:1] != (length,):
                return tensor
            tensors.append(tensor)
            return _Slot(tensor.shape[1:], tensor.dtype)

        return cls(random.random(length), tensors, map_tensors(lift, batch))

    def take(self, indices: NDArray[Any]) -> "_Rows":
        rows = torch.from_numpy(indices)
        return _Rows(self.keys[indices], [tensor[rows] for tensor in self.tensors], self.frame)

    def kind(self) -> str:
        """A key that is equal for examples that can be concatenated into one batch."""
        return repr(map_tensors(Tensor.tolist, self.frame))

    def batch(self) -> Any:
        tensors = iter(self.tensors)
        return map_leaves(lambda _: next(tensors), self.frame, _Slot)


def _sample_stream(source: Iterable[Any], count: int, random: np.random.Generator) -> Iterator[Any]:
    """Draw a reservoir sample of ``count`` examples, in one pass over the batches."""
    parts: list[_Rows] = []
    batch_size = 1
    for batch in source:
        rows = _Rows.of(batch, random)
        batch_size = max(batch_size, len(rows.keys))
        parts = _lowest([*parts, rows], count)
        if parts and parts[-1] is rows:  # copy it, since the source may reuse its buffers
            parts[-1] = rows.take(np.arange(len(rows.keys)))

    # Regroup the sample into full batches, since BatchNorm needs more than an example or two.
    alike: dict[str, list[_Rows]] = defaultdict(list)
    for part in parts:
        alike[part.kind()].append(part)
    for group in alike.values():
        joined = _Rows(
            np.concatenate([part.keys for part in group]),
            [torch.cat(peers) for peers in zip(*(part.tensors for part in group), strict=True)],
            group[0].frame,
        )
        for indices in _batched(joined.keys, batch_size):
            yield joined.take(indices).batch()


def _lowest(parts: list[_Rows], count: int) -> list[_Rows]:
    """Keep only the examples with the ``count`` lowest keys, and drop the parts left empty."""
    keys = np.concatenate([part.keys for part in parts])
    cutoff = np.partition(keys, count)[count] if len(keys) > count else 1.0
    return [
        part if len(kept) == len(part.keys) else part.take(kept)
        for part in parts
        if len(kept := np.flatnonzero(part.keys < cutoff))
    ]


def _batched(keys: NDArray[np.float64], size: int, count: int | None = None) -> list[NDArray[Any]]:
    """Split the indices of the ``count`` lowest keys into batches of nearly equal length.

    Each batch has at least ``size`` indices, unless there are fewer than that in all.
    """
    order = keys.argsort()[:count]
    return np.array_split(order, max(1, len(order) // size)) if len(order) else []
