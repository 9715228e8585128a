"""A loop with only ``attach`` and ``remember`` runs the whole method, or is refused."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adam

from avalanche_sd import InputError, ProjectionWarning, Projector, SpaceDecoupling
from helpers import assert_equal_weights, loss_on, random_task, small_mlp, train, weights

with_and_without_sd = pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])


def plain_step(optimizer, loss):
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()


def scaled_step(optimizer, loss):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer.zero_grad()
    scaler.scale(loss()).backward()
    scaler.step(optimizer)


def closure_step(optimizer, loss):
    def closure():
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    optimizer.step(closure)


@with_and_without_sd
@pytest.mark.parametrize(
    ("step", "make"),
    [
        (plain_step, lambda parameters: Adam(parameters, 0.02)),
        (scaled_step, lambda parameters: Adam(parameters, 0.02, fused=True)),
        (closure_step, lambda parameters: LBFGS(parameters, 0.1, max_iter=3)),
    ],
    ids=["plain", "scaled", "closure"],
)
def test_the_step_adds_the_norm_penalty_that_the_loop_leaves_out(step, make, decoupling):
    start, tasks = small_mlp().insert(1, nn.LayerNorm(48)), [random_task(), random_task()]

    def trained(adds, **settings):
        model = copy.deepcopy(start)
        projector = Projector(model, "adam-nscl", decoupling=decoupling, **settings)
        projector.remember(tasks[:1])
        projector.attach(optimizer := make(model.parameters()))
        for _ in range(4):
            step(optimizer, lambda: loss_on(model, tasks[1]) + (projector.penalty() if adds else 0))
        return model

    short = trained(adds=False)
    assert_equal_weights(short, trained(adds=True))
    assert not torch.equal(short[1].weight, trained(adds=False, norm_penalty=0)[1].weight)


@with_and_without_sd
@pytest.mark.parametrize("method", ["trgp", "adns"])
def test_a_second_task_without_begin_task_is_refused_before_its_first_step(method, decoupling):
    model = small_mlp()
    projector, optimizer = Projector(model, method, decoupling=decoupling), SGD(model.parameters())
    projector.attach(optimizer)
    train(model, optimizer, random_task(), steps=2)
    projector.remember([random_task()])
    before = weights(model)
    for _ in range(2):
        with pytest.raises(InputError, match=r"projector\.begin_task\(.*only a part of the method"):
            train(model, optimizer, random_task(), steps=1)
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)


@pytest.mark.parametrize(("method", "call"), [("trgp", "task"), ("adns", "penalty")])
def test_a_begun_task_needs_its_other_calls(method, call):
    model = small_mlp()
    projector, optimizer = Projector(model, method), SGD(model.parameters())
    projector.remember([random_task()])
    projector.attach(optimizer)
    projector.begin_task([random_task()])
    with pytest.raises(InputError, match=rf"projector\.{call}\("):
        train(model, optimizer, random_task(), steps=1)


@pytest.mark.parametrize("method", ["trgp", "adns"])
def test_only_one_fine_tuning_may_go_by_projection_alone(method):
    model = small_mlp()
    projector = Projector(model, method)
    projector.remember([random_task(4)])
    projector.attach(optimizer := SGD(model.parameters()))
    with pytest.warns(ProjectionWarning, match="by projection alone") as given:
        train(model, optimizer, random_task(), steps=3)
    assert len(given) == 1
    projector.remember([random_task(4)])
    projector.attach(optimizer := SGD(model.parameters()))
    with pytest.raises(InputError, match="begin_task"):
        train(model, optimizer, random_task(), steps=1)


def test_a_step_as_another_task_than_the_begun_one_is_refused():
    model = small_mlp()
    projector, optimizer = Projector(model, "trgp"), SGD(model.parameters())
    projector.remember([random_task()])
    projector.attach(optimizer)
    projector.begin_task([random_task()])
    with projector.task(0), pytest.raises(InputError, match="with the label of begin_task"):
        train(model, optimizer, random_task(), steps=1)
