"""Covariances, summed while the rows go by."""

import torch
from torch import Tensor

from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.linalg import to_cpu_float64
from avalanche_sd.maths.windows import Windows, WindowSums


class CovarianceAccumulator:
    """Sums one covariance per group on the rows' own device, in bounded memory."""

    def __init__(self) -> None:
        self._rows: list[Tensor] = []
        self._sum: Tensor | None = None
        self._windows: WindowSums | None = None
        #: The rows so far.
        self.count = 0

    def add(self, rows: Tensor) -> None:
        """Count ``rows``, of shape ``[groups, n, d]``."""
        self.count += rows.shape[1]
        # A copy, since the model may go on to overwrite its activations.
        self._rows.append(_with_float64(rows).to(torch.float64, copy=True))
        if self.count >= rows.shape[2]:
            self._fold_rows()

    def add_windows(self, windows: Windows, count: int, constant: bool) -> None:
        """Count a convolution's ``count`` patches. With ``constant``, each ends in a 1."""
        self.count += count
        windows = windows._replace(images=_with_float64(windows.images))
        if self._windows is None or self._windows.axes != windows.axes:
            self._fold_windows()
            self._windows = WindowSums(windows, constant)
        self._windows.add(windows.images)

    def result(self) -> list[Covariance]:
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


def _with_float64(tensor: Tensor) -> Tensor:
    """On a device that has that type."""
    return tensor.cpu() if tensor.device.type == "mps" else tensor
