"""Accumulates the covariance of a layer's inputs or gradients, batch by batch."""

import numpy as np
import torch
from torch import Tensor

from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.tensors import float64_device, random_signs, to_cpu_float64
from avalanche_sd.maths.windows import Windows, WindowSums


class CovarianceAccumulator:
    """Accumulates one covariance per group, in float64 on the device of the inputs.

    Input rows of length ``d`` are stored as they are while there are fewer than ``d`` of them, and
    summed into a ``d x d`` matrix after that, so memory use is bounded.
    """

    def __init__(self) -> None:
        self._rows: list[Tensor] = []
        self._sum: Tensor | None = None
        self._windows: WindowSums | None = None
        #: The number of rows added so far, per group.
        self.count = 0

    def add(self, rows: Tensor) -> None:
        """Add ``rows``, of shape ``[groups, n, d]``."""
        self.count += rows.shape[1]
        # A copy, since the model may go on to overwrite its activations.
        self._rows.append(_with_float64(rows).to(torch.float64, copy=True))
        if self.count >= rows.shape[2]:
            self._fold_rows()

    def add_windows(self, windows: Windows, count: int, constant: bool) -> None:
        """Add the ``count`` patches of a convolution's input, without unfolding it.

        With ``constant``, a 1 is appended to each patch as the input of the bias.
        """
        self.count += count
        windows = windows._replace(images=_with_float64(windows.images))
        if self._windows is None or self._windows.axes != windows.axes:
            self._fold_windows()
            self._windows = WindowSums(windows, constant)
        self._windows.add(windows.images)

    def result(self) -> list[Covariance]:
        """Return each group's covariance, on the CPU."""
        self._fold_windows()
        if self._sum is not None:
            self._fold_rows()
        matrices = torch.cat(self._rows, dim=1) if self._sum is None else self._sum
        return [Covariance(matrix) for matrix in to_cpu_float64(matrices)]

    def _fold_rows(self) -> None:
        while self._rows:
            rows = self._rows.pop()
            if self._sum is None:
                self._sum = rows.mT @ rows
            else:
                self._sum.baddbmm_(rows.mT, rows)

    def _fold_windows(self) -> None:
        if self._windows is not None:
            matrix, self._windows = self._windows.covariance()[None], None
            self._sum = matrix if self._sum is None else self._sum.add_(matrix)


class SketchAccumulator:
    """Estimates covariances that are too large to hold, from ``count`` random sums of the rows.

    The estimate is unbiased, and accurate along the directions that have much of the energy.
    """

    def __init__(self, count: int, random: np.random.Generator) -> None:
        self._count, self._random = count, random
        self._sums: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        """Add ``rows``, of shape ``[groups, n, d]``."""
        rows = _with_float64(rows).double()
        signs = random_signs((self._count, rows.shape[1]), self._random, rows)
        signs = signs.expand(len(rows), -1, -1)
        self._sums = signs @ rows if self._sums is None else self._sums.baddbmm_(signs, rows)

    def result(self) -> list[Covariance]:
        """Return each group's covariance, on the CPU."""
        sums = () if self._sums is None else to_cpu_float64(self._sums)
        return [Covariance.of(rows / self._count**0.5) for rows in sums]


def _with_float64(tensor: Tensor) -> Tensor:
    return tensor.to(float64_device(tensor.device))
