"""Matrix decompositions, with checks for failures that LAPACK does not report.

Each returns its result where its argument is, but may compute it on another device.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from avalanche_sd.errors import NumericalError
from avalanche_sd.maths.tensors import float64_device, to_cpu_float64

#: Relative to a matrix's largest entry, the error that decomposing it in float64 leaves.
ROUNDING = 1e-14
#: A smaller matrix is decomposed on the CPU, which takes less time than a GPU's kernel launches.
SMALLEST_ON_DEVICE = 128
_device: ContextVar[torch.device | None] = ContextVar("device", default=None)


class Spectrum(NamedTuple):
    """Eigenvalues, largest first, and their eigenvectors as columns."""

    values: Tensor
    vectors: Tensor

    def leading(self, count: int) -> "Spectrum":
        """The ``count`` largest eigenvalues and their eigenvectors."""
        return Spectrum(self.values[:count], self.vectors[:, :count])


@contextmanager
def decomposing_on(device: torch.device) -> Iterator[None]:
    """Decompose large matrices on this device, within the block."""
    token = _device.set(float64_device(device))
    try:
        yield
    finally:
        _device.reset(token)


def eigh(matrix: Tensor) -> Spectrum:
    """The spectrum of a positive semi-definite matrix.

    Raises:
        NumericalError: if the matrix is not finite, or no solver converges.
    """
    matrix = to_cpu_float64(matrix)
    # LAPACK can return NaN without raising, so both the input and the output are checked.
    if not matrix.isfinite().all():
        raise NumericalError("cannot decompose a matrix that holds NaN or infinity")
    scale = matrix.abs().max() if len(matrix) else 0.0
    # A covariance is diagonal in its own eigenvectors, which a basis often consists of.
    if not len(matrix) or matrix.triu(1).abs().max() <= ROUNDING * scale:
        values, order = matrix.diagonal().clamp(min=0).sort(descending=True, stable=True)
        return Spectrum(values, torch.diag(torch.ones_like(values))[:, order])
    symmetric = (matrix / scale + matrix.T / scale) / 2
    attempts = [(_by_eigh, place) for place in _places(symmetric)] + [(_by_svd, symmetric.device)]
    for solver, place in attempts:
        try:
            values, vectors = (each.cpu() for each in solver(symmetric.to(place)))
        except RuntimeError:  # as which PyTorch reports most failures of a solver
            continue
        if values.isfinite().all() and vectors.isfinite().all():
            return Spectrum(values.clamp(min=0) * scale, vectors)
    raise NumericalError(f"neither eigh nor SVD converged on a matrix of size {len(matrix)}")


def _by_eigh(matrix: Tensor) -> Spectrum:
    values, vectors = torch.linalg.eigh(matrix)
    return Spectrum(values.flip(0), vectors.flip(1))


def _by_svd(matrix: Tensor) -> Spectrum:
    vectors, values, _ = torch.linalg.svd(matrix)
    return Spectrum(values, vectors)


def orthonormalise(columns: Tensor) -> Tensor:
    """As many orthonormal columns as ``columns`` has, whose span contains those columns."""
    return _orthogonal_factor(columns, "reduced")


def complement(basis: Tensor) -> Tensor:
    """An orthonormal basis of the orthogonal complement of ``basis``."""
    return _orthogonal_factor(basis, "complete")[:, basis.shape[1] :]


def _orthogonal_factor(matrix: Tensor, mode: str) -> Tensor:
    for place in _places(matrix)[:-1]:
        with suppress(RuntimeError):
            return torch.linalg.qr(matrix.to(place), mode).Q.to(matrix.device)
    return torch.linalg.qr(matrix, mode).Q


def _places(matrix: Tensor) -> list[torch.device]:
    """Return the devices to try in turn. The matrix's own comes last."""
    device = _device.get()
    is_worth_moving = matrix.is_cpu and min(matrix.shape) >= SMALLEST_ON_DEVICE
    if device is None or device == matrix.device or not is_worth_moving:
        return [matrix.device]
    return [device, matrix.device]
