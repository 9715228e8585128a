"""Prints the accuracy of two strategies and their controls on class-incremental Split MNIST.

Seed 0 has the natural class order. Each other seed draws its own order, images and weights.
"""

import argparse
from statistics import fmean
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.scenarios import CLScenario
from avalanche.models import SimpleMLP
from avalanche.training import Naive

from avalanche_sd import GPMSD, AdamNSCLSD, ClassIncrementalPlugin
from avalanche_sd.data.images import DataSet
from avalanche_sd.data.mnist import MNIST
from avalanche_sd.protocol import validate
from avalanche_sd.streams import TensorBatches
from avalanche_sd.streams.tasks import Normalisation, split_classes

#: For each row, its strategy and the settings of its plugin, unless the strategy adds that itself.
ROWS: dict[str, tuple[Any, dict[str, Any] | None]] = {
    "`GPMSD`": (GPMSD, None),
    "`AdamNSCLSD`": (AdamNSCLSD, None),
    "`Naive` with the plugin and `drift_ridge=None`": (Naive, {"drift_ridge": None}),
    "The same with `drift_ridge=0.01`": (Naive, {"drift_ridge": 0.01}),
    "Training on the first task only": (Naive, {}),
    "No training": (Naive, {}),
}
_TRAINED_TASKS = {"Training on the first task only": 1, "No training": 0}


def split_mnist(mnist: DataSet, seed: int) -> CLScenario:
    """Return five tasks with 12,000 training and 3,000 validation images in all."""
    random = np.random.default_rng(seed)
    order = random.permutation(10) if seed else np.arange(10)
    train = mnist.train.take(random.permutation(len(mnist.train.labels))[:15_000])
    data, groups = DataSet.of(train, mnist.test, mnist.layout), order.reshape(5, 2).tolist()
    normalisation = Normalisation([0.1307 * 255], [0.3081 * 255])
    return split_classes(data, groups, normalisation, 0.2, seed, scenario="class-incremental")


def accuracy(row: str, benchmark: CLScenario, seed: int) -> float:
    torch.manual_seed(seed)
    (kind, settings), model = ROWS[row], SimpleMLP()
    optimizer, rate = (torch.optim.Adam, 0.001) if kind is AdamNSCLSD else (torch.optim.SGD, 0.05)
    strategy = kind(
        model=model,
        optimizer=optimizer(model.parameters(), lr=rate),
        train_mb_size=64,
        eval_mb_size=500,
        evaluator=None,
        plugins=[
            TensorBatches(),
            *([] if settings is None else [ClassIncrementalPlugin(**settings)]),
        ],
    )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train_epochs = 2 if task < _TRAINED_TASKS.get(row, 5) else 0
        strategy.train(experience)
    return fmean(validate(strategy, each.dataset).accuracy for each in benchmark.test_stream)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="MNIST's folder (default: download)")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    mnist = MNIST.load(options.data)
    benchmarks = [split_mnist(mnist, seed) for seed in range(options.seeds)]
    for row in ROWS:
        values = [accuracy(row, each, seed) for seed, each in enumerate(benchmarks)]
        cells = [f"{value:.1f}" for value in (*values, fmean(values))]
        print(f"| {' | '.join([row, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
