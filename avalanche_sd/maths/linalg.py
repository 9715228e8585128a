"""Matrix decompositions, with checks for failures that LAPACK does not report.

Each returns its result where its argument is, but may compute it on another device.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from avalanche_sd.errors import NumericalError

#: Relative to a matrix's largest entry, the error that decomposing it in float64 leaves.
ROUNDING = 1e-14
#: A smaller matrix is decomposed on the CPU, which takes less time than a GPU's kernel launches.
SMALLEST_ON_DEVICE = 128
#: Large tensors are unfolded or converted to float64 in chunks of about this many elements.
CHUNK = 2**22
_device: ContextVar[torch.device | None] = ContextVar("device", default=None)


class Spectrum(NamedTuple):
    """Eigenvalues, largest first, and their eigenvectors as columns."""

    values: Tensor
    vectors: Tensor

    def leading(self, count: int) -> "Spectrum":
        """The ``count`` largest eigenvalues and their eigenvectors."""
        return Spectrum(self.values[:count], self.vectors[:, :count])


def to_cpu_float64(tensor: Tensor) -> Tensor:
    """Detach the tensor and convert it to float64 on the CPU, as methods and states have it."""
    return (tensor.detach() if tensor.requires_grad else tensor).cpu().double()


def float64_device(device: torch.device) -> torch.device:
    """Return the device itself, or the CPU in place of MPS, which does not support float64."""
    return torch.device("cpu") if device.type == "mps" else device


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to the device, without waiting for the work that is queued there."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def fill_group(stacks: Sequence[Tensor], group: int, matrices: Iterable[Tensor]) -> None:
    """Copy one group's matrices into stacks of zeros, which may have more rows and columns."""
    for stack, matrix in zip(stacks, matrices, strict=True):
        target = stack[group, : matrix.shape[0], : matrix.shape[1]]
        target.copy_(upload(matrix.to(stack.dtype), stack.device))


def random_signs(shape: Sequence[int], random: np.random.Generator, like: Tensor) -> Tensor:
    """Return 1 or -1 in each place, with the device and dtype of ``like``."""
    bits = torch.from_numpy(random.integers(2, size=tuple(shape), dtype=np.int8))
    return (2 * bits.to(like.device) - 1).to(like.dtype)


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
