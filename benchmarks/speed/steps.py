"""The time of training steps."""

from collections.abc import Sequence
from itertools import product
from tempfile import TemporaryDirectory

import numpy as np
import torch
from avalanche.logging import TensorboardLogger
from avalanche.training.plugins import EvaluationPlugin

from avalanche_sd.metrics import AccuracyMatrix, SubspaceDimensions, TrustRegions
from avalanche_sd.protocol import TrainingProtocol
from benchmarks.speed.cases import CASES, Case
from benchmarks.speed.contestants import Contest
from benchmarks.speed.timing import Clock, Table, operations, spread

#: Of a task of CIFAR-100.
STEPS_IN_AN_EPOCH = 75
PRECISIONS = "float32", "bfloat16"
#: The methods that are timed with soft strengths.
SOFT = "gpm", "trgp"


def _case(network: str, clock: Clock) -> Case:
    """A GPU works while the host goes on, which shows only over several steps."""
    case = CASES[network]
    return case if clock.device.type == "cpu" else case._replace(steps=max(case.steps, 20))


def step(clock: Clock, networks: Sequence[str], methods: Sequence[str]) -> Table:
    yield "Network", "Method", "Naive, ms", "× Naive", "× bare loop", "× textbook", "Operations"
    for network in networks:
        case = _case(network, clock)
        for method in (name for name in methods if name.startswith(case.methods)):
            contest = Contest(case, method, clock.device)
            ours = contest.ours()
            turns = {
                "naive": contest.epoch_of(contest.naive()),
                "bare": contest.bare_loop(),
                "textbook": contest.epoch_of(contest.textbook(ours.projector)),
                "ours": contest.epoch_of(ours),
            }
            times = clock.race(turns)
            yield (
                network,
                method,
                f"{1000 * np.median(times['naive']) / case.steps:.4g}",
                *(spread(times["ours"] / times[other]) for other in ("naive", "bare", "textbook")),
                f"{operations(turns['ours']) / operations(turns['naive']):.2f}",
            )


def soft(clock: Clock, methods: Sequence[str]) -> Table:
    yield "Method on AlexNet", "Strengths", "Naive, ms", "× Naive"
    case = _case("alexnet", clock)
    for method, two_sided in product((name for name in methods if name in SOFT), (False, True)):
        settings = {"softness": 0.003, "two_sided": two_sided}
        contest = Contest(case, method, clock.device, torch.float32, **settings)
        times = clock.race(
            {"naive": contest.epoch_of(contest.naive()), "ours": contest.epoch_of(contest.ours())}
        )
        yield (
            method,
            "two-sided" if two_sided else "input side",
            f"{1000 * np.median(times['naive']) / case.steps:.4g}",
            spread(times["ours"] / times["naive"]),
        )


def precision(clock: Clock, networks: Sequence[str], methods: Sequence[str]) -> Table:
    yield "Network", "Method", "Precision", "Naive, ms", "Ours, ms", "× Naive"
    for network in networks:
        case = _case(network, clock)
        for method in (name for name in methods if name.startswith(case.methods)):
            turns = {}
            for name in PRECISIONS:
                contest = Contest(case, method, clock.device, getattr(torch, name))
                turns[f"naive {name}"] = contest.epoch_of(contest.naive())
                turns[f"ours {name}"] = contest.epoch_of(contest.ours())
            times = clock.race(turns)
            for name in PRECISIONS:
                naive, ours = times[f"naive {name}"], times[f"ours {name}"]
                medians = (f"{1000 * np.median(each) / case.steps:.3g}" for each in (naive, ours))
                yield network, method, name, *medians, spread(ours / naive)


def epoch(clock: Clock, methods: Sequence[str]) -> Table:
    yield "Method", "An epoch with metrics, × the bare loop with projection"
    for method in methods:
        contest = Contest(CASES["alexnet"]._replace(steps=STEPS_IN_AN_EPOCH), method, clock.device)
        with TemporaryDirectory() as folder:
            metrics = AccuracyMatrix(), SubspaceDimensions(), TrustRegions()
            logger = TensorboardLogger(folder)
            ours = contest.ours(EvaluationPlugin(*metrics, loggers=logger))
            ours.plugins.insert(0, TrainingProtocol())
            bare = contest.bare_loop(contest.ours().projector)
            times = clock.race({"ours": contest.epoch_of(ours), "bare": bare})
            logger.writer.close()
        yield method, spread(times["ours"] / times["bare"])


def tasks(clock: Clock, methods: Sequence[str]) -> Table:
    yield "Method", "A step on task 100, × one on task 10"
    for method in methods:
        turns = {}
        for count in (10, 100):
            contest = Contest(_case("alexnet", clock)._replace(tasks=count), method, clock.device)
            turns[str(count)] = contest.epoch_of(contest.ours())
        times = clock.race(turns)
        yield method, spread(times["100"] / times["10"])
