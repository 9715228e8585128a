"""Intersection and sum of subspaces (Space Decoupling supplement, appendix B).

A subspace is a ``d x k`` tensor of column vectors. They need not be orthonormal or independent,
and ``k`` may be 0. Results are orthonormal, on the device and in the precision of ``P``.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from avalanche_sd.errors import InputError
from avalanche_sd.maths import bases
from avalanche_sd.maths.tensors import to_cpu_float64

__all__ = ["intersection", "subspace_sum"]


def intersection(P: Tensor, Q: Tensor, min_cosine: float = bases.MIN_COSINE) -> Tensor:
    """Return the intersection of two subspaces, as an orthonormal basis.

    It holds the directions of ``P`` whose cosine to ``Q`` is at least ``min_cosine``. At
    ``min_cosine=1`` this is the exact intersection, found from the null space of ``[P, -Q]``.
    """
    return _combine(bases.intersect, P, Q, min_cosine)


def subspace_sum(P: Tensor, Q: Tensor, min_cosine: float = bases.MIN_COSINE) -> Tensor:
    """Return the sum of two subspaces, as an orthonormal basis.

    It spans ``P`` and the directions of ``Q`` whose cosine to ``P`` is below ``min_cosine``. The
    dimensions of the sum and the intersection therefore add up to those of ``P`` and ``Q``.
    """
    return _combine(bases.add, P, Q, min_cosine)


def _combine(
    operation: Callable[[Tensor, Tensor, float], Tensor], P: Tensor, Q: Tensor, min_cosine: float
) -> Tensor:
    if P.ndim != 2 or Q.ndim != 2 or len(P) != len(Q):
        raise InputError(
            "P and Q must hold column vectors of one length, as d x k tensors; "
            f"got shapes {tuple(P.shape)} and {tuple(Q.shape)}."
        )
    if not 0 < min_cosine <= 1:
        raise InputError(f"min_cosine must be above 0 and at most 1; got {min_cosine}.")
    if not (P.isfinite().all() and Q.isfinite().all()):
        raise InputError("P and Q must be finite, but hold NaN or infinity.")
    result = operation(bases.span(to_cpu_float64(P)), bases.span(to_cpu_float64(Q)), min_cosine)
    return result.to(P.device, P.dtype if P.is_floating_point() else torch.get_default_dtype())
