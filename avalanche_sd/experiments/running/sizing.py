"""Refuses absurd sizes at once, before the system kills the process for trying them.

An allocation that fails later is reported by ``exits``.
"""

from itertools import pairwise
from math import prod

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config.schema import (
    BENCHMARKS,
    Config,
    Facts,
    MLPConfig,
    ResNetConfig,
    ViTConfig,
)
from avalanche_sd.utils.free_memory import free_memory
from avalanche_sd.utils.text import byte_size

#: The accuracy matrix grows with the square of the number of tasks, and takes gigabytes at this.
MOST_TASKS = 10_000


def check_tasks(config: Config) -> None:
    """Refuse a number of tasks for which even building the heads or the stream would not end."""
    if (facts := config.benchmark.facts) is None:
        return
    _, classes = BENCHMARKS[config.benchmark.name]
    if facts.tasks > (classes or MOST_TASKS):
        most = classes // 2 if classes else MOST_TASKS
        raise InputError(
            f"benchmark.tasks: should be at most {most:,} for {config.benchmark.name} "
            f"(got {facts.tasks:,})."
        )


def check_model(config: Config, facts: Facts) -> None:
    """Refuse a shipped network whose float32 weights alone would not fit in memory."""
    model = config.model
    if isinstance(model, MLPConfig):
        key, weights = "hidden", sum(map(prod, pairwise([prod(facts.shape), *model.hidden, 10])))
    elif isinstance(model, ResNetConfig):
        key, weights = "width", 2700 * (model.width or 0) ** 2
    elif isinstance(model, ViTConfig):
        key, weights = "size", model.size**2  # about as many as its position embeddings have
    else:
        return
    if 4 * weights > (free := free_memory()):
        raise InputError(
            f"model.{key}: the weights alone need more than the {byte_size(free)} of memory that "
            "is free. Lower it."
        )
