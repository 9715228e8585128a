"""Batches that carry their task label and example indices as metadata.

Reading the task label from a tensor on an accelerator would force a synchronisation.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

#: For each label tensor that is known to hold one task: that task, and the tensor's ``_mark``.
_known_tasks = WeakIdKeyDictionary()


class BatchTag(NamedTuple):
    """Identifies the task of a batch and, optionally, the examples in it."""

    task: int
    #: The examples' indices in their data set, if known. ``total`` is the size of that data set.
    rows: Tensor | None = None
    total: int = 0


class TaggedBatch(list[Tensor]):
    """A list of tensors with a tag, which is dropped once a tensor is replaced or modified.

    With a tag, the last of three or more tensors must hold the task labels. ``tasks_in`` then knows
    their task too, so a model that is given only that tensor need not read it.
    """

    def __init__(self, tensors: Iterable[Tensor], tag: BatchTag | None = None) -> None:
        super().__init__(tensors)
        # Inference tensors have no version counter, so in-place changes could not be detected.
        self._tag = None if torch.is_inference_mode_enabled() else tag
        self._marks = [(tensor, tensor._version) for tensor in self] if self._tag else []
        if self._tag and len(self) > 2:
            _note_task(self[-1], self._tag.task)

    @property
    def tag(self) -> BatchTag | None:
        is_intact = len(self) == len(self._marks) and all(
            now is tensor and now._version == version
            for now, (tensor, version) in zip(self, self._marks, strict=True)
        )
        return self._tag if is_intact else None


def tag_of(batch: Any) -> BatchTag | None:
    return batch.tag if isinstance(batch, TaggedBatch) else None


def tasks_in(labels: Tensor | int | None) -> list[int]:
    """Return the distinct tasks among a batch's labels. They are read only if they are unknown."""
    if not isinstance(labels, Tensor):
        return [] if labels is None else [labels]
    # On the CPU reading is free, and a write through NumPy would not show in the mark.
    if not labels.is_cpu and (task := _known_task(labels)) is not None:
        return [task]
    return sorted(set(labels.cpu().reshape(-1).tolist()))


def copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a copy on ``device``. If the tensor's task is known, so is the copy's."""
    copy = tensor.to(device, copy=True)
    if (task := _known_task(tensor)) is not None:
        _note_task(copy, task)
    return copy


def _note_task(labels: Tensor, task: int) -> None:
    if not (labels.is_cpu or labels.is_inference()):
        _known_tasks[labels] = task, _mark(labels)


def _known_task(labels: Tensor) -> int | None:
    task, mark = _known_tasks.get(labels, (None, None))
    return task if mark is not None and mark == _mark(labels) else None


def _mark(tensor: Tensor) -> tuple[int, int]:
    return tensor._version, tensor.data_ptr()
