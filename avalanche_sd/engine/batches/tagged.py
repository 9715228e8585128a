"""Batches that say which examples they hold, so that nobody need ask the device."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class BatchTag(NamedTuple):
    task: int
    #: The examples' numbers, out of ``total``, if those are known too.
    rows: Tensor | None = None
    total: int = 0


class TaggedBatch(list[Tensor]):
    """It knows its tag until one of its tensors is replaced or written to."""

    def __init__(self, tensors: Iterable[Tensor], tag: BatchTag | None = None) -> None:
        super().__init__(tensors)
        # In inference mode tensors have no version.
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
