"""A loop with only ``attach`` and ``remember`` runs the whole method, or is refused."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adam

from avalanche_sd import InputError, Projector, SpaceDecoupling
from tests.support.training import (
    assert_equal_weights,
    loss_on,
    random_task,
    small_mlp,
    train,
    weights,
)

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
def test_even_one_step_of_fine_tuning_is_refused_unless_the_part_is_turned_off(method):
    model, off = small_mlp(), {"trgp": {"trusted_tasks": 0}, "adns": {"distillation": 0}}[method]
    for settings in ({}, off):
        projector = Projector(model, method, **settings)
        projector.remember([random_task(4)])
        projector.attach(optimizer := SGD(model.parameters()))
        with nullcontext() if settings else pytest.raises(InputError, match="begin_task"):
            train(model, optimizer, random_task(), steps=1)


@pytest.mark.parametrize("method", ["trgp", "adns", "adam-nscl"])
def test_a_step_without_gradients_does_nothing(method):
    model = small_mlp().insert(1, nn.BatchNorm1d(48))
    projector, optimizer = Projector(model, method), SGD(model.parameters(), 0.1)
    projector.remember([random_task(4)])
    model[1].weight.data += method != "trgp"  # so that the EWC penalty has a gradient
    projector.attach(optimizer)
    projector.begin_task([random_task()])
    before = weights(model)
    optimizer.zero_grad()
    optimizer.step()
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)


def test_a_refused_closure_is_refused_every_time():
    model, task = small_mlp(), random_task()
    projector, optimizer = Projector(model, "trgp"), LBFGS(model.parameters())
    projector.remember([random_task(4)])
    projector.attach(optimizer)
    projector.begin_task([task])
    for _ in range(3):
        with pytest.raises(InputError, match="went without"):
            optimizer.step(lambda: (loss := loss_on(model, task)).backward() or loss)


def looks_first(projector, x, y):
    with projector.task(1):
        projector.model(x)
    return loss_on(projector.model, (x, y))


def logs_the_penalty(projector, x, y):
    projector.penalty(x, projector.model(x)).item()
    return loss_on(projector.model, (x, y))


def forgets_the_calls(projector, x, y):
    return loss_on(projector.model, (x, y))


@with_and_without_sd
@pytest.mark.parametrize("right_steps", [0, 3])
@pytest.mark.parametrize(
    ("method", "wrong"),
    [
        ("trgp", looks_first),
        ("trgp", forgets_the_calls),
        ("adns", logs_the_penalty),
        ("adns", forgets_the_calls),
    ],
)
def test_the_very_step_that_leaves_out_a_part_is_refused(method, wrong, right_steps, decoupling):
    model, (x, y) = small_mlp(), random_task()
    settings = {"trust": 0} if method == "trgp" else {}
    projector = Projector(model, method, decoupling=decoupling, **settings)
    projector.remember([random_task()])
    projector.attach(optimizer := SGD(model.parameters(), 0.1))
    projector.begin_task([(x, y)])

    def right():
        with projector.task(1):
            return loss_on(model, (x, y)) + projector.penalty(x, model(x))

    for _ in range(right_steps):
        plain_step(optimizer, right)
    before = weights(model)
    with pytest.raises(InputError, match="this step went without"):
        plain_step(optimizer, lambda: wrong(projector, x, y))
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)
    plain_step(optimizer, right)


@pytest.mark.parametrize("adds_in", [(), (0, 1, 2), (1,)])
def test_the_norm_penalty_acts_once_in_each_step_whether_it_is_logged_or_added(adds_in):
    start, tasks = small_mlp().insert(1, nn.LayerNorm(48)), [random_task(), random_task()]

    def trained(calls):
        model = copy.deepcopy(start)
        projector = Projector(model, "adam-nscl")
        projector.remember(tasks[:1])
        projector.attach(optimizer := Adam(model.parameters(), 0.02))
        for step in range(3):
            penalty = projector.penalty() if calls else torch.zeros(())
            term = penalty if step in adds_in else penalty.item()
            plain_step(optimizer, lambda term=term: loss_on(model, tasks[1]) + term)
        return model

    assert_equal_weights(trained(calls=True), trained(calls=False))


def test_two_optimizers_may_step_on_one_backward_pass_and_a_step_may_rehearse():
    model, task = small_mlp(), random_task()
    projector = Projector(model, "trgp", trust=0)
    projector.remember([random_task()])
    for optimizer in (optimizers := [SGD(part.parameters()) for part in (model[:2], model[2:])]):
        projector.attach(optimizer)
    projector.begin_task([task])
    for label in (1, 0, 1):
        model.zero_grad()
        before = weights(model)
        with projector.task(label):
            loss_on(model, task).backward()
        for optimizer in optimizers:
            optimizer.step()
        assert not torch.equal(model[4].weight, before["4.weight"])


def test_a_step_as_another_task_than_the_begun_one_is_refused():
    model = small_mlp()
    projector, optimizer = Projector(model, "trgp"), SGD(model.parameters())
    projector.remember([random_task()])
    projector.attach(optimizer)
    projector.begin_task([random_task()])
    with projector.task(0), pytest.raises(InputError, match="with the label of begin_task"):
        train(model, optimizer, random_task(), steps=1)
