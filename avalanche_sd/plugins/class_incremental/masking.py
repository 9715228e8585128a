"""Restricts a strategy's training passes to the classes that it is learning."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from avalanche.training.plugins import LwFPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.installed import Installed, Scope
from avalanche_sd.plugins.class_incremental.criteria import (
    MASKED,
    smoothed_over_unmasked,
    smooths_labels,
)


class Masking:
    """Replaces the strategy's ``forward``, since validation and extensions fire no callbacks.

    Plugins that call the model itself, as A-GEM does for its old examples, get all the logits.
    """

    def __init__(self, strategy: SupervisedTemplate, on_start: Callable[[], None]) -> None:
        self.strategy, self._installed, self._on_start = strategy, Installed(), on_start
        self._before_training, strategy._before_training = strategy._before_training, self.start
        #: Whether the strategy is training, and not evaluating in between.
        self.is_on = False
        self._head: nn.Module | None = None
        #: What the head adds to its logits in the pass that is running.
        self._added: Tensor | None = None
        self._offsets: Tensor | None = None
        self._old: Tensor | None = None
        self._forward, strategy.forward = strategy.forward, self.forward
        self._criterion = strategy.criterion
        if getattr(self._criterion, "__func__", None) is SupervisedTemplate.criterion:
            strategy.criterion = self.criterion

    def start(self, **kwargs: Any) -> None:
        """Call ``on_start`` before any plugin, since some take a copy of the weights there."""
        self._on_start()
        self._before_training(**kwargs)

    def restrict(self, head: nn.Module, classes: Collection[int], old: Collection[int]) -> None:
        """Leave the loss these classes, and any of the ``old`` ones that a batch replays."""
        if head is not self._head or not self._installed.has(Scope.ATTACHMENT):
            self.remove_hook()
            self._head, handle = head, head.register_forward_hook(LocalHook(self._add))
            self._installed.hooks(Scope.ATTACHMENT, [handle], recompiles=True)
        offsets = torch.full((1 + max(*classes, *old, 0),), MASKED, device="cpu")
        offsets[sorted(classes)] = 0
        self._offsets = offsets.to(self.strategy.device)
        distils = old and any(isinstance(each, LwFPlugin) for each in self.strategy.plugins)
        self._old = torch.tensor(sorted(old), device=self.strategy.device) if distils else None

    def lift(self) -> None:
        self._offsets = None

    def remove_hook(self) -> None:
        self._installed.close(Scope.ATTACHMENT)

    def criterion(self) -> Tensor:
        strategy = self.strategy
        is_masked = self._offsets is not None and self.is_on and smooths_labels(strategy._criterion)
        if is_masked and not strategy.mb_y.is_floating_point():
            return smoothed_over_unmasked(strategy._criterion, strategy.mb_output, strategy.mb_y)
        return self._criterion()

    def forward(self) -> Any:
        if self._offsets is None or not self.is_on:
            return self._forward()
        offsets, labels = self._offsets, self.strategy.mb_y
        if isinstance(labels, Tensor) and labels.ndim == 1 and not labels.is_floating_point():
            # A comparison, unlike an index, takes any label, such as a loss's `ignore_index`.
            columns = torch.arange(len(offsets), device=offsets.device)
            offsets = offsets.masked_fill((labels[:, None] == columns).any(0), 0)
        if self._old is not None:  # LwF compares all old logits, so the mask must not divide them
            shared = offsets[self._old].max().expand(len(self._old))
            offsets = offsets.index_copy(0, self._old, shared)
        before, self._added = self._added, offsets
        try:
            return self._forward()
        finally:
            self._added = before

    def _add(self, head: nn.Module, args: Any, logits: Tensor) -> Tensor:
        """Add the mask. That keeps the differences among the masked classes, which LwF reads."""
        if self._added is None:
            return logits
        # The head may have grown since, for the classes of an experience that was evaluated.
        growth = logits.shape[-1] - len(self._added)
        return logits + nn.functional.pad(self._added, (0, growth), value=MASKED)
