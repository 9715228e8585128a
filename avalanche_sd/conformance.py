"""Checks that a method and its extensions keep the promises that the rest of the library needs."""

import copy
import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.engine.layers import find_layers
from avalanche_sd.errors import InputError, NumericalError
from avalanche_sd.methods import Covariance, Method, Position
from avalanche_sd.methods.decoupling import SpaceDecoupling, decouple
from avalanche_sd.methods.registry import (
    ExtensionChoice,
    MethodChoice,
    make_extensions,
    make_method,
)
from avalanche_sd.projector import Projector, core_of
from avalanche_sd.utils.nested import map_tensors

_TASKS = 3
_Batch = tuple[Tensor, Tensor]


def check_method(method: MethodChoice = "gpm", extensions: Sequence[ExtensionChoice] = ()) -> None:
    """Train a small multi-head network with this method, and raise if it breaks a promise.

    Each check runs on the CPU, and again under Space Decoupling unless the method uses output
    gradients. Together they take seconds. They show that the method works with the library, and
    not that it learns well.

    Raises:
        AssertionError: A check failed. The message says which, and what usually causes that.
    """
    base, extras = make_method(method), make_extensions(extensions)
    for decoupling in [None] if base.uses_output_gradients else [None, SpaceDecoupling()]:

        def build(model: nn.Module, decoupling: SpaceDecoupling | None = decoupling) -> Projector:
            # As when a run resumes, each object is rebuilt from nothing but its stored settings.
            rebuilt: list[Any] = [type(x)(**x.model_dump(mode="json")) for x in (base, *extras)]
            return Projector(model, rebuilt[0], decoupling=decoupling, extensions=rebuilt[1:])

        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "These layers are full")
            try:
                _check_formulas(base, decoupling)
                _check_training(build)
            except (AssertionError, InputError) as error:
                setting = "with" if decoupling else "without"
                raise AssertionError(
                    f"{type(base).__name__}, {setting} Space Decoupling: {error}"
                ) from error


def _check_formulas(method: Method, decoupling: SpaceDecoupling | None) -> None:
    """Check ``remember`` and ``constrain`` on thin, dense and zero covariances.

    The output gradients, for a method that uses them, are unknown at first and then grow longer.
    """
    torch.default_generator.manual_seed(0)
    rule = decouple(method, decoupling)
    memory, scales = rule.empty(12), 0.6 ** torch.arange(12, dtype=torch.float64)
    for task, rows in enumerate([5, 14, 0]):
        inputs = torch.randn(rows, 12).double() * scales if rows else torch.zeros(3, 12).double()
        covariance, at = Covariance.of(inputs.roll(6 * task, 1)), Position("hidden", task, _TASKS)
        given = [memory, covariance.matrix]
        if rule.uses_output_gradients and task:
            gradients = Covariance.of(torch.randn(6, 3 + 2 * task).double())
            given, at = [*given, gradients.matrix], at._replace(output_gradients=gradients)
        before: Any = copy.deepcopy(given)
        try:
            grown = rule.remember(memory, covariance, at)
        except (AttributeError, RuntimeError) as error:
            if rule.uses_output_gradients:
                error.add_note("at.output_gradients may be None, and may grow with a head.")
            raise
        _require(
            _equal(given, before),
            "remember edits its arguments. Return new tensors and dicts instead.",
        )
        _require(
            _equal(rule.remember(memory, covariance, at), grown),
            "remember gives another result when it is called again. It must not keep state or "
            "draw from a global random generator.",
        )
        memory, before = grown, copy.deepcopy(grown)
        constraint = rule.constrain(memory)
        _require(_equal(memory, before), "constrain edits the memory. Work on a copy.")
        _require(
            bool(constraint.strengths.any() or constraint.pairs.any()),
            "the constraint protects no direction. Check remember's basis and the strengths.",
        )
        if at.output_gradients is not None and constraint.outputs is not None:
            _require(
                len(constraint.outputs) == at.output_gradients.size,
                "the constraint's outputs should have one row for each of the layer's outputs.",
            )
        if not task:
            strongest = covariance.spectrum().vectors[:, 0]
        _require(
            float((strongest @ memory["basis"]).norm()) > 0.5,
            "the basis lacks the first task's strongest direction. Keep what the memory holds.",
        )


def _check_training(build: Callable[[nn.Module], Projector]) -> None:
    """Check three tasks of training, with a save and a load before the last one."""
    torch.default_generator.manual_seed(0)
    projector, tasks = build(_Network().double()), [_random_task() for _ in range(_TASKS)]
    keys = list(projector.model.state_dict())
    for label in range(_TASKS - 1):
        _learn(projector, label, tasks[label])
    _require(
        list(projector.model.state_dict()) == keys,
        "the model has other parameters after remember. Add them with task.add_parameter.",
    )

    file = io.BytesIO()
    torch.save(projector.state_dict(), file)
    resumed = build(copy.deepcopy(projector.model))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in (projector, resumed):
        _learn(each, _TASKS - 1, tasks[-1])
    for label, ((inputs, _), *_) in enumerate(tasks):
        output, resumed_output = (_predict(each, inputs, label) for each in (projector, resumed))
        _require(
            torch.allclose(output, resumed_output, rtol=0, atol=1e-8),
            "training goes differently after saving and loading the state. Return all that must "
            "outlast a task from remember, and keep nothing in the object's attributes.",
        )
        _require(
            torch.allclose(projector.export(label).eval()(inputs, label), output, atol=1e-8),
            "export gives other outputs than projector.task. If folded is true, as_task must put "
            "its change into the values of the model's own parameters.",
        )


def _learn(projector: Projector, label: int, batches: list[_Batch]) -> None:
    """Train and remember one task, and check what must hold along the way."""
    torch.default_generator.manual_seed(label)
    model = projector.model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    calls: dict[str, Any] = {"forward": lambda batch: model(batch[0], label)}

    def train() -> None:
        model.train()
        for batch in batches:
            optimizer.zero_grad()
            with projector.task(label, batch, **calls):
                output = model(batch[0], label)
                loss = nn.functional.cross_entropy(output, batch[1])
                penalty = projector.penalty(batch, output, **calls)
                _require(
                    penalty.requires_grad or not penalty,
                    "the penalty has no gradient. Do not detach it, or compute it under no_grad.",
                )
                (loss + penalty).backward()
            optimizer.step()

    projector.attach(optimizer)
    layers = find_layers(model)
    before = {name: layer.join(layer.parameters).detach().clone() for name, layer in layers.items()}
    projector.begin_task(batches, **calls)
    train()
    for name, (constraint,) in core_of(projector).protection.constraints.items():
        change = layers[name].join(layers[name].parameters).detach() - before[name]
        _require(
            float((change @ constraint.hard_part().basis).norm()) < 1e-9,
            f"layer {name!r} moved along protected directions. Only end_task may change "
            "protected weights, and around_step must restore them exactly.",
        )

    projector.end_task(batches, train=train, **calls)
    before_failure = copy.deepcopy([projector.state_dict(), model.state_dict()])
    with suppress(NumericalError):
        projector.remember([(inputs * torch.nan, y) for inputs, y in batches], **calls)
    _require(
        _equal([projector.state_dict(), model.state_dict()], before_failure),
        "a remember that fails changes the state or the weights. Do not edit task.stored.",
    )
    projector.remember(batches, **calls)
    projector.detach()


class _Network(nn.Module):
    """A convolution, a norm layer, a linear layer with a bias, and a head for each task."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6)
        self.hidden = nn.Linear(54, 32)
        self.heads = nn.ModuleList(nn.Linear(32, 3) for _ in range(_TASKS))

    def forward(self, inputs: Tensor, task: int) -> Tensor:
        features = self.norm(self.conv(inputs)).tanh().flatten(1)
        return self.heads[task](self.hidden(features).tanh())


def _random_task() -> list[_Batch]:
    """Return batches whose inputs span few directions, so that no layer fills up."""
    patterns = torch.randn(2, 4, 5, 5).double()
    return [
        (torch.tensordot(torch.randn(8, 2).double(), patterns, 1), torch.randint(3, (8,)))
        for _ in range(3)
    ]


@torch.no_grad()
def _predict(projector: Projector, inputs: Tensor, label: int) -> Tensor:
    with projector.task(label):
        return projector.model.eval()(inputs, label)


def _equal(first: Any, second: Any) -> bool:
    return map_tensors(Tensor.tolist, first) == map_tensors(Tensor.tolist, second)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)
