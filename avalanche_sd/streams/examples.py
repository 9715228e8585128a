"""One task's examples: bytes in memory, made into network inputs a batch at a time."""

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
    #: uint8, ``[n, channels, height, width]``. Permuted tasks share one copy.
    pixels: Tensor
    labels: Tensor
    task: int
    #: Of each channel, on the scale of ``pixels``: ``[channels, 1, 1]``.
    mean: Tensor
    deviation: Tensor
    permutation: Tensor | None = None
    #: For training only.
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
        return replace(moved, augmentation=CropAndFlip(self.augmentation.black.to(device)))

    def _inputs(self, pixels: Tensor) -> Tensor:
        pixels = pixels.to(self.mean.dtype)
        if self.permutation is not None:
            pixels = pixels.flatten(-3).index_select(-1, self.permutation).view(pixels.shape)
        return (pixels - self.mean).div_(self.deviation)


class ExamplesDataset(TaskAwareSupervisedClassificationDataset):
    """An ordinary Avalanche data set, which knows when it is still just its ``Examples``."""

    #: ``None`` in whatever is derived from it: subsets, concatenations, transformed copies.
    examples: Examples | None = None

    @classmethod
    def of(cls, examples: Examples) -> "ExamplesDataset":
        attributes = [
            DataAttribute(examples.labels, "targets"),
            TaskLabels(ConstantSequence(examples.task, len(examples))),
        ]
        # Avalanche would find these example by example, for seconds.
        attributes[0]._uniques = set(examples.labels.unique().tolist())
        attributes[1]._uniques = {examples.task} if len(examples) else set()
        transforms = None
        if examples.augmentation is not None:
            transforms = TransformGroups({"train": examples.augmentation, "eval": None})
        dataset = cls([examples], data_attributes=attributes, transform_groups=transforms)
        dataset.examples = examples
        return dataset

    # Subsets and concatenations are built anew. These two make shallow copies instead.
    def replace_current_transform_group(self, transform: Any) -> "ExamplesDataset":
        derived = super().replace_current_transform_group(transform)
        derived.examples = None
        return derived

    def update_data_attribute(self, name: str, new_value: Any) -> "ExamplesDataset":
        derived = super().update_data_attribute(name, new_value)
        derived.examples = None
        return derived
