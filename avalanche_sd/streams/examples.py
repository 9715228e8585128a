"""One task's examples, stored as uint8 tensors and normalised one batch at a time."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareSupervisedClassificationDataset,
)
from avalanche.benchmarks.utils.data_attribute import DataAttribute, TaskLabels
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from torch import Tensor

from avalanche_sd.engine.batches.tagged import BatchTag, TaggedBatch
from avalanche_sd.streams.augment import CropAndFlip
from avalanche_sd.utils.nested import map_tensors


@dataclass(frozen=True, eq=False)
class Examples:
    """The images and labels of one task in one stream, with their preprocessing."""

    #: The images as uint8, ``[n, channels, height, width]``. Permuted tasks share one tensor.
    pixels: Tensor
    labels: Tensor
    task: int
    #: The mean and standard deviation per channel, on a scale of 0 to 255: ``[channels, 1, 1]``.
    mean: Tensor
    deviation: Tensor
    #: For each pixel, the index of the stored pixel that it shows.
    permutation: Tensor | None = None
    #: The augmentation is applied to training batches only.
    augmentation: CropAndFlip | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._inputs(self.pixels[index]), int(self.labels[index])

    def batch(self, rows: Tensor, training: bool = False) -> list[Tensor]:
        inputs, labels = self._inputs(self.pixels.index_select(0, rows)), self.labels[rows]
        if training and self.augmentation is not None:
            inputs = self.augmentation(inputs)
        tensors = [inputs, labels, torch.full_like(labels, self.task)]
        return TaggedBatch(tensors, BatchTag(self.task, rows, len(self)))

    def to(self, device: torch.device) -> "Examples":
        moved = replace(self, **map_tensors(lambda tensor: tensor.to(device), vars(self)))
        if self.augmentation is None:
            return moved
        black = self.augmentation.black.to(device)
        return replace(moved, augmentation=replace(self.augmentation, black=black))

    def _inputs(self, pixels: Tensor) -> Tensor:
        pixels = pixels.to(self.mean.dtype)
        if self.permutation is not None:
            pixels = pixels.flatten(-3).index_select(-1, self.permutation).view(pixels.shape)
        return (pixels - self.mean).div_(self.deviation)


class ExamplesDataset(TaskAwareSupervisedClassificationDataset):
    """An Avalanche data set that exposes its ``Examples``, whose classes are mixed already."""

    #: This is ``None`` in subsets, concatenations and transformed copies, whose data differs.
    examples: Examples | None = None

    @classmethod
    def of(cls, examples: Examples) -> "ExamplesDataset":
        attributes = [
            DataAttribute(examples.labels, "targets"),
            TaskLabels(ConstantSequence(examples.task, len(examples))),
        ]
        # Set the unique values here, because Avalanche takes seconds to collect them one by one.
        attributes[0]._uniques = set(examples.labels.unique().tolist())
        attributes[1]._uniques = {examples.task} if len(examples) else set()
        transforms = None
        if examples.augmentation is not None:
            transforms = TransformGroups({"train": examples.augmentation, "eval": None})
        dataset = cls([examples], data_attributes=attributes, transform_groups=transforms)
        dataset.examples = examples
        return dataset

    # Avalanche builds subsets and concatenations as new objects, which have no ``examples``. These
    # two methods make shallow copies instead, so they must clear it.
    def replace_current_transform_group(self, transform: Any) -> "ExamplesDataset":
        derived = super().replace_current_transform_group(transform)
        derived.examples = None
        return derived

    def update_data_attribute(self, name: str, new_value: Any) -> "ExamplesDataset":
        derived = super().update_data_attribute(name, new_value)
        derived.examples = None
        return derived
