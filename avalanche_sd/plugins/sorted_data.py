"""Warns about evaluating with batch statistics on data that is sorted by class.

Avalanche sorts test data by class. Most batches then hold a single class, so their statistics
differ from those seen in training and accuracy drops.
"""

import warnings
from itertools import pairwise
from typing import Any

from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.engine.layers.norms import uses_batch_statistics
from avalanche_sd.errors import ProjectionWarning


def warn_if_sorted(strategy: SupervisedTemplate) -> bool:
    """Warn if the data is sorted and the model uses batch statistics. Return whether it warned."""
    if not uses_batch_statistics(strategy.model):
        return False
    targets = list(getattr(strategy.adapted_dataset, "targets", ()))
    if len(targets) <= strategy.eval_mb_size or not _is_sorted_by_class(targets):
        return False
    warnings.warn(
        "This evaluation data is sorted by class, and the model's BatchNorm uses each "
        "batch's own statistics, so accuracy will come out far too low. "
        "Evaluate with strategy.eval(stream, shuffle=True).",
        ProjectionWarning,
        stacklevel=2,
    )
    return True


def _is_sorted_by_class(targets: list[Any]) -> bool:
    """Whether there are several classes, each in one run, averaging two examples or more."""
    labels = [int(target) for target in targets]
    changes = sum(before != after for before, after in pairwise(labels))
    return 0 < changes < len(set(labels)) <= len(labels) / 2
