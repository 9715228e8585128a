"""Class means and their shared covariance, the classifiers that they give, and their drift.

Features are rows. Everything but a classifier's ``scores`` is in float64 on the CPU.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

#: These turn cosines and regressions into logits. They change the reported loss, and no prediction.
COSINE_SCALE, MEAN_SCORE = 16.0, 8.0


@dataclass(frozen=True)
class ClassStatistics:
    """All that is kept of some labelled features. Row ``i`` belongs to the class ``labels[i]``."""

    labels: Tensor
    counts: Tensor
    means: Tensor
    #: The sum of the outer products of each example's deviation from its class's mean, if kept.
    scatter: Tensor | None

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, with_scatter: bool = True) -> Self:
        return cls._pooled(labels, torch.ones_like(labels), features.double(), with_scatter)

    def merged(self, other: Self) -> Self:
        """Return the statistics of both sets of examples together. They may share classes."""
        both = self._pooled(
            torch.cat([self.labels, other.labels]),
            torch.cat([self.counts, other.counts]),
            torch.cat([self.means, other.means]),
            with_scatter=self.scatter is not None,
        )
        if both.scatter is None or self.scatter is None or other.scatter is None:
            return replace(both, scatter=None)
        return replace(both, scatter=both.scatter + self.scatter + other.scatter)

    def mapped(self, matrix: Tensor) -> Self:
        """Return the statistics that the features would have after ``features @ matrix``."""
        scatter = None if self.scatter is None else matrix.T @ self.scatter @ matrix
        return replace(self, means=self.means @ matrix, scatter=scatter)

    def includes(self, other: Self) -> bool:
        """Return whether this has at least as many examples of every class as ``other``."""
        own = dict(zip(self.labels.tolist(), self.counts.tolist(), strict=True))
        theirs = zip(other.labels.tolist(), other.counts.tolist(), strict=True)
        return all(own.get(label, 0) >= count for label, count in theirs)

    @classmethod
    def _pooled(cls, labels: Tensor, counts: Tensor, points: Tensor, with_scatter: bool) -> Self:
        """Return the statistics of points, each of which stands for ``counts`` equal examples."""
        classes, rows = labels.unique(return_inverse=True)
        totals = counts.new_zeros(len(classes)).index_add_(0, rows, counts)
        sums = points.new_zeros(len(classes), points.shape[1])
        means = sums.index_add_(0, rows, points * counts[:, None]) / totals[:, None]
        deviations = points - means[rows]
        scatter = deviations.T @ (deviations * counts[:, None]) if with_scatter else None
        return cls(classes, totals, means, scatter)


@dataclass(frozen=True)
class LinearClassifier:
    """Gives each class of ``labels`` the score ``(features - centre) @ weight + bias``."""

    labels: Tensor
    centre: Tensor
    weight: Tensor
    bias: Tensor
    #: Whether the features are first scaled to unit length, and the length that they tend to have.
    normalises: bool = False
    length: float = 1.0

    def as_layer(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of a linear layer that ranks the classes in the same way."""
        return self.weight.T / self.length, self.bias - self.centre @ self.weight

    def scores(self, features: Tensor) -> Tensor:
        features = features.to(self.weight.dtype)
        features = normalize(features, dim=-1) if self.normalises else features
        return (features - self.centre) @ self.weight + self.bias

    def to(self, device: torch.device, dtype: torch.dtype) -> "LinearClassifier":
        centre, weight, bias = (
            each.to(dtype).to(device) for each in (self.centre, self.weight, self.bias)
        )
        return LinearClassifier(self.labels.to(device), centre, weight, bias, self.normalises)


def linear_discriminant(statistics: ClassStatistics, shrinkage: float) -> LinearClassifier:
    """Return linear discriminant analysis, with all classes equally likely.

    ``shrinkage`` times the covariance's mean eigenvalue is added to its diagonal.
    """
    (covariance, ridge), centre = _covariance(statistics, shrinkage), statistics.means.mean(0)
    offsets = statistics.means - centre
    weight = torch.linalg.solve(_with_ridge(covariance, ridge), offsets.T)
    return LinearClassifier(statistics.labels, centre, weight, -(offsets * weight.T).sum(1) / 2)


def nearest_mean(statistics: ClassStatistics) -> LinearClassifier:
    """Return the classifier that picks the class mean with the largest cosine."""
    weight = COSINE_SCALE * normalize(statistics.means, dim=1).T
    centre, bias = (weight.new_zeros(size) for size in weight.shape)
    length = float(statistics.means.norm(dim=1).mean()) or 1.0
    return LinearClassifier(statistics.labels, centre, weight, bias, True, length)


def ridge_classifier(statistics: ClassStatistics, shrinkage: float) -> LinearClassifier:
    """Return DPCR's classifier, which has no bias: ridge regression, with rows of equal length.

    The classes count equally. ``shrinkage`` is as for ``linear_discriminant``.
    """
    covariance, ridge = _covariance(statistics, shrinkage)
    means = statistics.means
    moment = covariance + means.T @ means / len(means)
    weight = normalize(torch.linalg.solve(_with_ridge(moment, ridge), means.T), dim=0)
    weight *= MEAN_SCORE / (float((means * weight.T).sum(1).mean()) or 1.0)
    centre, bias = (weight.new_zeros(size) for size in weight.shape)
    return LinearClassifier(statistics.labels, centre, weight, bias)


def drift_map(before: Tensor, after: Tensor, ridge: float) -> Tensor:
    """Return a matrix that takes features as they were to features as they are.

    The change is fitted by ridge regression, so directions that ``before`` hardly uses stay as they
    are. ``ridge`` is relative to the mean eigenvalue of the second moment of ``before``.
    """
    before, after = before.double(), after.double()
    moment = before.T @ before
    penalty = ridge * float(moment.diagonal().mean()) or 1.0
    change = torch.linalg.solve(_with_ridge(moment, penalty), before.T @ (after - before))
    return _with_ridge(change, 1.0)


def _covariance(statistics: ClassStatistics, shrinkage: float) -> tuple[Tensor, float]:
    """Return the covariance within the classes, and what to add to its diagonal."""
    assert statistics.scatter is not None
    freedom = max(1, int(statistics.counts.sum()) - len(statistics.labels))
    covariance, offsets = statistics.scatter / freedom, statistics.means - statistics.means.mean(0)
    variance, spread = float(covariance.diagonal().mean()), float(offsets.square().mean())
    # With one example a class there is no variance, and the nearest mean decides.
    return covariance, shrinkage * variance if variance > 1e-12 * spread else spread or 1.0


def _with_ridge(matrix: Tensor, ridge: float) -> Tensor:
    return matrix + ridge * torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
