"""Builds a config's strategy and benchmark. That checks all input, and writes nothing."""

import sys
from pathlib import Path

import torch
from avalanche.benchmarks.scenarios import CLScenario
from avalanche.logging import BaseLogger
from avalanche.training.plugins import EvaluationPlugin

from avalanche_sd.errors import InputError, abridge
from avalanche_sd.experiments.config.method_configs import Imported
from avalanche_sd.experiments.config.schema import Config, Facts
from avalanche_sd.experiments.running import catalog, classifying, machine, online, sizing, torchrun
from avalanche_sd.experiments.running.baselines import baseline_of
from avalanche_sd.experiments.running.calibration import Calibration
from avalanche_sd.experiments.running.compiling import check_compiler
from avalanche_sd.metrics import AccuracyMatrix, SubspaceDimensions, TaskOverlap, TrustRegions
from avalanche_sd.models import AlexNet
from avalanche_sd.plugins.mixed_precision import precision_of
from avalanche_sd.plugins.projection import plugin_of
from avalanche_sd.streams.conversion import examples_of
from avalanche_sd.streams.tasks import ClassNames
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.module_tree import unwrapped


class Setup:
    """The benchmark, strategy and metrics of a run.

    Pass ``benchmark`` to reuse one that is loaded already, and ``trains=False`` to check a config
    that may train on another device or machine.
    """

    def __init__(
        self,
        config: Config,
        data: Path | None,
        device: torch.device,
        benchmark: CLScenario | None = None,
        trains: bool = True,
    ) -> None:
        sizing.check_tasks(config)
        if trains:
            machine.make_current(device)
        self.config = config
        self.accuracy, self.dimensions = AccuracyMatrix(), SubspaceDimensions()
        self.overlaps = TaskOverlap()
        silent = None if torchrun.rank() else BaseLogger()  # Avalanche warns if there is none
        self.evaluator = EvaluationPlugin(
            self.accuracy, self.dimensions, self.overlaps, TrustRegions(), loggers=silent
        )
        # Where the data's shape is known, the settings are checked before any is read.
        facts = config.benchmark.facts
        if facts is None:
            benchmark = benchmark or _benchmark(config, data, device)
            facts = catalog.facts_of(benchmark)
        self.facts: Facts = facts
        sizing.check_model(config, facts)
        self.strategy = catalog.build_strategy(config, facts, device, self.evaluator)
        self.benchmark = benchmark or _benchmark(config, data, device)
        is_imported = isinstance(config.benchmark, Imported)
        self.class_names: ClassNames = None if is_imported else self.benchmark.class_names
        self.tasks = config.benchmark.first_tasks or facts.tasks
        first = (online.pieces_of(self.benchmark) or [self.benchmark.train_stream])[0][0]
        if torchrun.processes() > 1 and examples_of(first.dataset) is None:
            raise InputError(
                "This benchmark keeps Avalanche's loader, so every process would train on the same "
                "batches. Run it in one process, without torchrun."
            )
        if config.benchmark.facts is None or isinstance(config.model, Imported):
            catalog.try_out(self.strategy, self.benchmark)
        self.strategy.plugins[:0] = catalog.build_plugins(config, self.benchmark)
        self.precision = precision_of(self.strategy)
        if self.precision is not None:
            self.precision.check(self.strategy)
        if config.train.compile and trains:
            check_compiler(device)
        self.scenario = classifying.scenario_in(config, self.benchmark)
        self.classifier = classifying.add_classifier(config, self.scenario, self.strategy)
        model = unwrapped(self.strategy.model)
        if type(model) is AlexNet and model.batch_statistics:  # after the best weights are restored
            self.strategy.plugins.append(Calibration(model))

        plugin = plugin_of(self.strategy)
        self.projector = plugin.projector if plugin else None
        self.core = plugin.core if plugin else None
        self.baseline = baseline_of(self.strategy)
        if self.baseline is not None and torchrun.processes() > 1:
            raise InputError(
                f"Avalanche's {type(self.baseline).__name__} would differ from rank to rank. Run "
                "it in one process, without torchrun."
            )

    def announce_data(self) -> None:
        """Print what was found in the user's own image folders, so that a mistake shows at once."""
        if self.class_names and self.config.benchmark.name == "folders" and not torchrun.rank():
            streams = self.benchmark.streams
            counts = ", ".join(
                f"{sum(len(each.dataset) for each in streams[name]):,} for {use}"
                for name, use in {
                    "train": "training",
                    "valid": "validation",
                    "test": "testing",
                }.items()
                if name in streams
            )
            names = [repr(name) for task in self.class_names for name in task]
            print(
                f"Found {len(names)} classes: {abridge(names)}. Images: {counts}.", file=sys.stderr
            )


def _benchmark(config: Config, data: Path | None, device: torch.device) -> CLScenario:
    peers = Peers(device)
    for turn in (0, 1):  # the first rank downloads and fills the cache
        with peers.fail_together():
            if turn == min(peers.rank, 1):
                benchmark = _identified_benchmark(config, data)
    return benchmark


def _identified_benchmark(config: Config, data: Path | None) -> CLScenario:
    """Build the benchmark. A user's gets a digest that is the same for all seeds, for reports."""
    # A user's benchmark may permute or split its data by the seed, which changes its own digest.
    reference = None
    if config.seed and isinstance(config.benchmark, Imported):
        reference = catalog.build_benchmark(config.model_copy(update={"seed": 0}), data).source
    benchmark = catalog.build_benchmark(config, data)
    if benchmark.source.get("layout") == "imported":
        digest = (reference or benchmark.source)["sha256"]
        benchmark.source = benchmark.source | {"sha256_at_seed_0": digest}
    return benchmark
