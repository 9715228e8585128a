"""Counts the operators of a training step, which on a GPU are its kernel launches."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from torch.utils._python_dispatch import TorchDispatchMode

from avalanche_sd import ProjectionPlugin, SpaceDecoupling
from avalanche_sd.experiments.checking.step_time import random_stream
from avalanche_sd.models import PreActResNet18, ReducedResNet18
from avalanche_sd.streams import TensorBatches
from avalanche_sd.utils.variant import Variant
from benchmarks.speed.states import is_null_space
from benchmarks.speed.timing import Table

TASKS, BATCH, STEPS = 3, 8, 3
#: Settings that make a method's step as costly as it gets, or its preparation short.
_SETTINGS: dict[str, dict[str, Any]] = {"trgp": {"trust": 0}, "adns": {"head_epochs": 0}}
#: A step's operators do not depend on a network's width, so these are thin.
_NETWORKS: dict[bool, Callable[[int], torch.nn.Module]] = {
    False: lambda tasks: ReducedResNet18(tasks, size=32, width=4),
    True: lambda tasks: PreActResNet18(tasks, width=4),
}


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that are dispatched, without views and profiler marks."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "aten" and not func.is_view and "_unsafe_view" not in str(func):
            self.counts[str(func)] += 1
        return func(*args, **kwargs or {})


class _LastIteration(SupervisedPlugin):
    """Counts from the end of one iteration to the end of the next, which includes its batch."""

    def __init__(self) -> None:
        super().__init__()
        self.counter = OperatorCounter()

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        clock = strategy.clock
        if clock.train_exp_counter == TASKS - 1 and clock.train_exp_iterations == STEPS - 2:
            self.counter.__enter__()
        elif clock.train_exp_counter == TASKS - 1 and clock.train_exp_iterations == STEPS - 1:
            self.counter.__exit__(None, None, None)


def count_step(variant: str, projects: bool = True) -> Counter[str]:
    """Return the operators of a step on the third task, or those of Naive in the same setting."""
    torch.manual_seed(0)
    (name, decoupled), uses_adam = Variant.parse(variant), is_null_space(variant)
    model, counting = _NETWORKS[uses_adam](TASKS), _LastIteration()
    optimizer = (
        torch.optim.Adam(model.parameters(), fused=True)
        if uses_adam
        else torch.optim.SGD(model.parameters(), lr=0.01, foreach=True)
    )
    decoupling = SpaceDecoupling() if decoupled else None
    projection = ProjectionPlugin(name, decoupling=decoupling, **_SETTINGS.get(name, {}))
    plugins = [TensorBatches(), counting, *[projection] * projects]
    strategy = Naive(
        model=model, optimizer=optimizer, train_mb_size=BATCH, plugins=plugins, evaluator=None
    )
    strategy.train(random_stream((3, 32, 32), BATCH * STEPS, TASKS))
    return counting.counter.counts


def operators(methods: Sequence[str]) -> Table:
    yield "Method", "Network and optimizer", "Naive's operators", "Ours", "× Naive"
    for method in methods:
        naive, ours = (count_step(method, projects).total() for projects in (False, True))
        setting = (
            "Pre-activation ResNet-18, fused Adam"
            if is_null_space(method)
            else "Reduced ResNet-18, `foreach` SGD"
        )
        yield f"`{method}`", setting, str(naive), str(ours), f"{ours / naive:.2f}"
