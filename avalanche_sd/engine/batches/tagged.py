"""Batches that carry their task label and example indices as metadata.

Reading the task label from a tensor on an accelerator would force a synchronisation.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class BatchTag(NamedTuple):
    """Identifies the task of a batch and, optionally, the examples in it."""

    task: int
    #: The examples' indices in their data set, if known. ``total`` is the size of that data set.
    rows: Tensor | None = None
    total: int = 0


class TaggedBatch(list[Tensor]):
    """A list of tensors with a tag, which is dropped once a tensor is replaced or modified."""

    def __init__(self, tensors: Iterable[Tensor], tag: BatchTag | None = None) -> None:
        super().__init__(tensors)
        # Inference tensors have no version counter, so in-place changes could not be detected.
        self._tag = None if torch.is_inference_mode_enabled() else tag
        self._marks = [(tensor, tensor._version) for tensor in self] if self._tag else []

    @property
    def tag(self) -> BatchTag | None:
        is_intact = len(self) == len(self._marks) and all(
            now is tensor and now._version == version
            for now, (tensor, version) in zip(self, self._marks, strict=True)
        )
        return self._tag if is_intact else None


def tag_of(batch: Any) -> BatchTag | None:
    return batch.tag if isinstance(batch, TaggedBatch) else None
