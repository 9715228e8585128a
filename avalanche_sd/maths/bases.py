"""Operations on subspaces, each stored as a ``d x k`` tensor with orthonormal columns.

``intersect`` and ``add`` are the algorithms of the Space Decoupling supplement, appendix B, with
one tolerance: two directions count as the same when their cosine reaches ``min_cosine``.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.linalg import complement, eigh, orthonormalise, product, rejection
from avalanche_sd.maths.ranks import NOISE, numerical_rank

MIN_COSINE = 0.999


def empty(size: int) -> Tensor:
    """A basis with no columns, for vectors of length ``size``."""
    return torch.zeros(size, 0, dtype=torch.float64, device="cpu")


def span(columns: Tensor) -> Tensor:
    """A basis of the space that ``columns`` span; they need not be independent."""
    covariance = Covariance.of(columns.T)
    spectrum = covariance.spectrum()
    return spectrum.leading(numerical_rank(spectrum.values, covariance.trace())).vectors


def extend(basis: Tensor, columns: Tensor) -> Tensor:
    """Append ``columns`` to ``basis``, after orthonormalising them against it.

    The columns must be linearly independent of each other and of ``basis``, which stays unchanged.
    """
    # Orthogonalise twice, since one pass leaves rounding errors in nearly dependent columns.
    for _ in range(2):
        columns = orthonormalise(rejection(columns, basis))
    return torch.cat([basis, columns], dim=1)


def intersect(first: Tensor, second: Tensor, min_cosine: float) -> Tensor:
    """The directions of ``first`` that also lie in ``second``."""
    return intersect_with_cosines(first, second, min_cosine)[0]


def intersect_with_cosines(
    first: Tensor, second: Tensor, min_cosine: float
) -> tuple[Tensor, Tensor]:
    """The intersection and the principal cosines of the two subspaces, both by falling cosine."""
    shared, _, cosines = _split_by_angle(second, first, min_cosine)
    return product(first, orthonormalise(product(first.T, shared))), cosines


def add(first: Tensor, second: Tensor, min_cosine: float) -> Tensor:
    """The sum of two subspaces: ``first``, followed by the directions of ``second`` it lacks."""
    _, lacking, _ = _split_by_angle(second, first, min_cosine)
    return extend(first, lacking)


def without(whole: Tensor, part: Tensor) -> Tensor:
    """The orthogonal complement of ``part`` inside ``whole``."""
    return product(whole, complement(product(whole.T, part)))


def stack(groups: Sequence[Tensor]) -> Tensor:
    """Stack the groups' bases into ``[groups, d, k]``, for use in one batched product.

    Bases of lower rank are padded with zero columns.
    """
    width = max(basis.shape[1] for basis in groups)
    return torch.stack([pad(basis, (0, width - basis.shape[1])) for basis in groups])


def _split_by_angle(
    basis: Tensor, other: Tensor, min_cosine: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the principal vectors of ``basis`` near ``other``, the rest, and all their cosines."""
    overlap = product(other.T, basis)
    squared_cosines, rotation = eigh(product(overlap.T, overlap))
    near = squared_cosines >= max(min_cosine**2 - NOISE, NOISE)
    cosines = squared_cosines[: other.shape[1]].sqrt().clamp(max=1)
    return product(basis, rotation[:, near]), product(basis, rotation[:, ~near]), cosines
