"""Convolutions, whose input rows are the patches under the kernel."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from avalanche_sd.engine.layers.base import Layer, Rows
from avalanche_sd.maths.tensors import CHUNK
from avalanche_sd.maths.windows import Axis, Windows

#: The fewest input channels for which ``maths/windows.py`` is used. With fewer, its
#: ``channels x channels`` products are too small to be efficient.
FEWEST_CHANNELS = 8

PerAxis = int | Sequence[int]


class Conv(Layer):
    """An ``nn.Conv1d``, ``nn.Conv2d`` or ``nn.Conv3d``."""

    operators = (torch.conv1d, torch.conv2d, torch.conv3d)
    takes_tokens = False

    @property
    def groups(self) -> int:
        return self.module.groups  # type: ignore[return-value]

    def rows(
        self,
        input: Tensor,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Rows:
        kernel = self.weight.shape[2:]
        axes = len(kernel)
        strides, dilations = _per_axis(stride, axes), _per_axis(dilation, axes)
        extents = [gap * (width - 1) + 1 for gap, width in zip(dilations, kernel, strict=True)]

        # Only zero padding is needed: with any other mode, the module has padded the input.
        images, margins = (
            input[None] if input.ndim == axes + 1 else input,
            _margins(padding, extents),
        )
        patches = nn.functional.pad(images, [margin for pair in margins[::-1] for margin in pair])
        for axis in range(axes):
            patches = patches.unfold(2 + axis, extents[axis], strides[axis])
            patches = patches[..., :: dilations[axis]]
        patches = patches.movedim(1, 1 + axes)  # [batch, *positions, channels, *kernel]

        size = self.weight.shape[1:].numel()
        chunks = (chunk.reshape(-1, groups, size).transpose(0, 1) for chunk in _cut(patches, axes))
        windows = None
        if groups == 1 and set(strides) == {1} and size > images.shape[1] >= FEWEST_CHANNELS:
            windows = Windows(
                images, tuple(map(Axis, images.shape[2:], kernel, dilations, margins))
            )
        return Rows((groups, patches.shape[: 1 + axes].numel()), chunks, windows)

    def output_rows(self, output: Tensor) -> Tensor:
        positions = output.movedim(1 - self.weight.ndim, -1)
        return positions.reshape(-1, self.groups, self.outputs).transpose(0, 1)


def _cut(patches: Tensor, axes: int) -> Iterator[Tensor]:
    """Split the patches into chunks of about ``CHUNK`` elements, along the first axis.

    If a single image exceeds that, it is split along up to ``axes`` spatial axes too.
    """
    each = patches.shape[1:].numel()
    if each <= CHUNK or not axes:
        yield from patches.split(max(1, CHUNK // each))
    else:
        for subset in patches:
            yield from _cut(subset, axes - 1)


def _per_axis(value: PerAxis, axes: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * (axes // len(values))


def _margins(padding: PerAxis | str, extents: list[int]) -> list[tuple[int, int]]:
    """The amount of zero padding before and after each spatial axis."""
    if padding == "same":
        return [((extent - 1) // 2, extent // 2) for extent in extents]
    widths = _per_axis(0 if isinstance(padding, str) else padding, len(extents))
    return [(width, width) for width in widths]
