"""Estimates AlexNet's BatchNorm running statistics once after each task, not in every step.

Estimating them in a step takes a second pass. A run that is evaluated on batch statistics can do
without it, since only ``load_run`` reads the running statistics.
"""

from itertools import islice
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.models import AlexNet
from avalanche_sd.utils.eval_mode import evaluating, training_flags

BATCHES = 32


class Calibration(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Runs a few training batches after each task, to update the running statistics."""

    def __init__(self, model: AlexNet) -> None:
        super().__init__()
        self._model, model.gathers_statistics = model, False

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        last_batch, self._model.gathers_statistics = strategy.mbatch, True
        try:
            with evaluating(strategy.model), training_flags(self._model.modules()):
                for batch in islice(strategy.dataloader, BATCHES):
                    strategy.mbatch = batch
                    strategy._unpack_minibatch()
                    strategy.forward()
        finally:
            strategy.mbatch, self._model.gathers_statistics = last_batch, False
