"""Time and memory of each method on a long stream: ``python -m benchmarks.speed.many_tasks``.

Each method trains in a process of its own, through Avalanche, on permuted digits with a head for
each task. Training is short, so that the work around it shows. Evaluation is left out, since
testing all tasks after each one is quadratic for any method.
"""

import argparse
import multiprocessing
import resource
import time
from typing import Any

import torch
from avalanche.training import Naive
from tabulate import tabulate
from torch import Tensor, nn

from avalanche_sd import ProjectionPlugin, SpaceDecoupling
from avalanche_sd.methods import METHODS
from avalanche_sd.models.heads import MultiHeadNetwork, TaskHeads
from avalanche_sd.streams import TensorBatches, permuted_digits
from avalanche_sd.utils.nested import tensors_in

WIDTH = 256


class Network(MultiHeadNetwork):
    def __init__(self, tasks: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(256, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.heads = TaskHeads(WIDTH, tasks, 10)

    def features(self, x: Tensor, *_: Any) -> Tensor:
        return self.fc2(self.fc1(x.flatten(1)).relu()).relu()


def measure(variant: str, counts: list[int]) -> list[float]:
    """Return the CPU seconds, stored MB and MB of peak memory gained, after each count of tasks."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    stream, model = permuted_digits(tasks=max(counts)).train_stream, Network(max(counts))
    method, plugins = variant.removesuffix("-sd"), []
    if method != "naive":
        settings: dict[str, Any] = {"head_epochs": 1} if method == "adns" else {}
        decoupling = SpaceDecoupling() if variant.endswith("-sd") else None
        plugins = [ProjectionPlugin(method, decoupling=decoupling, **settings)]
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.02),
        train_mb_size=64,
        plugins=[TensorBatches(), *plugins],
        evaluator=None,
    )
    figures, seconds, start_memory = [], 0.0, _peak_memory()
    for count, experience in enumerate(stream, start=1):
        start = time.process_time()
        strategy.train(experience)
        seconds += time.process_time() - start
        if count in counts:
            memory = _peak_memory() - start_memory
            state = [plugin.projector.state_dict() for plugin in plugins]
            figures += [seconds, sum(each.nbytes for each in tensors_in(state)) / 1e6, memory]
    return figures


def _peak_memory() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main(arguments: list[str] | None = None) -> None:
    variants = ["naive", *(name + suffix for name in METHODS for suffix in ("", "-sd"))]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=variants, default=variants)
    parser.add_argument("--tasks", nargs="+", type=int, default=[10, 100])
    options = parser.parse_args(arguments)
    counts = sorted(options.tasks)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        rows = [[name, *pool.apply(measure, (name, counts))] for name in options.methods]
    columns = [f"{what}, {n} tasks" for n in counts for what in ("Seconds", "State MB", "Peak MB")]
    print(tabulate(rows, ["Method", *columns], tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
