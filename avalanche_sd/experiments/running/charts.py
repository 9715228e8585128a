"""Writes a run's metrics and hyperparameters for TensorBoard."""

import json
from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from avalanche.logging import TensorboardLogger
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.running import torchrun
from avalanche_sd.metrics import dimensions, overlap

#: For each metric name, its steps and its values.
Curves = dict[str, tuple[list[int], list[float]]]

_SUFFIX = ".avalanche-sd"
_VALIDATION = "accuracy/validation_ACC"
_SPACES = {
    "S": "Historic space S",
    "I": "Stability space I",
    "I_hat": "Protected part of I",
    "R": "Plasticity space R",
    "R_hat": "Protected part of R",
    "free": "Share of directions still free",
}
_OVERLAPS = {
    "largest_cosine": "Largest principal cosine",
    "median_cosine": "Median principal cosine",
    "energy": "Share of its energy in the historic space",
}
_EACH_LAYER = "(?!_mean$).*"
#: The layout of the "Custom Scalars" tab, which draws several curves in one chart.
_LAYOUT = {
    "Accuracy, by tasks trained": {
        "ACC": ["Multiline", ["accuracy/ACC"]],
        "BWT": ["Multiline", ["accuracy/BWT"]],
        "Last and average incremental accuracy": ["Multiline", ["accuracy/(last|average)"]],
        "Each task": ["Multiline", ["accuracy_by_task/.*"]],
    },
    "Directions in each layer, by tasks trained": {
        title: ["Multiline", [dimensions.tag(space, _EACH_LAYER)]]
        for space, title in _SPACES.items()
    },
    "Overlap of each task with the earlier ones, in each layer": {
        title: ["Multiline", [overlap.tag(figure, _EACH_LAYER)]]
        for figure, title in _OVERLAPS.items()
    },
}


class Charts:
    """Manages a run's TensorBoard event file.

    The curves are saved in checkpoints, and the file is rewritten from them on each resume. An
    interrupted run therefore leaves no gaps or duplicate points.
    """

    def __init__(self, folder: Path, config: Config, evaluator: EvaluationPlugin) -> None:
        self._folder, self._config, self._evaluator = folder, config, evaluator
        self._logger: TensorboardLogger | None = None

    def curves(self) -> Curves:
        return dict(self._evaluator.get_all_metrics())

    def restore(self, curves: Curves) -> None:
        self._evaluator.all_metric_results.clear()
        self._evaluator.all_metric_results.update(curves)

    def open(self) -> None:
        """Start a new event file with the curves so far, and log to it. Only rank 0 does so."""
        if torchrun.rank():
            return
        self.close()
        _remove_events(self._folder)
        self._logger = logger = TensorboardLogger(self._folder, filename_suffix=_SUFFIX)
        self._evaluator.loggers = [logger]
        logger.writer.add_custom_scalars(_LAYOUT)
        _, start, _ = hparams(hyperparameters(self._config), {})
        logger.writer.file_writer.add_summary(start)
        for name, (steps, values) in self.curves().items():
            for step, value in zip(steps, values, strict=True):
                logger.log_single_metric(name, value, step)
        self.flush()

    def add_validation(self, accuracy: float | None, tasks: int) -> None:
        """Log the finished run's ACC on validation data, if it has any."""
        if self._logger is not None and accuracy is not None:
            self._logger.log_single_metric(_VALIDATION, accuracy, tasks)

    def flush(self) -> None:
        if self._logger is not None:
            self._logger.writer.flush()

    def close(self) -> None:
        if self._logger is not None:
            self._logger.writer.close()


def hyperparameters(config: Config) -> dict[str, Any]:
    """Flatten the config into the numbers and strings that the HParams tab accepts."""
    flat = documents.flatten(config.model_dump(mode="json", exclude={"version"}))
    return {"method": config.method.variant} | {
        key: value if isinstance(value, int | float | str) else json.dumps(value)
        for key, value in flat.items()
    }


def describe_comparison(folder: Path, configs: Sequence[Config], has_grid: bool) -> None:
    """Set the HParams tab's columns: the settings that differ between runs, and the scores.

    That tab is for choosing settings, so a grid shows no test scores in it.
    """
    runs = [hyperparameters(config) for config in configs]
    columns = {"method": "", "seed": 0}
    for key, value in ChainMap(*runs).items():
        if key != "method.name" and len({run[key] for run in runs if key in run} - {"null"}) > 1:
            columns.setdefault(key, value)
    has_validation = any(run.get("benchmark.validation") != 0 for run in runs)
    scores = [_VALIDATION] if has_validation else []
    if not (has_grid and has_validation):
        scores += ["accuracy/ACC", "accuracy/BWT"]
    experiment, _, _ = hparams(columns, dict.fromkeys(scores, 0))
    _remove_events(folder)
    with SummaryWriter(str(folder), filename_suffix=_SUFFIX) as writer:
        writer._get_file_writer().add_summary(experiment)


def _remove_events(folder: Path) -> None:
    for file in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
        file.unlink()
