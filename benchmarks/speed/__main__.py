"""Prints what projection costs, as Markdown tables. Ratios are medians, with their quartiles."""

import argparse
import warnings
from collections.abc import Callable

import torch

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.running import machine
from avalanche_sd.methods import METHODS
from avalanche_sd.utils.variant import Variant
from benchmarks.speed import counting, rebuilds, steps
from benchmarks.speed.cases import CASES
from benchmarks.speed.timing import Clock, Table

#: InfLoRA projects no step, so it has no textbook form here.
VARIANTS = [str(Variant(name, sd)) for name in METHODS if name != "inflora" for sd in (False, True)]
TABLES: dict[str, Callable[[Clock, argparse.Namespace], Table]] = {
    "step": lambda clock, given: steps.step(clock, given.networks, given.methods or VARIANTS),
    "soft": lambda clock, given: steps.soft(clock, given.methods or steps.SOFT),
    "precision": lambda clock, given: steps.precision(
        clock, given.networks, given.methods or ["gpm-sd", "trgp-sd"]
    ),
    "operators": lambda clock, given: counting.operators(given.methods or VARIANTS),
    "epoch": lambda clock, given: steps.epoch(clock, given.methods or ["gpm-sd"]),
    "tasks": lambda clock, given: steps.tasks(clock, given.methods or ["gpm-sd", "trgp-sd"]),
    "rebuild": lambda clock, given: rebuilds.rebuild(clock, given.methods or ["gpm", "gpm-sd"]),
    "covariance": lambda clock, given: rebuilds.covariance(clock),
    "memory": lambda clock, given: rebuilds.memory(clock),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--networks", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--methods", nargs="+", choices=VARIANTS)
    parser.add_argument("--device", help="default: cuda if present")
    parser.add_argument("--threads", type=_positive, default=1)
    parser.add_argument("--seconds", type=float, default=30, help="least time for each row")
    parser.add_argument("--rounds", type=_positive, default=5, help="least turns for each row")
    options = parser.parse_args(arguments)
    try:
        clock = Clock(machine.choose_device(options.device), options.seconds, options.rounds)
    except InputError as error:
        parser.error(str(error))
    warnings.filterwarnings("ignore", "No loggers specified|These layers are full|.* are frozen")
    torch.set_num_threads(options.threads)
    machine.keep_freed_memory()  # as `avalanche-sd run` does

    processor = machine.describe(clock.device)["processor"]
    print(f"{processor}, {options.threads} thread(s), torch {torch.__version__}")
    for name in options.tables:
        rows = TABLES[name](clock, options)
        heading = next(rows)
        print(f"\n| {' | '.join(heading)} |\n{'|---' * len(heading)}|")
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("pass a whole number from 1 up")
    return int(text)


if __name__ == "__main__":
    main()
