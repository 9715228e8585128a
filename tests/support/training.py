"""Small models and tasks, the loops that train them, and checks of their weights."""

import io

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_sd import GPM, SGP, TRGP, AdamNSCL, AdNS, InfLoRA
from avalanche_sd.maths.precision import without_tf32
from avalanche_sd.utils.module_tree import unwrapped

EXACT = {"threshold": 1.0, "samples": None}


def relative_change(after, before):
    return float((after.detach() - before).norm() / before.norm())


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_equal_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


def traces(model, optimizer=None):
    """The names of all attributes and parameters, and the number of hooks of each kind."""

    def of(owner):
        own = vars(owner).items()
        return {key: len(value) if "hook" in key and value is not None else 0 for key, value in own}

    parts = [(of(module), list(module._parameters)) for module in model.modules()]
    if optimizer is None:
        return parts
    hooks = {key: count for key, count in of(optimizer).items() if "hook" in key}
    return parts, hooks, [len(group["params"]) for group in optimizer.param_groups]


def small_mlp(bias=True):
    return nn.Sequential(
        nn.Linear(24, 48, bias=bias),
        nn.ReLU(),
        nn.Linear(48, 48, bias=bias),
        nn.ReLU(),
        nn.Linear(48, 3, bias=bias),
    )


def random_task(count=8, shape=(24,), device="cpu"):
    return torch.randn(count, *shape).to(device), torch.randint(3, (count,)).to(device)


def loss_on(model, task):
    return nn.functional.cross_entropy(model(task[0]), task[1])


def train(model, optimizer, task, steps=30, through=None):
    """With a projector to step ``through``, it may take the fast path."""
    for _ in range(steps):
        model.train()
        optimizer.zero_grad()
        if through is None:
            loss_on(model, task).backward()
            optimizer.step()
        else:
            through.step(optimizer, loss_on(model, task))


def step_for(projector, gradients):
    """What a step of SGD with a rate of 1 subtracts from each parameter, given its gradient."""
    model, before = projector.model, weights(projector.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    projector.attach(optimizer)
    for name, gradient in gradients.items():
        model.get_parameter(name).grad = gradient.clone()
    optimizer.step()
    return {name: before[name] - model.get_parameter(name).detach() for name in gradients}


def learn(projector, optimizer, loaders, first=0, epochs=1):
    """The manual's plain loop, with all the calls that any method needs."""
    projector.attach(optimizer)
    for task, loader in enumerate(loaders, first):
        projector.begin_task(loader)
        projector.model.train()
        for _ in range(epochs):
            for x, y, *_ in loader:
                optimizer.zero_grad()
                with projector.task(task):
                    output = projector.model(x)
                loss = nn.functional.cross_entropy(output, y) + projector.penalty(x, output)
                projector.step(optimizer, loss)
        projector.end_task(loader)
        projector.remember(loader)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def predict(model, inputs):
    with torch.no_grad(), without_tf32():  # whose rounding would exceed any drift that is tested
        return model.eval()(inputs)


def strategy_named(method):
    return {kind.method: kind for kind in (GPM, SGP, TRGP, AdamNSCL, AdNS, InfLoRA)}[method]


def build(kind, model, optimizer=None, **options):
    """An Avalanche strategy that prints nothing."""
    options = {"train_mb_size": 32, "evaluator": None, "criterion": nn.CrossEntropyLoss()} | options
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    return kind(model=model, optimizer=optimizer, **options)


def train_without_ending(strategy, experience):
    """Stops after the last epoch, since remembering a large network takes longer than its steps."""

    class Stop(SupervisedPlugin):
        def after_training_exp(self, strategy, **kwargs):
            raise StopIteration

    strategy.plugins.insert(0, Stop())
    with pytest.raises(StopIteration):
        strategy.train(experience)


def assert_no_leak(projector, before):
    """Of each layer's change since ``before``, 1e-5 and rounding at most is protected."""
    now, layers = weights(unwrapped(projector.model)), projector.dimensions()
    for name in projector.state_dict()["held"]:
        assert torch.equal(now[name], before[name]), name
    moved = 0
    for name in layers:
        keys = [key for key in (f"{name}.weight", f"{name}.bias") if key in now]
        new, old = (
            torch.cat([state[key].reshape(len(state[key]), -1) for key in keys], 1).cpu().double()
            for state in (now, before)
        )
        leak = (new - old) @ projector.basis(name).cpu().double()
        assert leak.norm() <= 1e-5 * (new - old).norm() + torch.finfo().eps * old.norm(), name
        moved += (new - old).norm() / old.norm()
    assert moved > 1e-3
