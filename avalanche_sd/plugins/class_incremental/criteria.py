"""Fits a strategy's loss to masked logits, or refuses one that would read the mask's value."""

from contextlib import suppress

import torch
from avalanche.training import DER
from avalanche.training.losses import ICaRLLossPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_sd.errors import InputError, remedy

#: The logit of a class that is ruled out, as in Avalanche's own heads. It keeps losses finite.
MASKED = -1000.0


def opt_out() -> str:
    """Return the advice for training without the classifier, as the end of a sentence."""
    return remedy(
        python="train without the plugin: our strategies take class_incremental=False",
        command="train without the classifier: set classifier=false",
    )


def smooths_labels(criterion: object) -> bool:
    return type(criterion) is nn.CrossEntropyLoss and criterion.label_smoothing > 0


def smoothed_over_unmasked(
    criterion: nn.CrossEntropyLoss, logits: Tensor, labels: Tensor
) -> Tensor:
    """Return the loss as if the head had only the classes that are not masked."""
    is_open, weight = logits.detach() > MASKED / 2, criterion.weight
    # A masked class adds nothing to the sum over classes, and is left out of their number.
    terms = logits.log_softmax(1).masked_fill(~is_open, 0) * (1 if weight is None else weight)
    is_counted = labels != criterion.ignore_index
    even = -terms.sum(1) / is_open.sum(1) * is_counted
    plain = nn.functional.cross_entropy(
        logits, labels, weight, ignore_index=criterion.ignore_index, reduction="none"
    )
    total = plain.lerp(even.to(plain.dtype), criterion.label_smoothing).sum()
    shares = is_counted if weight is None else weight[labels * is_counted] * is_counted
    return total / shares.sum() if criterion.reduction == "mean" else total


def trains_all_logits(strategy: SupervisedTemplate) -> bool:
    """Return whether the strategy holds the old logits by their values, and so takes no mask."""
    return isinstance(strategy, DER) or isinstance(strategy._criterion, ICaRLLossPlugin)


def check_criterion(strategy: SupervisedTemplate, classes: int) -> None:
    """Raise ``InputError`` if the loss depends on how low a masked logit is."""
    criterion, is_sensitive = strategy._criterion, False
    labels = torch.zeros(2, dtype=torch.long, device=strategy.device)
    others = (torch.arange(classes, device=strategy.device) > 0).float().expand(2, -1)
    if not smooths_labels(criterion):
        # A criterion that takes other arguments is the strategy's own affair.
        with suppress(TypeError, ValueError, RuntimeError, IndexError):
            low, lower = (criterion(others * MASKED * factor, labels) for factor in (1, 2))
            is_sensitive = not torch.allclose(low, lower, atol=1e-3, equal_nan=True)
    if is_sensitive:
        raise InputError(
            "ClassIncrementalPlugin masks the logits of other classes, but this loss reads their "
            f"values. Use nn.CrossEntropyLoss, which may smooth labels, or {opt_out()}."
        )
