"""Two-sided strengths, which close an old input direction only to the outputs that matter.

With ``A`` the covariance of a layer's inputs and ``G`` that of the gradients at its output, a step
``D`` changes the model's old outputs by about ``tr(Dᵀ G D A)``, in squared norm. That is the
Kronecker factorisation of K-FAC (Martens and Grosse, ICML 2015). NCL (Kao et al., NeurIPS 2021)
preconditions steps with both factors, and CrispEdit masks pairs of their eigenvectors. The soft
strengths for such pairs are our own addition.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.linalg import Spectrum
from avalanche_sd.maths.ranks import numerical_rank

#: The most output directions that get strengths of their own. A step's cost grows with it.
DIRECTIONS = 128
#: The share of the mean importance that every output direction has at least. ``G`` is an estimate
#: from few examples, and holds only for small steps.
FLOOR = 0.1


class Importance(NamedTuple):
    """The sum of the tasks' ``G``, each scaled to a mean eigenvalue of 1, as ``FᵀF + even · I``."""

    #: ``F``, whose orthogonal rows are the leading directions. It has fewer rows than columns.
    leading: Tensor
    even: float

    @classmethod
    def empty(cls) -> "Importance":
        return cls(torch.zeros(0, 0, dtype=torch.float64, device="cpu"), 0.0)

    @property
    def is_intact(self) -> bool:
        return self.leading.ndim == 2 and self.even >= 0 and bool(self.leading.any(1).all())

    def plus(self, gradients: Covariance | None) -> "Importance":
        """Return the sum with one more task. Without gradients, all its outputs count alike."""
        if gradients is None:
            return self._replace(even=self.even + 1)
        size = gradients.size
        total = Covariance(self.leading).resized(size) + gradients.normalised(trace=size)
        values, vectors = total.spectrum().leading(min(DIRECTIONS, size - 1))
        # The directions that are left out share their energy evenly, so the trace is kept.
        rest = max(0.0, total.trace() - float(values.sum())) / (size - len(values))
        rank = numerical_rank(values - rest, total.trace())
        leading = vectors[:, :rank] * (values[:rank] - rest).sqrt()
        return Importance(leading.T, self.even + rest)

    def constraint(self, inputs: Spectrum, softness: float) -> Constraint:
        """Return the strengths ``g λ / (g λ + softness)``, for the eigenvalues λ of ``inputs``."""

        def strengths(importance: Tensor | float) -> Tensor:
            products = ((1 - FLOOR) * importance + FLOOR) * inputs.values
            return products / (products + softness)

        if not len(self.leading):
            return Constraint(inputs.vectors, strengths(1.0))
        extra = self.leading.square().sum(1, keepdim=True)
        mean = self.even + float(extra.sum()) / self.leading.shape[1]
        return Constraint(
            inputs.vectors,
            strengths(self.even / mean),
            outputs=(self.leading / extra.sqrt()).T,
            pair_strengths=strengths((self.even + extra) / mean),
        )
