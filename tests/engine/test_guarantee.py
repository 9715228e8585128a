"""Remembered outputs stay as they are, on any model, while new data is learned."""

import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch.optim import SGD, AdamW

from avalanche_sd import Projector
from avalanche_sd.utils.nested import map_tensors
from tests.support.algebra import convolutions
from tests.support.training import EXACT, relative_change
from tests.support.zoo import REAL, TOYS, ZOO, run

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*will not learn"),
    pytest.mark.filterwarnings("ignore:These layers are full"),
]


def outputs_of(model, inputs):
    with torch.no_grad():
        return run(model.eval(), inputs)


def fine_tune(model, optimizer, inputs, steps):
    """Towards other outputs of the same size. Returns the share of the loss that is left."""
    start = outputs_of(model, inputs)
    target = start + 0.3 * start.std() * torch.randn_like(start)
    for _ in range(steps):
        optimizer.zero_grad()
        ((run(model.train(), inputs) - target).square().mean() / start.var()).backward()
        optimizer.step()
    return float((outputs_of(model, inputs) - target).norm() / (start - target).norm()) ** 2


def protect_and_train(name, device, make_optimizer, steps):
    model = ZOO[name].build().to(device)
    old, new = (map_tensors(lambda x: x.to(device), ZOO[name].inputs()) for _ in range(2))
    optimizer, projector = make_optimizer(model.parameters()), Projector(model, **EXACT)
    projector.attach(optimizer)
    if "lora" not in name:  # so that momentum and running statistics are under way
        fine_tune(model, optimizer, old, steps=3)
    projector.remember([old])
    before = outputs_of(model, old)
    left = fine_tune(model, optimizer, new, steps)
    assert relative_change(outputs_of(model, old), before) < 1e-4
    return left


@pytest.mark.parametrize("name", TOYS)
def test_adamw_with_large_steps(name, device):
    assert protect_and_train(name, device, lambda p: AdamW(p, 1e-2, weight_decay=0.1), 100) < 0.2


@pytest.mark.parametrize("name", ["batch norm", "attention"])
def test_a_thousand_steps_of_adamw(name, device):
    assert protect_and_train(name, device, lambda p: AdamW(p, 2e-3, weight_decay=0.1), 1000) < 0.2


@pytest.mark.parametrize("name", TOYS)
def test_plain_sgd(name, device):
    assert protect_and_train(name, device, lambda p: SGD(p, 0.05), 20) < 0.98


@pytest.mark.parametrize("name", REAL)
def test_real_classes(name, device):
    steps, rate = (15, 1e-4) if name == "torchvision resnet" else (40, 2e-3)
    assert protect_and_train(name, device, lambda p: AdamW(p, rate), steps) < 0.95


def test_a_thousand_steps_of_a_language_model(device):
    assert protect_and_train("gpt2", device, lambda p: AdamW(p, 1e-3), 1000) < 0.9


def test_a_thousand_steps_that_pull_against_what_is_remembered(device):
    model, old = TOYS["any rank"].build().to(device), TOYS["any rank"].inputs().to(device)
    optimizer, projector = SGD(model.parameters(), lr=0.1), Projector(model, **EXACT)
    projector.remember([old])
    projector.attach(optimizer)
    before = outputs_of(model, old)
    assert fine_tune(model, optimizer, old, 1000) == pytest.approx(1, abs=1e-3)
    assert relative_change(outputs_of(model, old), before) < 1e-4


def test_the_rounding_of_small_steady_steps_does_not_add_up(device):
    layer, old = nn.Linear(64, 64).to(device), torch.randn(8, 64, device=device)
    optimizer, projector = AdamW(layer.parameters(), 1e-4), Projector(layer, **EXACT)
    projector.remember([old])
    projector.attach(optimizer)
    before, weight = outputs_of(layer, old), layer.weight.detach().clone()
    (0 * layer(old)).sum().backward()  # only weight decay is left, as at a minimum
    for _ in range(1000):
        optimizer.step()
    assert relative_change(outputs_of(layer, old), before) < 1e-6
    assert relative_change(layer.weight, weight) > 5e-4


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=30)
@given(convolutions())
def test_any_convolution_learns_in_its_free_directions_alone(module):
    module, shape = module.float(), (2, module.in_channels, *(8, 7, 9)[: len(module.kernel_size)])
    old, new = torch.randn(shape), torch.randn(shape)
    old[:, ::2] = 2 * old[:, 1::2]  # which leaves half of each group's directions free
    optimizer, projector = AdamW(module.parameters(), 0.01), Projector(module, **EXACT)
    projector.remember([old])
    projector.attach(optimizer)
    before, weight = outputs_of(module, old), module.weight.detach().clone()
    for _ in range(10):
        optimizer.zero_grad()
        module(new).square().mean().backward()
        optimizer.step()
    assert relative_change(outputs_of(module, old), before) < 1e-4
    assert relative_change(module.weight, weight) > 1e-3


@pytest.mark.parametrize(
    "name", ["attention", "bare attention", "narrow keys", "transformer", "gpt2", "registered"]
)
def test_trgp_scales_these_layers_for_the_new_task_alone(name):
    model, old, new = ZOO[name].build().eval(), ZOO[name].inputs(), ZOO[name].inputs()
    optimizer = AdamW(model.parameters(), 0.01)
    projector = Projector(model, "trgp", trust=0.01, **EXACT)
    projector.remember([old])
    projector.attach(optimizer)
    before = outputs_of(model, old)
    projector.begin_task(
        [(new, None)], criterion=lambda output, _: run(lambda _: output, 0).sin().sum()
    )
    assert projector.trust_regions()[1] == dict.fromkeys(projector.dimensions(), [0])  # noqa: RUF024
    with projector.task(1):
        fine_tune(model, optimizer, new, 10)
        learned = outputs_of(model, new)
    projector.remember([new])
    assert relative_change(outputs_of(model, old), before) < 1e-4
    assert relative_change(outputs_of(projector.export(1), new), learned) < 1e-4
    assert relative_change(outputs_of(model, new), learned) > 1e-2


@pytest.mark.parametrize("method", ["gpm", "sgp", "trgp", "adam-nscl", "adns"])
@pytest.mark.parametrize("exponent", [-44, -30, 20, 37])
def test_bases_do_not_depend_on_the_scale(method, exponent):
    inputs = torch.randint(-3, 4, (30, 6)).float() @ torch.randint(-1, 2, (6, 12)).float()
    projectors = []
    for scale in (1.0, 2.0 ** round(exponent * 3.32 - 2)):
        projector = Projector(nn.Linear(12, 2, bias=False), method)
        projector.remember([inputs[:4] * scale])
        projector.remember([inputs[4:] * scale])
        projectors.append(projector.basis("") @ projector.basis("").T)
    torch.testing.assert_close(*projectors)
    assert projectors[0].trace() > 2


@pytest.mark.parametrize("method", ["gpm", "sgp", "trgp", "adam-nscl"])
@pytest.mark.parametrize("rows", [3, 30])
def test_all_zero_input_gives_an_empty_basis(method, rows):
    layer = nn.Linear(12, 2, bias=False)
    optimizer, projector = SGD(layer.parameters(), lr=0.03), Projector(layer, method)
    projector.remember([torch.zeros(rows, 12)])
    projector.attach(optimizer)
    assert projector.basis("").shape == (12, 0)
    assert fine_tune(layer, optimizer, torch.randn(4, 12), 20) < 0.5
