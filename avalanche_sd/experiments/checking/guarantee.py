"""Trains a small network on a device, and compares each step with the dense formula on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avalanche_sd.engine.layers import Layer, find_layers
from avalanche_sd.maths.linalg import to_cpu_float64
from avalanche_sd.maths.precision import without_tf32
from avalanche_sd.methods import METHODS, GPMMethod
from avalanche_sd.methods.decoupling import SpaceDecoupling
from avalanche_sd.projector import Projector
from avalanche_sd.utils.variant import Variant

TASKS, STEPS = 3, 5
#: The methods whose old outputs stay as they are, if SD is off and the threshold is 1.
_EXACT = ("gpm", "trgp", "inflora")
_Batch = tuple[Tensor, Tensor]


class Precision(NamedTuple):
    tf32: bool
    autocast: bool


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


def uses_adam(variant: Variant) -> bool:
    return not issubclass(METHODS[variant.name], GPMMethod)


def settings_of(variant: Variant) -> dict[str, Any]:
    """Return settings under which every part of the method takes part in a short run."""
    own: dict[str, dict[str, Any]] = {"trgp": {"trust": 0.0}, "adns": {"head_epochs": 1}}
    decoupling = SpaceDecoupling() if variant.decoupled else None
    return {"decoupling": decoupling, **own.get(variant.name, {})}


def trial(variant: Variant, device: torch.device, precision: Precision) -> Outcome:
    """Train three tasks, from the same weights and data on every device."""
    torch.default_generator.manual_seed(0)
    model, is_exact = _Network().to(device), variant.name in _EXACT and not variant.decoupled
    tasks = [
        (torch.randn(4, 16, 7, 7).to(device), torch.arange(4).to(device)) for _ in range(TASKS)
    ]
    settings = settings_of(variant)
    if is_exact:
        settings["threshold"] = 1.0
    projector = Projector(model, variant.name, **settings)
    optimizer = (torch.optim.Adam if uses_adam(variant) else torch.optim.SGD)(
        model.parameters(), 0.01
    )
    steps = _StepCheck(projector, optimizer)
    projector.attach(optimizer)
    remembered = []
    for task, batch in enumerate(tasks):
        start = _predict(projector, batch, task)
        with _tf32(precision.tf32):
            _learn(projector, optimizer, steps, batch, task, precision.autocast)
        remembered.append(_predict(projector, batch, task))
    drift = max(
        relative_difference(_predict(projector, batch, task), remembered[task])
        for task, batch in enumerate(tasks[:-1])
    )
    projector.detach()
    return Outcome(
        float(torch.tensor(steps.errors).max()) if steps.errors else None,
        drift if is_exact else None,
        remembered[-1] - start,
    )


def relative_difference(value: Tensor, reference: Tensor) -> float:
    return float((value - reference).norm() / reference.norm())


def _learn(
    projector: Projector,
    optimizer: torch.optim.Optimizer,
    steps: "_StepCheck",
    batch: _Batch,
    task: int,
    autocast: bool,
) -> None:
    model, (inputs, labels) = projector.model.train(), batch

    def forward(batch: _Batch) -> Tensor:
        return model(batch[0], task)

    projector.begin_task([batch], forward=forward)
    for _ in range(STEPS):
        optimizer.zero_grad()
        # Unlike float16, bfloat16 needs no gradient scaler.
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=autocast):
            with projector.task(task):
                output = forward(batch)
            loss = nn.functional.cross_entropy(output, labels)
            loss = loss + projector.penalty(batch, output, forward=forward)
        loss.backward()
        steps.take()
    projector.end_task([batch], forward=forward)
    projector.remember([batch], forward=forward)


class _StepCheck:
    """Takes the optimizer's steps. It must be built before the projector attaches."""

    def __init__(self, projector: Projector, optimizer: torch.optim.Optimizer) -> None:
        self._projector, self._optimizer = projector, optimizer
        self._layers = find_layers(projector.model)
        self._unconstrained: dict[str, Tensor] = {}
        self.errors: list[float] = []
        optimizer.register_step_post_hook(lambda *_: self._unconstrained.update(self._values()))

    def take(self) -> None:
        before, rate = self._values(), self._optimizer.param_groups[0]["lr"]
        moving = {
            name: _matrix(layer, [parameter.grad for parameter in layer.parameters])
            for name in self._projector.constraints()
            if (layer := self._layers[name]).weight.grad is not None
        }
        self._optimizer.step()
        after, is_sgd = self._values(), isinstance(self._optimizer, torch.optim.SGD)
        for name, gradient in moving.items():
            (constraint,) = self._projector.constraints()[name]
            raw = -rate * gradient if is_sgd else self._unconstrained[name] - before[name]
            removed = raw @ constraint.basis * constraint.strengths @ constraint.basis.T
            error = (after[name] - before[name] - constraint.gain * (raw - removed)).norm()
            rounding = torch.finfo(torch.float32).eps * before[name].norm()
            self.errors.append(float((error - rounding).clamp(min=0) / raw.norm()))

    def _values(self) -> dict[str, Tensor]:
        return {name: _matrix(layer, layer.parameters) for name, layer in self._layers.items()}


def _matrix(layer: Layer, tensors: list[Any]) -> Tensor:
    return to_cpu_float64(layer.join(tensors))[0]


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
