"""The time and memory of ``remember``."""

import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.models.utils import avalanche_forward
from torch import Tensor, nn

from avalanche_sd import Projector, SpaceDecoupling
from avalanche_sd.engine.batches.runner import BatchRunner, Forward
from avalanche_sd.engine.capture import capture
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.experiments.running.machine import peak_memory
from avalanche_sd.utils.eval_mode import evaluating
from avalanche_sd.utils.variant import Variant
from benchmarks.speed.cases import CASES, Case
from benchmarks.speed.contestants import Contest
from benchmarks.speed.timing import Clock, Table, spread

#: The network, the method, and the smaller number of samples.
MEMORY_CASES = [
    ("alexnet", "gpm-sd", 125),
    ("alexnet", "gpm-sd", 2048),
    ("reduced-resnet18", "gpm", 100),
    ("reduced-resnet18", "adam-nscl", 256),
]


def rebuild(clock: Clock, methods: Sequence[str]) -> Table:
    yield "Method", "Rebuilding AlexNet's bases after the last task, in plain steps"
    case = CASES["alexnet"]
    for method in methods:
        contest = Contest(case, method, clock.device)
        projector, plain = contest.ours().projector, contest.epoch_of(contest.naive())
        state, batches = projector.state_dict(), list(_batches(case, 125, clock.device))
        forward, ratios = _forward(projector.model, case), []
        plain()
        for _ in range(clock.rounds):
            projector.load_state_dict(state)
            step = np.median([clock.time(plain) for _ in range(3)]) / case.steps
            ratios.append(clock.time(partial(projector.remember, batches, forward=forward)) / step)
        yield method, spread(np.array(ratios))


def covariance(clock: Clock) -> Table:
    yield "Summing the pre-activation ResNet-18's covariances", "For each batch, in plain steps"
    case = CASES["preact-resnet18"]
    contest, model = Contest(case, "adam-nscl", clock.device), case.build(1).to(clock.device)
    batches = list(_batches(case, 8 * case.batch, clock.device))
    runner, layers = BatchRunner(model, _forward(model, case._replace(tasks=1))), find_layers(model)
    times = clock.race(
        {
            "plain": contest.epoch_of(contest.naive()),
            "ours, in float64": lambda: capture(runner, list(layers.values()), batches),
            "unfolded patches, in float32": lambda: _unfolded(runner, batches[0]),
        }
    )
    plain = times.pop("plain")
    for (name, seconds), count in zip(times.items(), (len(batches), 1), strict=True):
        yield name, spread(seconds / count / plain)


def memory(clock: Clock) -> Table:
    yield (
        "Network",
        "Method",
        "Samples",
        "Peak MB",
        "With ten times as many",
        "Above the start",
    )
    # In the processes below glibc then returns what is freed, so that only memory in use counts.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 << 10)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for network, method, samples in MEMORY_CASES:
            (few, few_own), (many, many_own) = (
                pool.submit(_peak, network, method, count, clock.device).result()
                for count in (samples, 10 * samples)
            )
            yield (
                network,
                method,
                str(samples),
                f"{few:.0f}",
                f"{many:.0f} (× {many / few:.2f})",
                f"{few_own:.0f} and {many_own:.0f} (× {many_own / few_own:.2f})",
            )


def _peak(network: str, method: str, samples: int, device: torch.device) -> tuple[float, float]:
    """In MB: the peak during a first ``remember``, and how far above the start it is."""
    case, name = CASES[network], Variant.parse(method).name
    model = case.build(case.tasks).to(device)
    decoupling = None if name == method else SpaceDecoupling()
    projector = Projector(model, name, decoupling=decoupling, samples=None)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif (reset := Path("/proc/self/clear_refs")).exists():
        reset.write_text("5")
    before = peak_memory(device)
    with warnings.catch_warnings(action="ignore"):  # noise fills layers
        projector.remember(_batches(case, samples, device), forward=_forward(model, case))
    return peak_memory(device) / 1e6, (peak_memory(device) - before) / 1e6


def _unfolded(runner: BatchRunner, batch: Any) -> None:
    def record(conv: nn.Conv2d, inputs: tuple[Tensor]) -> Any:
        geometry: Any = conv.kernel_size, conv.dilation, conv.padding, conv.stride
        rows = nn.functional.unfold(inputs[0], *geometry).mT.flatten(0, 1)
        sums.append(rows.T @ rows)

    sums: list[Tensor] = []
    with ExitStack() as stack, evaluating(runner.model):
        for module in runner.model.modules():
            if isinstance(module, nn.Conv2d):
                stack.enter_context(module.register_forward_pre_hook(record))
        runner.output(batch)


def _batches(case: Case, samples: int, device: torch.device) -> Iterator[list[Tensor]]:
    for start in range(0, samples, case.batch):
        yield [torch.randn(min(case.batch, samples - start), *case.shape, device=device)]


def _forward(model: nn.Module, case: Case) -> Forward:
    return lambda batch: avalanche_forward(model, batch[0], case.tasks - 1)
