"""Forward transfer: how much the earlier tasks help on a task that has not been trained yet."""

from statistics import fmean
from typing import Any

from avalanche.models import DynamicModule
from torch.nn.parameter import is_lazy

from avalanche_sd.experiments.config.method_configs import Imported
from avalanche_sd.experiments.running.setup import Setup
from avalanche_sd.models.normalised import TaskNormNetwork
from avalanche_sd.protocol import validate
from avalanche_sd.streams.scenario import classes_of


def measure_untrained(setup: Setup) -> list[float]:
    """Return the untrained model's accuracy on each task, or nothing if FWT is not defined."""
    return [_accuracy(setup, task) for task in range(setup.tasks)] if _is_defined(setup) else []


def start_record(untrained: list[float], record: dict[str, list[Any]], done: int) -> None:
    """Enter those accuracies in a run's record, which may be from a run with fewer tasks."""
    before = record.pop("accuracy_before", untrained[:1])
    record.pop("accuracy_untrained", None)
    if untrained and len(before) >= done:  # version 0.1 did not measure them
        record |= {"accuracy_untrained": untrained, "accuracy_before": before}


def measure_before(task: int, setup: Setup, record: dict[str, list[Any]]) -> None:
    """Add to a run's record the accuracy on a later task that is about to be trained."""
    if task and "accuracy_before" in record:
        record["accuracy_before"].append(_accuracy(setup, task))


def forward_transfer(record: dict[str, list[Any]]) -> float | None:
    """Return FWT as in the GEM paper: the mean gain over the untrained model, from task 2 on."""
    before, untrained = (record.get(f"accuracy_{key}", [])[1:] for key in ("before", "untrained"))
    return fmean(before) - fmean(untrained) if before else None


def _is_defined(setup: Setup) -> bool:
    """Return whether the model can predict for a later task: it needs no new class or parameter."""
    first, *later = (classes_of(setup.benchmark.test_stream[task]) for task in range(setup.tasks))
    modules = setup.strategy.model.modules()
    return bool(first and later) and not (
        any(classes != first for classes in later)
        or any(isinstance(module, DynamicModule | TaskNormNetwork) for module in modules)
        or (setup.core is not None and setup.core.extensions.needs_task_labels)
        or any(map(is_lazy, setup.strategy.model.parameters()))  # running it would initialise it
        or setup.classifier is not None
        or isinstance(setup.config.method, Imported)  # it may have no classifier before it trains
    )


def _accuracy(setup: Setup, task: int) -> float:
    strategy = setup.strategy
    strategy.model.to(strategy.device)
    strategy.experience = experience = setup.benchmark.test_stream[task]
    return validate(strategy, experience.dataset).accuracy
