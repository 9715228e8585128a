"""Lets a run take a user's benchmark whose training stream is online.

The run sees a benchmark of whole tasks, by which it sizes the model and evaluates. Only training
gets the small experiences that each task was cut into.
"""

from itertools import groupby
from typing import Any

from avalanche.benchmarks.scenarios import CLScenario, EagerCLStream

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config.method_configs import BASELINES
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.streams.scenario import is_online


class _OnlineBenchmark(CLScenario):
    #: For each task, the experiences of the online stream that were cut from it.
    pieces: list[list[Any]]


def pieces_of(benchmark: CLScenario) -> list[list[Any]] | None:
    """Return each task's online experiences, or ``None`` if the benchmark is not online."""
    return benchmark.pieces if isinstance(benchmark, _OnlineBenchmark) else None


def with_whole_tasks(benchmark: CLScenario, config: Config) -> CLScenario:
    """Regroup an online benchmark into the tasks that it was cut from. Return others unchanged."""
    train, test = _stream(benchmark, "train", "train_online"), _stream(benchmark, "test")
    if not is_online(next(iter(train), None)):
        return benchmark
    _check_settings(config)
    pieces = [list(run) for _, run in groupby(map(_completed, train), _task_of)]
    streams = {
        "train": [run[0].origin_experience for run in pieces],
        "test": list(test or _stream(benchmark, "original_test")),
        "valid": list(_stream(benchmark, "valid", "original_valid")),
    }
    trained = [_task_of(run[0]) for run in pieces]
    if trained != [each.current_experience for each in streams["test"][: len(trained)]]:
        raise InputError(
            "benchmark: its online stream should go through the tasks once, in the order of its "
            "test stream, which needs an experience for each. Make it with split_online_stream."
        )
    whole = _OnlineBenchmark([EagerCLStream(name, each) for name, each in streams.items() if each])
    whole.pieces = pieces
    if hasattr(benchmark, "source"):
        whole.source = benchmark.source
    return whole


def _stream(benchmark: CLScenario, *names: str) -> Any:
    """Return the first of these streams that exists. Its attribute may have been replaced."""
    attributes = (f"{name}_stream" for name in names)
    return next((getattr(benchmark, each) for each in attributes if hasattr(benchmark, each)), ())


def _task_of(piece: Any) -> int:
    return piece.origin_experience.current_experience


def _completed(piece: Any) -> Any:
    """Give an online experience the labels that heads need, which Avalanche's splitter drops."""
    whole = getattr(piece, "origin_experience", None)
    if whole is None:
        raise InputError(
            "benchmark: its online stream blends the tasks, so there is no accuracy after each "
            "one. Make it with split_online_stream, or train it from Python."
        )
    if hasattr(whole, "task_labels") and not hasattr(piece, "task_labels"):
        piece.task_labels = sorted(piece.dataset.targets_task_labels.uniques)
    if not hasattr(piece, "classes_in_this_experience"):
        piece.classes_in_this_experience = sorted(map(int, piece.dataset.targets.uniques))
    return piece


def _check_settings(config: Config) -> None:
    """Refuse the settings that would treat each online experience as a whole task."""
    train, name = config.train, config.method.name
    remedies = {
        "train.schedule=constant": train.schedule != "constant",
        "train.warmup=0": train.warmup > 0,
        "train.keep=last": train.keep != "last",
        "train.later_lr=null": train.later_lr is not None,
    }
    if needed := [remedy for remedy, is_needed in remedies.items() if is_needed]:
        raise InputError(
            "benchmark: its stream is online, so a schedule would start again with each small "
            f"experience. Set {' '.join(needed)}."
        )
    if getattr(config.method, "lwf", None):
        raise InputError(
            "method.lwf: it would take each small experience of this online stream for a task. "
            "Set it false, or use a stream of whole tasks."
        )
    if name in BASELINES and name != "naive":
        raise InputError(
            f"method.name: Avalanche's {name} would take each small experience of this online "
            "stream for a task. Use a stream of whole tasks, or a strategy of your own."
        )
