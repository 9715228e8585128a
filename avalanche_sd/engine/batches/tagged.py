"""Batches that say which examples they hold, so that nobody need ask the device."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Origin(NamedTuple):
    task: int
    #: The examples' numbers, out of ``total``, if those are known too.
    rows: Tensor | None = None
    total: int = 0


class TracedBatch(list[Tensor]):
    """It knows its origin until one of its tensors is replaced or written to."""

    def __init__(self, tensors: Iterable[Tensor], origin: Origin | None = None) -> None:
        super().__init__(tensors)
        # In inference mode tensors have no version.
        self._origin = None if torch.is_inference_mode_enabled() else origin
        self._marks = [(tensor, tensor._version) for tensor in self] if self._origin else []

    @property
    def origin(self) -> Origin | None:
        is_intact = len(self) == len(self._marks) and all(
            now is tensor and now._version == version
            for now, (tensor, version) in zip(self, self._marks, strict=True)
        )
        return self._origin if is_intact else None


def origin_of(batch: Any) -> Origin | None:
    return batch.origin if isinstance(batch, TracedBatch) else None
