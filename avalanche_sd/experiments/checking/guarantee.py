"""Trains a small network on a device, and compares each step with the dense formula on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios.task_aware import with_task_labels
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.data_attribute import TaskLabels
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from avalanche_sd.experiments.checking.cases import Case
from avalanche_sd.experiments.checking.step_check import StepCheck
from avalanche_sd.maths.precision import without_tf32
from avalanche_sd.plugins import MixedPrecision, ProjectionPlugin
from avalanche_sd.projector import Projector

TASKS, EXAMPLES, STEPS = 3, 4, 5
_Batch = tuple[Tensor, Tensor]


class Precision(NamedTuple):
    tf32: bool
    autocast: bool
    #: If set, a strategy trains with ``MixedPrecision`` of this type, in place of a plain loop.
    plugin: torch.dtype | None = None


class Outcome(NamedTuple):
    #: The largest relative difference between a layer's step and the formula, beyond rounding.
    #: It is ``None`` if the method projects no step.
    step_error: float | None
    #: The largest relative change of an old task's outputs, where the method promises none.
    drift: float | None
    #: What the last task has changed in its own outputs, for comparing devices.
    learned: Tensor


class _Network(nn.Module):
    """Its hidden layer is wide enough to be decomposed on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.norm = nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16)
        self.conv2, self.hidden = nn.Conv2d(16, 16, 3, bias=False), nn.Linear(144, 64)
        self.heads = nn.ModuleList(nn.Linear(64, 4) for _ in range(TASKS))

    def forward(self, inputs: Tensor, task: int) -> Tensor:
        features = self.conv2(self.norm(self.conv1(inputs)).tanh()).tanh().flatten(1)
        return self.heads[task](self.hidden(features).tanh())


def trial(case: Case, device: torch.device, precision: Precision) -> Outcome:
    """Train three tasks, from the same weights and data on every device."""
    torch.default_generator.manual_seed(0)
    model = _Network().to(device)
    tasks = [
        (torch.randn(EXAMPLES, 16, 7, 7).to(device), torch.arange(EXAMPLES).to(device))
        for _ in range(TASKS)
    ]
    settings = {**case.settings, "threshold": 1.0} if case.is_exact else case.settings
    plugin = ProjectionPlugin(case.method, **settings)
    projector, plugin.projector.model = plugin.projector, model
    optimizer = case.optimizer(model.parameters(), 0.01)
    steps = StepCheck(projector, optimizer)
    if precision.plugin is None:
        learn = partial(_learn, projector, optimizer, steps, precision)
    else:
        plugins = [MixedPrecision(precision.plugin), _Checking(steps), plugin]
        arguments = {"train_mb_size": EXAMPLES, "train_epochs": STEPS, "evaluator": None}
        strategy = _Strategy(
            model=model, optimizer=optimizer, device=device, plugins=plugins, **arguments
        )
        learn = partial(strategy.learn)
    remembered = []
    for task, batch in enumerate(tasks):
        start = _predict(projector, batch, task)
        with _tf32(precision.tf32):
            learn(batch, task)
        remembered.append(_predict(projector, batch, task))
    drift = max(
        relative_difference(_predict(projector, batch, task), remembered[task])
        for task, batch in enumerate(tasks[:-1])
    )
    projector.detach()
    return Outcome(
        float(torch.tensor(steps.errors).max()) if steps.errors else None,
        drift if case.is_exact else None,
        remembered[-1] - start,
    )


def relative_difference(value: Tensor, reference: Tensor) -> float:
    return float((value - reference).norm() / reference.norm())


def _learn(
    projector: Projector,
    optimizer: torch.optim.Optimizer,
    steps: StepCheck,
    precision: Precision,
    batch: _Batch,
    task: int,
) -> None:
    model, (inputs, labels) = projector.model.train(), batch

    def forward(batch: _Batch) -> Tensor:
        return model(batch[0], task)

    projector.attach(optimizer)
    projector.begin_task([batch], forward=forward)
    for step in range(STEPS):
        optimizer.zero_grad()
        # Unlike float16, bfloat16 needs no gradient scaler.
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=precision.autocast):
            with projector.task(task):
                output = forward(batch)
            loss = nn.functional.cross_entropy(output, labels)
            loss = loss + projector.penalty(batch, output, forward=forward)
        steps.before_backward(loss)
        # The fast path's gradient is exact, so it equals the formula's only where none is rounded.
        if step % 2 and not (precision.tf32 or precision.autocast):
            projector.step(optimizer, loss)
        else:
            loss.backward()
            optimizer.step()
        steps.after_step()
    projector.end_task([batch], forward=forward)
    projector.remember([batch], forward=forward)


class _Strategy(Naive):
    def learn(self, batch: _Batch, task: int) -> None:
        inputs, labels = (each.cpu() for each in batch)
        attributes = [DataAttribute(labels.tolist(), "targets"), TaskLabels([task] * len(labels))]
        data = AvalancheDataset(TensorDataset(inputs, labels), data_attributes=attributes)
        self.train(with_task_labels(benchmark_from_datasets(train=[data])).train_stream[0])

    def forward(self) -> Tensor:
        return self.model(self.mb_x, int(self.mb_task_id[0]))


class _Checking(SupervisedPlugin):
    def __init__(self, steps: StepCheck) -> None:
        super().__init__()
        self._steps = steps

    def before_backward(self, strategy: Naive, **kwargs: Any) -> None:
        self._steps.before_backward(strategy.loss)

    def after_update(self, strategy: Naive, **kwargs: Any) -> None:
        self._steps.after_step()


@torch.no_grad()
def _predict(projector: Projector, batch: _Batch, task: int) -> Tensor:
    with without_tf32(), projector.task(task):
        return projector.model.eval()(batch[0], task).cpu()


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """Allow TF32 in products too, or else take it from cuDNN, which uses it by default."""
    before = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("high" if allowed else "highest")
        with nullcontext() if allowed else without_tf32():
            yield
    finally:
        torch.set_float32_matmul_precision(before)
