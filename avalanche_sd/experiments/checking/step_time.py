"""Times training steps of the reduced ResNet-18 on random images, through Avalanche."""

import time
from statistics import median
from typing import Any

import numpy as np
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive

from avalanche_sd.data.images import DataSet, Images
from avalanche_sd.experiments.checking.cases import Case
from avalanche_sd.experiments.checking.guarantee import TASKS
from avalanche_sd.models import ReducedResNet18
from avalanche_sd.plugins import ProjectionPlugin
from avalanche_sd.streams import TensorBatches
from avalanche_sd.streams.tasks import Normalisation, split_classes

BATCH, SIZE, WIDTH, STEPS = 32, 32, 20, 2
#: The last task's epochs, by whether the device is the CPU. The first only warms up.
EPOCHS = {True: 4, False: 25}


class _Stopwatch(SupervisedPlugin):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._start = _now(strategy.device)

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.seconds.append(_now(strategy.device) - self._start)


def step_seconds(case: Case, device: torch.device, projects: bool) -> float:
    """Return the time of a step on the third task, or that of Naive with the same optimizer."""
    torch.default_generator.manual_seed(0)
    model, stopwatch = ReducedResNet18(TASKS, size=SIZE, width=WIDTH).to(device), _Stopwatch()
    plugins = [TensorBatches(), stopwatch]
    if projects:
        plugins.append(ProjectionPlugin(case.method, samples=BATCH, **case.settings))
    strategy = Naive(
        model=model,
        optimizer=case.optimizer(model.parameters(), 1e-4),  # too low for a gradient to vanish
        train_mb_size=BATCH,
        device=device,
        plugins=plugins,
        evaluator=None,
    )
    stream = random_stream((3, SIZE, SIZE), BATCH * STEPS, TASKS)
    strategy.train(stream[:-1])
    strategy.train_epochs = EPOCHS[device.type == "cpu"]
    strategy.train(stream[-1])
    return median(stopwatch.seconds[TASKS:]) / STEPS


def random_stream(shape: tuple[int, int, int], examples: int, tasks: int) -> Any:
    """Return a stream whose tasks all hold the same random images, in five classes."""
    pixels = np.random.default_rng(0).integers(256, size=(examples, *shape), dtype=np.uint8)
    images = Images(pixels, np.arange(examples) % 5)
    normalisation = Normalisation([128.0] * shape[0], [64.0] * shape[0])
    data = DataSet(images, images.take(np.arange(2)), "random")
    return split_classes(data, [range(5)] * tasks, normalisation, 0, seed=0).train_stream


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
