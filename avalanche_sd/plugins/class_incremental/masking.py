"""Restricts a strategy's training passes to the classes that it is learning."""

from collections.abc import Collection
from typing import Any

import torch
from avalanche.training.plugins import LwFPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_sd.plugins.class_incremental.criteria import smoothed_over_unmasked, smooths_labels
from avalanche_sd.plugins.class_incremental.head_hook import MASKED, HeadHook


class Masking:
    """Replaces the strategy's ``forward``, since validation and extensions fire no callbacks.

    Plugins that call the model itself, as A-GEM does for its old examples, get all the logits.
    """

    def __init__(self, strategy: SupervisedTemplate, hook: HeadHook) -> None:
        self.strategy, self._hook = strategy, hook
        self._offsets: Tensor | None = None
        self._old: Tensor | None = None
        self._forward, strategy.forward = strategy.forward, self.forward
        self._criterion = strategy.criterion
        if getattr(self._criterion, "__func__", None) is SupervisedTemplate.criterion:
            strategy.criterion = self.criterion

    def restrict(self, classes: Collection[int], old: Collection[int]) -> None:
        """Leave the loss these classes, and any of the ``old`` ones that a batch replays."""
        offsets = torch.full((1 + max(*classes, *old, 0),), MASKED, device="cpu")
        offsets[sorted(classes)] = 0
        self._offsets = offsets.to(self.strategy.device)
        distils = old and any(isinstance(each, LwFPlugin) for each in self.strategy.plugins)
        self._old = torch.tensor(sorted(old), device=self.strategy.device) if distils else None

    def lift(self) -> None:
        self._offsets = None

    def criterion(self) -> Tensor:
        strategy = self.strategy
        is_masked = self._offsets is not None and smooths_labels(strategy._criterion)
        if is_masked and not strategy.mb_y.is_floating_point():
            return smoothed_over_unmasked(strategy._criterion, strategy.mb_output, strategy.mb_y)
        return self._criterion()

    def forward(self) -> Any:
        if self._offsets is None or not self._hook.is_learning:
            return self._forward()
        offsets, labels = self._offsets, self.strategy.mb_y
        if isinstance(labels, Tensor) and labels.ndim == 1 and not labels.is_floating_point():
            # A comparison, unlike an index, takes any label, such as a loss's `ignore_index`.
            columns = torch.arange(len(offsets), device=offsets.device)
            offsets = offsets.masked_fill((labels[:, None] == columns).any(0), 0)
        if self._old is not None:  # LwF compares all old logits, so the mask must not divide them
            shared = offsets[self._old].max().expand(len(self._old))
            offsets = offsets.index_copy(0, self._old, shared)
        with self._hook.adding(offsets):
            return self._forward()
