"""Seeds each stage of a run, so that a resumed run draws the same random numbers as a full one."""

import random
from typing import Any

import numpy as np
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.experiments.running import torchrun

#: Stands for the end of a task, in place of an epoch number.
_END = 2**31


class Seeding(SupervisedPlugin):
    """Reseeds the random number generators from the run's seed, the stage and the rank.

    All generators are reseeded at the start and end of each task, and those of Python and NumPy
    before each epoch too. Torch's are not, since the epoch checkpoints save their state.
    """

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


def seed_all(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch. A user's benchmark may draw on any."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
