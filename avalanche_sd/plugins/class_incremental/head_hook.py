"""Opens what the classifier's format 1 stored, which predicted through a hook on the head.

Whole models were pickled with this hook, under these names. It also serves a stored discriminant
that its head cannot hold, as one without a bias cannot, until the model trains again.
"""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.engine.installed import recompile
from avalanche_sd.maths.class_statistics import LinearClassifier
from avalanche_sd.plugins.class_incremental.criteria import MASKED


class _Mode:
    """A part of the pickled hook, which has no meaning any more."""


class HeadHook:
    """Replaces a head's logits by a classifier's log-probabilities, other than in training."""

    #: Whether something else had trained the model, so that the classifier no longer fits it.
    is_outdated = False

    def __init__(self, head: nn.Module, classifier: LinearClassifier) -> None:
        self.classifier: LinearClassifier | None = classifier
        remove_from(head)
        head.register_forward_hook(self, with_kwargs=True)
        recompile()

    def __call__(self, head: nn.Module, args: Any, kwargs: Any, logits: Tensor) -> Tensor:
        self.is_outdated |= head.training and logits.requires_grad
        if self.is_outdated or self.classifier is None:
            return logits
        features = next(iter((*args, *kwargs.values())))
        dtype = torch.promote_types(features.dtype, torch.float32)
        classifier = self.classifier = self.classifier.to(features.device, dtype)
        with torch.autocast(features.device.type, enabled=False):
            scores = classifier.scores(features).log_softmax(-1).clamp(min=MASKED)
        return scores.new_full(logits.shape, MASKED).index_copy(-1, classifier.labels, scores)

    def _predict(self, *arguments: Any) -> Tensor:
        """The hook of the layer inside PEFT's wrapper."""
        return self(*arguments)


def remove_from(head: nn.Module) -> None:
    for module in head.modules():
        for key, hook in list(module._forward_hooks.items()):
            if isinstance(getattr(hook, "__self__", hook), HeadHook):
                del module._forward_hooks[key], vars(module)["_forward_hooks_with_kwargs"][key]
                recompile()
