"""Prints the CPU time of a batch from Avalanche's own benchmarks, with and without TensorBatches.

Run it as ``python -m benchmarks.speed.batches FOLDER``, where the folder holds torchvision's files
of CIFAR-100 and MNIST. Avalanche downloads those that are missing.
"""

import argparse
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from avalanche.benchmarks.classic import PermutedMNIST, SplitCIFAR100, SplitMNIST
from avalanche.training import Naive

from avalanche_sd.streams import TensorBatches

BENCHMARKS = {
    "SplitCIFAR100": (SplitCIFAR100, 10),
    "SplitMNIST": (SplitMNIST, 5),
    "PermutedMNIST": (PermutedMNIST, 2),
}
BATCH_SIZE, ROUNDS = 64, 3


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.batches", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--benchmarks", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)

    print("| Benchmark | Avalanche's loader | `TensorBatches` | Converting an experience |")
    print("|---|---|---|---|")
    for name in options.benchmarks:
        make, experiences = BENCHMARKS[name]
        experience = make(experiences, seed=0, dataset_root=options.folder).train_stream[1]
        times = " | ".join(f"{seconds * 1000:.2f} ms" for seconds in _measure(experience))
        print(f"| `{name}` | {times} |", flush=True)


def _measure(experience: Any) -> list[float]:
    """Return the median seconds of an ordinary batch, of a fast one, and of the conversion."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    strategy = Naive(model=model, optimizer=optimizer, train_mb_size=BATCH_SIZE)
    strategy.experience = experience
    rounds = []
    for _ in range(ROUNDS):
        strategy.train_dataset_adaptation()
        strategy.make_train_dataloader()
        ordinary = _seconds(partial(_epoch, strategy.dataloader)) / len(strategy.dataloader)
        conversion = _seconds(partial(TensorBatches().before_training_exp, strategy))
        fast = _seconds(partial(_epoch, strategy.dataloader)) / len(strategy.dataloader)
        rounds.append((ordinary, fast, conversion))
    return [median(times) for times in zip(*rounds, strict=True)]


def _epoch(loader: Iterable[Any]) -> None:
    for _ in loader:
        pass


def _seconds(action: Callable[[], None]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


if __name__ == "__main__":
    main()
