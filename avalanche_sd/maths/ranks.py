"""Rules that choose how many leading eigenvectors to protect. Eigenvalues come largest first."""

from torch import Tensor

#: The fraction of the total energy below which a direction counts as floating-point noise. Float32
#: inputs put about 1e-14 into directions that they do not span, while a real direction at this
#: threshold has only 1e-6 of the total amplitude.
NOISE = 1e-12


def numerical_rank(values: Tensor, total: float) -> int:
    """Count the eigenvalues above floating-point noise, in a covariance with trace ``total``."""
    return int((values > NOISE * total).sum())


def energy_rank(values: Tensor, share: float, total: float) -> int:
    """The fewest eigenvalues that bring the covered energy to ``share`` of ``total``.

    Whatever part of ``total`` is not in ``values`` counts as covered already.
    """
    rank = numerical_rank(values, total)
    if share >= 1:
        return rank
    uncovered = values.flip(0).cumsum(0)
    return min(rank, int((uncovered > (1 - share + NOISE) * total).sum()))


def ratio_rank(values: Tensor, ratio: float, smallest: float) -> int:
    """Count the eigenvalues above ``ratio * smallest``, as Adam-NSCL does. Ratio 0 keeps all."""
    return int((values > ratio * smallest).sum()) if ratio else len(values)
