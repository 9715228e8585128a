"""Computes the covariance of a stride-1 convolution's patches without unfolding the input.

A *tap* is one position in the kernel, and a *lag* is the offset between two taps. The block of the
covariance for two taps is the sum of ``x(q) x(q + lag)ᵀ`` over the pixels ``q`` that the first tap
reads. All pairs of taps with the same lag share that sum, except at the image's border. So the
image is cut into regions, and each region's product is computed once per lag. A 3 x 3 kernel then
needs 13 lags in place of 81 blocks.
"""

from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from avalanche_sd.maths.tensors import CHUNK


class Stretch(NamedTuple):
    """A range of pixels along one axis that the same taps read, for one lag.

    Each of ``taps`` reads all of ``here``, while the tap ``lag`` further on reads ``there``. Both
    ranges lie inside the image, not in its padding.
    """

    lag: int
    here: slice
    there: slice
    taps: list[int]


class Axis(NamedTuple):
    """The geometry of a convolution along one spatial axis. ``taps`` is the kernel size."""

    length: int
    taps: int
    dilation: int
    #: The amount of zero padding before and after the image.
    margins: tuple[int, int]

    @property
    def outputs(self) -> int:
        return self.length + sum(self.margins) - self.dilation * (self.taps - 1)

    def read_by(self, tap: int, lag: int = 0) -> range:
        """The pixels that ``tap`` reads while the tap ``lag`` further on is inside the image."""
        start, shift = tap * self.dilation - self.margins[0], lag * self.dilation
        return range(
            max(start, 0, -shift), min(start + self.outputs, self.length, self.length - shift)
        )

    def stretches(self) -> list[Stretch]:
        """For each lag, cut the axis wherever the set of taps that read it changes."""
        found = []
        for lag in range(1 - self.taps, self.taps):
            taps = range(max(0, -lag), min(self.taps, self.taps - lag))
            reads, shift = {tap: self.read_by(tap, lag) for tap in taps}, lag * self.dilation
            cuts = sorted({end for read in reads.values() for end in (read.start, read.stop)})
            for start, stop in pairwise(cuts):
                if readers := [tap for tap in taps if start in reads[tap]]:
                    there = slice(start + shift, stop + shift)
                    found.append(Stretch(lag, slice(start, stop), there, readers))
        return found


class Windows(NamedTuple):
    """A convolution's patches, described by its input and its geometry along each axis."""

    #: The input, ``[n, channels, *axes]``, without its zero padding.
    images: Tensor
    axes: tuple[Axis, ...]


class WindowSums:
    """Accumulates the patch covariance over images with the same shape as those of ``like``.

    With ``constant``, a 1 is appended to each patch as the input of the bias.
    """

    def __init__(self, like: Windows, constant: bool) -> None:
        self.axes, self._constant = like.axes, constant
        # Negative lags are skipped, since each gives the transpose of a positive one.
        self._regions = [
            region
            for region in product(*(axis.stretches() for axis in self.axes))
            if [stretch.lag for stretch in region] >= [0] * len(region)
        ]
        channels, *lengths = like.images.shape[1:]
        self._sums = like.images.new_zeros(
            len(self._regions), channels, channels, dtype=torch.float64
        )
        self._image, self._count = self._sums.new_zeros(*lengths, channels), 0

    def add(self, images: Tensor) -> None:
        self._count += len(images)
        for chunk in images.split(max(1, CHUNK // images[0].numel())):
            # In the layout [*axes, n, channels], a range of the last spatial axis is one matrix.
            pixels = chunk.movedim((0, 1), (-2, -1)).to(
                torch.float64, memory_format=torch.contiguous_format
            )
            self._image += pixels.sum(-2)
            for region, total in zip(self._regions, self._sums, strict=True):
                here = pixels[tuple(stretch.here for stretch in region)]
                there = pixels[tuple(stretch.there for stretch in region)]
                shape = -1, here.shape[-3] * len(chunk), here.shape[-1]
                total.addbmm_(here.reshape(shape).mT, there.reshape(shape))

    def covariance(self) -> Tensor:
        """The ``d x d`` covariance, ordered like a flattened kernel: by channel, then by tap."""
        channels, kernel = self._sums.shape[1], [axis.taps for axis in self.axes]
        blocks = self._sums.new_zeros(*kernel, *kernel, channels, channels)
        for region, total in zip(self._regions, self._sums, strict=True):
            for first in product(*(stretch.taps for stretch in region)):
                second = tuple(tap + each.lag for tap, each in zip(first, region, strict=True))
                blocks[first + second] += total
                if first != second:
                    blocks[second + first] += total.T
        taps = prod(kernel)
        blocks = blocks.view(taps, taps, channels, channels).permute(2, 0, 3, 1)
        matrix = blocks.reshape(channels * taps, -1)
        return self._with_constant(matrix) if self._constant else matrix

    def _with_constant(self, matrix: Tensor) -> Tensor:
        """Append the row and column of the constant input: the patches' sum and their count."""
        sums = self._image
        # Each iteration sums out the first spatial axis, and appends an axis of its taps.
        for axis in self.axes:
            reads = [list(axis.read_by(tap)) for tap in range(axis.taps)]
            sums = torch.stack([sums[read].sum(0) for read in reads], dim=-1)
        matrix = torch.nn.functional.pad(matrix, (0, 1, 0, 1))
        matrix[-1, :-1] = matrix[:-1, -1] = sums.flatten()
        matrix[-1, -1] = self._count * prod(axis.outputs for axis in self.axes)
        return matrix
