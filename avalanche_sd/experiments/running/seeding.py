"""A seed for each stage of a run, so that a resumed one draws what an unbroken one would."""

import random
from typing import Any

import numpy as np
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.experiments.running import torchrun

_END = 2**31


class Seeding(SupervisedPlugin):
    """Within a task torch's generators run on, and an epoch's checkpoint holds them."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed

    def start_task(self, task: int) -> None:
        self._set(task)

    def before_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        clock = strategy.clock
        self._set(clock.train_exp_counter, 1 + clock.train_exp_epochs, torch_too=False)

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._set(strategy.clock.train_exp_counter, _END)

    def _set(self, *stage: int, torch_too: bool = True) -> None:
        seeds = np.random.SeedSequence([self._seed, *stage]).generate_state(1 + torchrun.rank())
        random.seed(int(seeds[-1]))
        np.random.seed(seeds[-1])
        if torch_too:
            torch.manual_seed(int(seeds[-1]))
