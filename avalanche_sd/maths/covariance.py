"""Uncentred covariances, the sum of ``x xᵀ`` over rows ``x``."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from avalanche_sd.maths.linalg import Spectrum, eigh, orthonormalise, product, rejection
from avalanche_sd.maths.ranks import numerical_rank

#: By matrix. A method stores only the matrix, and may need its eigenvalues again in ``constrain``.
_eigenvalues = WeakIdKeyDictionary()


@dataclass(frozen=True, eq=False)
class Covariance:
    """The uncentred covariance ``C = Σ x xᵀ`` of a layer's input vectors ``x``, of length ``d``.

    A method's ``remember`` receives one for each group of each layer, in float64 on the CPU. It is
    a sum, not divided by the number of inputs. If the layer has a bias, each ``x`` ends in a 1. The
    *energy* along a unit vector ``u`` is ``uᵀ C u``, and the total energy is the trace.

    Use ``Covariance.of(rows)`` to build one from input vectors, and ``Covariance(matrix)`` to
    restore one from a stored ``matrix``. No method modifies it in place.

    Attributes:
        matrix: Either ``C`` itself, ``d x d``, or a *thin* factor ``F`` with fewer than ``d`` rows
            and ``C = FᵀF``. The shape tells which. With few inputs, such as 125 of length 2048, the
            thin form saves nearly all the memory and work.
    """

    matrix: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Covariance":
        """Build the covariance of the ``n x d`` tensor ``rows``. It is thin if ``n < d``."""
        return cls(rows if len(rows) < rows.shape[1] else product(rows.T, rows))

    @property
    def size(self) -> int:
        """The length ``d`` of an input vector."""
        return self.matrix.shape[1]

    @property
    def is_thin(self) -> bool:
        """Whether ``matrix`` is the factor ``F`` rather than ``C`` itself."""
        return len(self.matrix) < self.size

    def dense(self) -> Tensor:
        """Return ``C`` as a ``d x d`` matrix, whichever form is stored."""
        return product(self.matrix.T, self.matrix) if self.is_thin else self.matrix

    def trace(self) -> float:
        """Return the total energy, which is the sum of the eigenvalues."""
        return float(self.matrix.square().sum() if self.is_thin else self.matrix.trace())

    def __add__(self, other: "Covariance") -> "Covariance":
        """Return the covariance of both sets of inputs together."""
        if self.is_thin and other.is_thin:
            return Covariance.of(torch.cat([self.matrix, other.matrix]))
        return Covariance(self.dense() + other.dense())

    def normalised(self, trace: float = 1.0) -> "Covariance":
        """Return the covariance scaled to this trace. A zero covariance stays zero."""
        return self.divided(self.trace() / trace or 1.0)

    def divided(self, divisor: float) -> "Covariance":
        """Return ``C / divisor``."""
        matrix = self.matrix / (divisor**0.5 if self.is_thin else divisor)
        if self.matrix in _eigenvalues:
            _eigenvalues[matrix] = _eigenvalues[self.matrix] / divisor
        return Covariance(matrix)

    def resized(self, size: int) -> "Covariance":
        """Return the covariance of the same vectors, cut or padded with zeros to this length.

        A head may grow, so bring stored output gradients to the size of new ones before adding.
        """
        more = size - self.size
        if self.is_thin or not self.size:
            return Covariance.of(pad(self.matrix, (0, more)))
        return Covariance(pad(self.matrix, (0, more, 0, more)))

    def without_rows(self) -> "Covariance":
        """Return the same covariance in a form that does not contain the original inputs.

        The rows of a thin factor may be the inputs themselves, so this replaces them by scaled
        eigenvectors. Call it before storing ``matrix``, to keep examples out of the saved state.
        This is no privacy guarantee: a single input is its own eigenvector.
        """
        if not self.is_thin:
            return self
        values, vectors = self.spectrum()
        return Covariance((vectors * values.sqrt()).T)

    def outside(self, basis: Tensor) -> "Covariance":
        """Return the residual ``(I - BBᵀ) C (I - BBᵀ)``, for an orthonormal ``d x k`` basis ``B``.

        This is the covariance of the inputs after their components in the basis are removed.
        """
        half = self.matrix - product(product(self.matrix, basis), basis.T)
        return Covariance(half if self.is_thin else rejection(half, basis))

    def new_directions(self, basis: Tensor) -> Spectrum:
        """Return the directions outside ``basis`` that the inputs use, strongest first.

        They are the residual's eigenvectors without those that hold only floating-point noise, so
        any number of them can be appended to ``basis``, which then stays orthonormal.
        """
        residual = self.outside(basis).spectrum()
        values, vectors = residual.leading(numerical_rank(residual.values, self.trace()))
        return Spectrum(values, orthonormalise(rejection(vectors, basis)))

    def energies(self, basis: Tensor) -> Tensor:
        """Return the energy ``uᵀ C u`` along each column ``u`` of the ``d x k`` basis."""
        half = product(self.matrix, basis)
        return (half * (half if self.is_thin else basis)).sum(0).clamp(min=0)

    def spectrum(self) -> Spectrum:
        """Return the eigenvalues, largest first, and their eigenvectors. The result is cached.

        A thin covariance with ``n`` rows returns only ``n`` pairs, since its other eigenvalues are
        zero.

        Raises:
            NumericalError: if the covariance is not finite, or no solver converges.
        """
        return self._spectrum

    def eigenvalues(self) -> Tensor:
        """Return ``spectrum().values``, without a second decomposition of the same ``matrix``."""
        return _eigenvalues[self.matrix] if self.matrix in _eigenvalues else self.spectrum().values

    @cached_property
    def _spectrum(self) -> Spectrum:
        matrix = self.matrix
        spectrum = self.spectrum_inside(orthonormalise(matrix.T)) if self.is_thin else eigh(matrix)
        _eigenvalues[matrix] = spectrum.values
        return spectrum

    def spectrum_inside(self, basis: Tensor) -> Spectrum:
        """Return the spectrum of ``C`` restricted to the span of an orthonormal ``d x k`` basis.

        The ``k`` vectors span the same subspace as ``basis``, rotated so that ``C`` is diagonal in
        them. The values are their energies, largest first.
        """
        half = product(self.matrix, basis)
        values, rotation = eigh(product((half if self.is_thin else basis).T, half))
        return Spectrum(values, product(basis, rotation))
