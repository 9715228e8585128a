"""Matrix decompositions and large products, with checks for failures that LAPACK does not report.

Each returns its result where its argument is, but may compute it on another device.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from avalanche_sd.errors import NumericalError
from avalanche_sd.maths.tensors import float64_device, to_cpu_float64

#: Relative to a matrix's largest entry, the error that decomposing it in float64 leaves.
ROUNDING = 1e-14
#: A smaller matrix stays on the CPU, which takes less time than a GPU's kernel launches.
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
def computing_on(device: torch.device) -> Iterator[None]:
    """Decompose and multiply large matrices on this device, within the block."""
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
    attempts = [(_by_eigh, place) for place in _places(matrix)] + [(_by_svd, matrix.device)]
    for solver, place in attempts:
        with suppress(RuntimeError):  # as which PyTorch reports most failures of a solver
            return Spectrum(*(each.cpu() for each in _solve(solver, matrix.to(place))))
    raise NumericalError(f"neither eigh nor SVD converged on a matrix of size {len(matrix)}")


def _solve(solver: Callable[[Tensor], Spectrum], matrix: Tensor) -> Spectrum:
    scale = matrix.abs().max() if len(matrix) else matrix.new_zeros(())
    # LAPACK can return NaN without raising, so both the input and the output are checked.
    if not scale.isfinite():
        raise NumericalError("cannot decompose a matrix that holds NaN or infinity")
    # A covariance is diagonal in its own eigenvectors, which a basis often consists of.
    if not len(matrix) or matrix.triu(1).abs().max() <= ROUNDING * scale:
        values, order = matrix.diagonal().clamp(min=0).sort(descending=True, stable=True)
        return Spectrum(values, torch.diag(torch.ones_like(values))[:, order])
    values, vectors = solver((matrix / scale + matrix.T / scale) / 2)
    if not (values.isfinite().all() and vectors.isfinite().all()):
        raise RuntimeError("the solver returned NaN or infinity")
    return Spectrum(values.clamp(min=0) * scale, vectors)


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


def product(first: Tensor, second: Tensor) -> Tensor:
    """The product of two matrices. For wide layers, a CPU takes seconds over each."""
    return _computed(torch.matmul, first, second)


def rejection(columns: Tensor, basis: Tensor) -> Tensor:
    """What remains of ``columns`` without their components in the orthonormal ``basis``."""
    return _computed(lambda given, away: given - away @ (away.T @ given), columns, basis)


def _orthogonal_factor(matrix: Tensor, mode: str) -> Tensor:
    return _computed(lambda moved: torch.linalg.qr(moved, mode).Q, matrix)


def _computed(function: Callable[..., Tensor], *matrices: Tensor) -> Tensor:
    """Call the function on the device if that is worthwhile, and where the matrices are if not."""
    for place in _places(*matrices)[:-1]:
        with suppress(RuntimeError):
            return function(*(each.to(place) for each in matrices)).to(matrices[0].device)
    return function(*matrices)


def _places(*matrices: Tensor) -> list[torch.device]:
    """Return the devices to try in turn. The matrices' own comes last."""
    device, own = _device.get(), matrices[0].device
    is_worth_moving = all(e.is_cpu and min(e.shape) >= SMALLEST_ON_DEVICE for e in matrices)
    return [device, own] if is_worth_moving and device is not None and device != own else [own]
