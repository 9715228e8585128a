"""Metrics for any ``EvaluationPlugin``. Their x axis is the number of tasks trained."""

from avalanche_sd.metrics.accuracy import AccuracyMatrix
from avalanche_sd.metrics.dimensions import SubspaceDimensions
from avalanche_sd.metrics.overlap import TaskOverlap
from avalanche_sd.metrics.trust import TrustRegions

__all__ = ["AccuracyMatrix", "SubspaceDimensions", "TaskOverlap", "TrustRegions"]
