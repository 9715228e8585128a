"""The forward hook that masks a head's logits while it learns, and replaces them to predict."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.installed import recompile
from avalanche_sd.maths.class_statistics import LinearClassifier

#: The logit of a class that is ruled out, as in Avalanche's own heads. It keeps losses finite.
MASKED = -1000.0


class _Mode:
    """Copies of the model share this. A teacher then gives logits for as long as training lasts."""

    is_learning = False

    def __deepcopy__(self, memo: Any) -> "_Mode":
        return self

    def __reduce__(self) -> tuple[type["_Mode"], tuple[()]]:
        return _Mode, ()


class HeadHook:
    """Decides what a head puts out. It refers to no strategy, so copies of the model can have it.

    The mode is explicit, because ``model.eval()`` does not tell it: gradient probes, teachers and
    estimates of the Fisher information all run the head that learns in evaluation mode.
    """

    def __init__(self) -> None:
        self._mode = _Mode()
        #: Whether something else has trained the model, so that the classifier no longer fits it.
        self.is_outdated = False
        self.classifier: LinearClassifier | None = None
        self._offsets: Tensor | None = None
        self._handles: list[RemovableHandle] = []

    @property
    def is_learning(self) -> bool:
        """Whether the head's own logits are wanted, even in evaluation mode."""
        return self._mode.is_learning

    @is_learning.setter
    def is_learning(self, value: bool) -> None:
        self._mode.is_learning, self.is_outdated = value, False

    def attach(self, head: nn.Module) -> None:
        """Act on this head only, in place of any hook that an earlier plugin has left on it."""
        if self not in head._forward_hooks.values():
            for hook in (self, *head._forward_hooks.values()):
                if isinstance(owner := getattr(hook, "__self__", hook), HeadHook):
                    owner.detach()
            self._handles = [head.register_forward_hook(self, with_kwargs=True)]
            # PEFT's wrapper goes when its adapters are unloaded, and the layer inside it stays.
            if isinstance(base := getattr(head, "base_layer", None), nn.Module):
                self._handles.append(base.register_forward_hook(self._predict, with_kwargs=True))
            recompile()

    def detach(self) -> None:
        if self._handles:
            for handle in self._handles:
                handle.remove()
            self._handles = []
            recompile()

    @contextmanager
    def adding(self, offsets: Tensor) -> Iterator[None]:
        """Add ``offsets`` to the logits within the block.

        Adding keeps the differences among the masked classes, which LwF's distillation reads.
        """
        before, self._offsets = self._offsets, offsets
        try:
            yield
        finally:
            self._offsets = before

    def __call__(self, head: nn.Module, args: Any, kwargs: Any, logits: Tensor) -> Tensor:
        if self._offsets is not None:
            # The head may have grown since, for the classes of an experience that was evaluated.
            growth = logits.shape[-1] - len(self._offsets)
            return logits + nn.functional.pad(self._offsets, (0, growth), value=MASKED)
        return self._predict(head, args, kwargs, logits)

    def _predict(self, head: nn.Module, args: Any, kwargs: Any, logits: Tensor) -> Tensor:
        if self.is_learning or self.is_outdated or self.classifier is None:
            return logits
        if head.training and torch.is_grad_enabled():
            if torch.compiler.is_compiling():
                self.is_outdated = True
            elif logits.requires_grad:
                logits.register_hook(lambda _: setattr(self, "is_outdated", True))
            return logits
        features = features_in(args, kwargs)
        dtype = torch.promote_types(features.dtype, torch.float32)
        classifier = self.classifier = self.classifier.to(features.device, dtype)
        if torch.amp.is_autocast_available(features.device.type):
            with torch.autocast(features.device.type, enabled=False):
                scores = classifier.scores(features)
        else:
            scores = classifier.scores(features)
        # As log-probabilities, the best score is always far above that of a masked class.
        scores = scores.log_softmax(-1).clamp(min=MASKED)
        return scores.new_full(logits.shape, MASKED).index_copy(-1, classifier.labels, scores)


def features_in(args: Any, kwargs: Any) -> Any:
    """Return the input of a head, given the arguments of its call."""
    return next(iter((*args, *kwargs.values())), None)
