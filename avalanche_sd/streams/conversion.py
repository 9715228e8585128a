"""Finds the ``Examples`` that give the same batches as an Avalanche data set, where any do.

Nothing is cached. A conversion takes milliseconds, and its copy of the images lives only as long
as the batches are in use.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.datasets.external_datasets.mnist import TensorMNIST
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.classification_dataset import (
    ClassificationDataset,
    TaskAwareClassificationDataset,
    TaskAwareSupervisedClassificationDataset,
)
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate
from torchvision.datasets import CIFAR10, CIFAR100, EMNIST, KMNIST, MNIST, FashionMNIST

from avalanche_sd.engine.batches.tagged import BatchTag, TaggedBatch
from avalanche_sd.maths.tensors import upload
from avalanche_sd.streams.examples import Examples, ExamplesDataset
from avalanche_sd.streams.preprocessing import recognise
from avalanche_sd.streams.unwrapping import NotRecognised, Part, flattened, parts_of

#: Images of more bytes than this are not copied. The limit does not depend on the free memory, so
#: that a seed gives the same batches on every machine and rank.
MAX_BYTES = 2**30

_DATASETS = (
    AvalancheDataset,
    ClassificationDataset,
    ExamplesDataset,
    TaskAwareClassificationDataset,
    TaskAwareSupervisedClassificationDataset,
)
_SOURCES = (CIFAR10, CIFAR100, EMNIST, FashionMNIST, KMNIST, MNIST, TensorMNIST)


@dataclass(frozen=True, eq=False)
class _Converted(Examples):
    """Examples whose pixels are scaled to 1 before they are normalised, as torchvision does."""

    #: This is a tensor because CUDA divides by a number through its reciprocal, which rounds twice.
    white: Tensor = field(default_factory=lambda: torch.tensor(255.0, device="cpu"))

    def batch(self, rows: Tensor, training: bool = False) -> list[Tensor]:
        # Avalanche's experiences may share a task label and a size, so rows identify no example.
        return TaggedBatch(super().batch(rows, training), BatchTag(self.task))

    def _inputs(self, pixels: Tensor) -> Tensor:
        return super()._inputs(pixels.to(self.mean.dtype).div_(self.white))


def examples_of(dataset: Any) -> Examples | None:
    """Return a data set's examples under its present transforms, on the CPU.

    The result is ``None`` unless every class and transform in the data set is recognised, and all
    examples have one task label.
    """
    if type(dataset) not in _DATASETS or dataset.collate_fn is not default_collate:
        return None
    try:
        data, task = dataset._flat_data, _only_task(dataset)
        parts = parts_of(data, data._transform_groups.current_group)
        if type(parts[0].source) is Examples:
            return _our_own(parts, task)
        examples = _converted(parts, task)
    except NotRecognised:
        return None
    return examples if _agrees(examples, dataset) else None


def evaluation_examples(dataset: Any) -> Examples | None:
    """Return the examples of ``dataset.eval()``, unless even its transforms are random."""
    examples = examples_of(dataset.eval())
    return examples if examples and examples.augmentation is None else None


def batch_loader(dataset: Any, device: torch.device) -> Callable[[Tensor], list[Tensor]] | None:
    """Return a function from rows to the batch that ``dataset.eval()`` collates from them."""
    found = evaluation_examples(dataset)
    if found is None:
        return None
    examples = found.to(device) if found.pixels.nbytes <= MAX_BYTES else found
    # The list drops the tag, with which AdNS would store its teacher's logits for these rows.
    return lambda rows: list(examples.batch(upload(rows, examples.labels.device)))


def _only_task(dataset: Any) -> int:
    """Return the task label, which must be the only item after an example's image and label."""
    extras = [each for each in dataset._data_attributes.values() if each.use_in_getitem]
    if [each.name for each in extras] != ["targets_task_labels"]:
        raise NotRecognised
    tasks = {
        part.source[row]
        for part in parts_of(extras[0].data)
        for row in part.rows[: 1 if type(part.source) is ConstantSequence else None].tolist()
    }
    if len(tasks) != 1 or type(task := tasks.pop()) not in (int, np.int64):
        raise NotRecognised
    return int(task)


def _our_own(parts: list[Part], task: int) -> Examples:
    """Return the examples of one of our benchmarks, if the parts are all of them, in order."""
    part, examples = parts[0], parts[0].source
    is_whole = len(parts) == 1 and np.array_equal(part.rows, np.arange(len(examples)))
    if not is_whole or part.label_maps or part.transforms not in ((), (examples.augmentation,)):
        raise NotRecognised
    return replace(examples, task=task, augmentation=next(iter(part.transforms), None))


def _converted(parts: list[Part], task: int) -> Examples:
    """Copy the parts' images from torchvision's data sets, which must all be treated alike."""
    images = [_images(part.source) for part in parts]
    chains = [[*flattened(part.source.transform), *part.transforms] for part in parts]
    kinds = {
        (type(part.source) is TensorMNIST, each.shape[1:], *map(id, chain))
        for part, each, chain in zip(parts, images, chains, strict=True)
    }
    count, shape = sum(len(part.rows) for part in parts), images[0].shape[1:]
    if len(kinds) != 1 or count * images[0][0].nbytes > MAX_BYTES:
        raise NotRecognised
    preprocessing = recognise(chains[0], shape, type(parts[0].source) is TensorMNIST)

    pixels, labels = np.empty((count, *shape), np.uint8), np.empty(count, np.int64)
    for part, each in zip(parts, images, strict=True):
        pixels[part.places], labels[part.places] = each[part.rows], _labels(part)
    tensors = torch.from_numpy(pixels), torch.from_numpy(labels)
    return _Converted(*tensors, task, **preprocessing._asdict())


def _images(source: Any) -> NDArray[np.uint8]:
    """Return a view of all the source's images, as ``[n, channels, height, width]``."""
    # With FFCV, Avalanche loads the images from other files and by other transforms.
    if type(source) not in _SOURCES or hasattr(source, "ffcv_info"):
        raise NotRecognised
    images = _array(source.data)
    if images.dtype != np.uint8 or images.ndim not in (3, 4):
        raise NotRecognised
    return images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)


def _labels(part: Part) -> NDArray[np.int64]:
    labels = _array(part.source.targets)[part.rows]
    for table in part.label_maps:
        labels = np.array([table[label] for label in labels.tolist()])
    if part.source.target_transform is not None or labels.dtype != np.int64 or labels.ndim != 1:
        raise NotRecognised
    return labels


def _array(values: Any) -> NDArray[Any]:
    if isinstance(values, Tensor) and not values.is_cpu:
        raise NotRecognised
    return np.asarray(values)


def _agrees(examples: Examples, dataset: Any) -> bool:
    """Return whether the data set itself gives the same first, middle and last examples.

    This finds what the types cannot show, such as a method that was replaced at run time.
    """
    rows = [0, len(examples) // 2, len(examples) - 1]
    with torch.random.fork_rng(devices=[]):
        # Nor may the result depend on the caller's generator, which differs between ranks.
        torch.default_generator.manual_seed(0)
        theirs = default_collate([dataset[row] for row in rows])
    ours = examples.batch(torch.tensor(rows, device="cpu"))
    if [(each.shape, each.dtype) for each in theirs] != [(each.shape, each.dtype) for each in ours]:
        return False
    matches = torch.equal if examples.augmentation is None else examples.augmentation.can_give
    return all(map(matches, ours[0], theirs[0])) and all(map(torch.equal, ours[1:], theirs[1:]))
