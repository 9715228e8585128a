"""DFGP's step, against the formulas of the paper written out with ``torch.func``."""

import copy

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.models import MTSimpleMLP
from avalanche.training import ICaRLLossPlugin, Replay
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, grad
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from avalanche_sd import (
    GPM,
    TRGP,
    FlatMinima,
    InputError,
    ProjectionPlugin,
    Projector,
    SpaceDecoupling,
)
from avalanche_sd.models import MLP
from avalanche_sd.streams import permuted_digits
from tests.support.algebra import randn, seeds
from tests.support.training import (
    EXACT,
    assert_equal_weights,
    assert_no_leak,
    build,
    predict,
    random_task,
    relative_change,
    small_mlp,
    step_for,
    weights,
)


def dfgp_gradient(model, x, y, settings):
    """Steps 1 to 4 of the method. It draws from the global generator as the extension does."""
    partners = torch.randperm(len(x))
    both = torch.full((len(x),), settings.concentration)
    gamma = torch.distributions.Beta(both, both).sample().to(x)

    def loss(values, gamma):
        mixed = (1 - gamma[:, None]) * x + gamma[:, None] * x[partners]
        clean, output = (functional_call(model, values, inputs) for inputs in (x, mixed))
        mean = gamma.mean().detach()
        mixup = mean * cross_entropy(output, y) + (1 - mean) * cross_entropy(output, y[partners])
        return cross_entropy(clean, y) + settings.mixup_weight * mixup

    values = {name: parameter.detach() for name, parameter in model.named_parameters()}
    slopes, slope = grad(loss, argnums=(0, 1))(values, gamma)
    norm = torch.cat([each.flatten() for each in slopes.values()]).norm()
    moved = {name: values[name] + settings.radius * slopes[name] / norm for name in values}
    if slope.any():
        gamma = (gamma + settings.mixup_radius * slope / slope.norm()).clamp(0, 1)
    return grad(loss)(moved, gamma)


def take_step(projector, optimizer, x, y, task=0):
    optimizer.zero_grad()
    with projector.task(task, batch=(x, y)):
        output = projector.model(x)
        (cross_entropy(output, y) + projector.penalty(x, output)).backward()
    optimizer.step()


def attached(model, method="gpm", extension=None, lr=0.1, **settings):
    projector = Projector(model, method, extensions=[extension or FlatMinima()], **settings)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    projector.attach(optimizer)
    return projector, optimizer


@given(
    seeds,
    st.sampled_from([0.0, 0.05, 0.5]),
    st.sampled_from([0.0, 0.1, 2.0]),
    st.sampled_from([0.0, 0.05, 3.0]),
    st.sampled_from(["gpm", "sgp"]),
    st.sampled_from([None, SpaceDecoupling()]),
)
def test_a_step_is_the_projected_gradient_at_the_perturbed_point(
    seed, radius, weight, mixup_radius, method, decoupling
):
    torch.manual_seed(seed)
    settings = FlatMinima(radius=radius, mixup_weight=weight, mixup_radius=mixup_radius)
    model, (x, y) = small_mlp(bias=False).double(), random_task()
    plain, old = Projector(copy.deepcopy(model), method, decoupling=decoupling), randn(6, 24)
    projector, optimizer = attached(model, method, settings, decoupling=decoupling)
    plain.remember([old]), projector.remember([old])
    before = weights(model)

    torch.manual_seed(seed)
    gradients = dfgp_gradient(model, x.double(), y, settings)
    torch.manual_seed(seed)
    take_step(projector, optimizer, x.double(), y)

    steps = step_for(plain, gradients)
    expected = {name: before[name] - 0.1 * steps[name] for name in before}
    torch.testing.assert_close(weights(model), expected, atol=1e-12, rtol=0)
    assert relative_change(steps["0.weight"], gradients["0.weight"]) > 0.01


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling(stability_zeta=0, plasticity_zeta=0)])
@pytest.mark.parametrize("kind", [GPM, TRGP])
def test_a_multi_head_strategy_moves_no_protected_direction(kind, decoupling, device):
    stream, model = permuted_digits(3, validation=0.9).train_stream, MTSimpleMLP(256, 64)
    options = {"extensions": [FlatMinima(radius=0.5)], "decoupling": decoupling, "threshold": 0.9}
    strategy = build(kind, model, device=device, **options)
    strategy.train(stream[:2])
    before, earlier = weights(model), copy.deepcopy(strategy.projector)
    strategy.train(stream[2])
    earlier.model.load_state_dict(model.state_dict(), strict=False)
    assert_no_leak(earlier, before)


def test_avalanche_takes_the_same_steps_as_the_plain_loop():
    experience, model = permuted_digits(1, validation=0.9).train_stream[0], MLP(256)
    twin, plain = copy.deepcopy(model), copy.deepcopy(model)

    class Reseed(SupervisedPlugin):
        def before_training_iteration(self, strategy, **kwargs):
            torch.manual_seed(0)

    extension = FlatMinima(radius=0.3, mixup_weight=1)
    build(GPM, model, extensions=[extension], plugins=[Reseed()]).train(experience, shuffle=False)
    build(GPM, plain).train(experience, shuffle=False)
    projector, optimizer = attached(twin, extension=extension)
    for x, y, _ in torch.utils.data.DataLoader(experience.dataset, 32):
        torch.manual_seed(0)
        take_step(projector, optimizer, x, y)
    assert_equal_weights(model, twin)
    assert relative_change(model.fc1.weight, plain.fc1.weight.detach()) > 1e-3


@pytest.mark.parametrize(("method", "tasks_at_once"), [("gpm", 3), ("trgp", 1)])
def test_examples_are_mixed_only_within_their_task(method, tasks_at_once):
    """Each example is an axis of its own, so a mixture shows what it is made of."""
    labels, seen = torch.arange(24) % 3, []
    data = TensorDataset(torch.eye(24), labels)
    data.targets = labels.tolist()
    stream = nc_benchmark(data, data, 3, task_labels=True, shuffle=False).train_stream
    model = MTSimpleMLP(24, 32)
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    plugin = ProjectionPlugin(method, extensions=["flat-minima"])
    build(Replay, model, mem_size=16, plugins=[plugin]).train(stream)

    mixed = [(x > 0, tasks) for x, tasks in seen if (x > 0).sum() > len(x)]
    assert set(torch.cat([tasks for _, tasks in mixed]).tolist()) == {0, 1, 2}
    assert max(len(tasks.unique()) for _, tasks in mixed) == tasks_at_once
    for parts, tasks in mixed:
        rows, examples = parts.nonzero().T
        assert torch.equal(labels[examples], tasks[rows])


def test_running_statistics_see_each_batch_once():
    model = nn.Sequential(nn.BatchNorm1d(24), nn.Linear(24, 3))
    x, y = random_task()
    take_step(*attached(model), x, y)
    assert model[0].num_batches_tracked == 1
    torch.testing.assert_close(model[0].running_mean, 0.1 * x.mean(0))


def test_autocast_sees_the_perturbed_weights():
    model, (x, y) = small_mlp(), random_task(64)
    steps = []
    for radius, autocast in [(1.0, False), (1.0, True), (0.0, False)]:
        twin = copy.deepcopy(model)
        with torch.autocast("cpu", enabled=autocast):
            take_step(*attached(twin, extension=FlatMinima(radius=radius, mixup_weight=0)), x, y)
        steps.append((twin[4].weight - model[4].weight).detach())
    assert relative_change(steps[1], steps[0]) < 0.1 < relative_change(steps[2], steps[0])


def test_the_optimizer_may_step_inside_the_block():
    model, (x, y) = small_mlp(), random_task()
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    take_step(*attached(twin), x, y)
    projector, optimizer = attached(model)
    torch.manual_seed(1)
    with projector.task(0, batch=(x, y)):
        projector.step(optimizer, cross_entropy(model(x), y) + projector.penalty())
    assert_equal_weights(model, twin)


def test_an_error_in_the_block_restores_the_weights_exactly():
    model, (x, y) = small_mlp(), random_task()
    twin, (projector, _) = copy.deepcopy(model), attached(model, **EXACT)
    with pytest.raises(ZeroDivisionError), projector.task(0, batch=(x, y)):  # noqa: PT012
        assert not torch.equal(predict(model, x), predict(twin, x))
        raise ZeroDivisionError
    assert_equal_weights(model, twin)


@pytest.mark.parametrize("then", ["evaluate", "load"])
def test_an_interrupted_strategy_keeps_no_perturbation(then):
    class Interrupt(SupervisedPlugin):
        def after_forward(self, strategy, **kwargs):
            raise KeyboardInterrupt

    benchmark, model = permuted_digits(1, validation=0.9), MLP(256)
    expected = copy.deepcopy(model) if then == "evaluate" else MLP(256)
    strategy = build(GPM, model, extensions=[FlatMinima()], plugins=[Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        strategy.train(benchmark.train_stream)
    if then == "load":
        model.load_state_dict(expected.state_dict())
    strategy.eval(benchmark.test_stream)
    assert_equal_weights(model, expected)


def test_a_loop_that_leaves_out_a_call_is_refused():
    model, (x, y) = small_mlp(), random_task()
    projector, optimizer = attached(model)
    with pytest.raises(InputError, match=r"FlatMinima must wrap.*batch=\(x, y\)"):
        projector.step(optimizer, cross_entropy(model(x), y))
    with pytest.raises(InputError, match=r"projector\.penalty"), projector.task(0, batch=(x, y)):
        cross_entropy(model(x), y).backward()


def test_tokens_cannot_be_mixed_but_the_weights_can_be_perturbed():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Flatten(), nn.Linear(32, 3))
    x, y = torch.randint(9, (8, 4)), torch.randint(3, (8,))
    with pytest.raises(InputError, match="mixup_weight=0"):
        take_step(*attached(copy.deepcopy(model)), x, y)
    before = cross_entropy(model(x), y)
    take_step(*attached(model, extension=FlatMinima(mixup_weight=0)), x, y)
    assert cross_entropy(model(x), y) < before


def test_a_criterion_whose_state_belongs_to_one_call_is_refused():
    model, loss = MLP(256), ICaRLLossPlugin()
    strategy = build(GPM, model, extensions=[FlatMinima()], plugins=[loss], criterion=loss)
    with pytest.raises(InputError, match="ICaRLLossPlugin is a plugin"):
        strategy.train(permuted_digits(1).train_stream)
