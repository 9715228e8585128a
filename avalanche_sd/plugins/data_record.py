"""Notes which data a strategy has trained on, so that its checkpoint can refuse other data."""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.streams.fingerprint import fingerprint
from avalanche_sd.streams.scenario import is_online


class DataRecord(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    def __init__(self) -> None:
        super().__init__()
        #: The fingerprint of each experience, by the number of those that trained before it.
        self.fingerprints: dict[int, str] = {}

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        # An online stream may be drawn anew, and its experiences are too many.
        if not is_online(strategy.experience):
            self.fingerprints[strategy.clock.train_exp_counter] = recorded([strategy.experience])


def recorded(experiences: Any) -> str:
    with torch.random.fork_rng(devices=[]):  # a transform may draw numbers
        return fingerprint(experiences)
