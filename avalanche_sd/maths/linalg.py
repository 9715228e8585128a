"""Matrix decompositions, with checks for failures that LAPACK does not report."""

from typing import NamedTuple

import torch
from torch import Tensor

from avalanche_sd.errors import NumericalError


class Spectrum(NamedTuple):
    """Eigenvalues, largest first, and their eigenvectors as columns."""

    values: Tensor
    vectors: Tensor

    def leading(self, count: int) -> "Spectrum":
        """The ``count`` largest eigenvalues and their eigenvectors."""
        return Spectrum(self.values[:count], self.vectors[:, :count])


def to_cpu_float64(tensor: Tensor) -> Tensor:
    """Detach the tensor and convert it to float64 on the CPU.

    Decompositions run there, so that the ranks they find do not depend on the device.
    """
    return tensor.detach().cpu().double()


def float64_device(device: torch.device) -> torch.device:
    """Return the device itself, or the CPU in place of MPS, which does not support float64."""
    return torch.device("cpu") if device.type == "mps" else device


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to the device, without waiting for the work that is queued there."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def eigh(matrix: Tensor) -> Spectrum:
    """The spectrum of a positive semi-definite matrix.

    Raises:
        NumericalError: if the matrix is not finite, or no solver converges.
    """
    matrix = to_cpu_float64(matrix)
    # LAPACK can return NaN without raising, so both the input and the output are checked.
    if not matrix.isfinite().all():
        raise NumericalError("cannot decompose a matrix that holds NaN or infinity")
    if not matrix.any():
        return Spectrum(matrix.diagonal().clone(), torch.eye(len(matrix), dtype=matrix.dtype))
    scale = matrix.abs().max()
    symmetric = (matrix / scale + matrix.T / scale) / 2
    for solver in (_by_eigh, _by_svd):
        try:
            values, vectors = solver(symmetric)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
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
    return torch.linalg.qr(columns).Q


def complement(basis: Tensor) -> Tensor:
    """An orthonormal basis of the orthogonal complement of ``basis``."""
    return torch.linalg.qr(basis, mode="complete").Q[:, basis.shape[1] :]
