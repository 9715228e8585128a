"""Soft strengths over the whole spectrum, against the ridge formula, which needs no eigenvector."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from avalanche_sd import InputError, Projector, SpaceDecoupling
from avalanche_sd.engine.method import Position
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.methods import METHODS
from tests.support.algebra import decaying_rows, removed_by, seeds
from tests.support.training import step_for, through_a_file

SIZE = 12


def kept_by_ridge(tasks, softness):
    total = sum(rows.T @ rows / rows.square().sum() for rows in tasks)
    return softness * torch.linalg.inv(total + softness * torch.eye(len(total)).to(total))


@pytest.mark.parametrize("name", ["gpm", "trgp"])
@given(
    seeds, st.sampled_from([1e-4, 0.005, 3]), st.lists(st.integers(1, 30), min_size=1, max_size=4)
)
def test_the_operator_is_the_ridge_inverse_whatever_the_threshold(name, seed, softness, lengths):
    torch.manual_seed(seed)
    tasks = [decaying_rows(length, SIZE, 0.6) for length in lengths]
    method = METHODS[name](softness=softness, threshold=0.5)
    memory = method.empty(SIZE)
    for task, rows in enumerate(tasks):
        memory = method.remember(memory, Covariance.of(rows), Position("layer", task))
    kept = torch.eye(SIZE) - removed_by(method.constrain(memory))
    torch.testing.assert_close(kept, kept_by_ridge(tasks, softness))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_real_step_is_the_free_one_times_that_operator(kind, device):
    tasks, x = [torch.randn(5, SIZE).to(device) for _ in range(2)], torch.randn(3, SIZE).to(device)
    steps = []
    for remembered in (tasks, []):
        torch.manual_seed(0)
        model = nn.Linear(SIZE, 20, bias=False).to(device)
        optimizer, before = kind(model.parameters(), lr=0.1), model.weight.detach().clone()
        projector = Projector(model, softness=0.05)
        projector.attach(optimizer)
        for rows in remembered:
            projector.remember([rows])
        projector.step(optimizer, model(x).square().sum())
        steps.append(model.weight.detach() - before)
    torch.testing.assert_close(steps[0], steps[1] @ kept_by_ridge(tasks, 0.05))


@pytest.mark.parametrize(
    "settings",
    [{"softness": 1e-6}, {"threshold": 1.0, "decoupling": SpaceDecoupling(plasticity_epsilon=1)}],
    ids=["soft", "sd"],
)
def test_freezing_the_bias_does_not_weaken_soft_strengths(settings):
    layer, old, free = nn.Linear(SIZE, 5), torch.randn(3, SIZE), torch.randn(5, SIZE)
    projector = Projector(layer, **settings)
    projector.remember([old])
    layer.bias.requires_grad_(False)
    step = step_for(projector, {"weight": free})["weight"]
    assert (old @ step.T).norm() < 1e-3 * (old @ free.T).norm()
    assert step.norm() > free.norm() / 2


def trained(method="gpm", **settings):
    torch.manual_seed(0)
    projector = Projector(nn.Linear(SIZE, 3, bias=False), method, **settings)
    for _ in range(2):
        projector.remember([decaying_rows(30, SIZE, 0.6).float()])
    return projector


def test_trgps_own_spaces_still_follow_the_threshold():
    (soft,), (hard,) = (
        trained("trgp", threshold=0.8, softness=softness).state_dict()["layers"][""]
        for softness in (0.01, None)
    )
    assert soft["columns"] == hard["columns"]
    assert torch.equal(soft["basis"], hard["basis"])


def test_under_sd_only_the_kept_spaces_are_held_and_each_task_counts_once():
    projector = trained(softness=0.01, decoupling=SpaceDecoupling())
    spaces = projector.dimensions()[""]
    assert projector.basis("").shape[1] == spaces["I_hat"] + spaces["R_hat"] < SIZE
    assert projector.state_dict()["layers"][""][0]["ranking"].trace() == pytest.approx(2)


@pytest.mark.parametrize("method", ["gpm", "trgp"])
def test_the_state_loads_with_a_softness_and_names_the_lack_of_one(method):
    soft, hard = trained(method, softness=0.01), trained(method)
    restored = Projector(soft.model, method, softness=0.01)
    restored.load_state_dict(through_a_file(soft.state_dict()))
    assert torch.equal(restored.basis(""), soft.basis(""))
    for saver, loader in ((soft, hard), (hard, soft)):
        with pytest.raises(InputError, match=r"Only one .* has a softness"):
            loader.load_state_dict(saver.state_dict())


@pytest.mark.parametrize(
    ("method", "softness", "message"),
    [("sgp", 0.01, "softness: SGP has strengths of its own"), ("gpm", 0, "softness: .* than 0")],
)
def test_a_softness_that_cannot_work_is_refused(method, softness, message):
    with pytest.raises(InputError, match=message):
        Projector(None, method, softness=softness)
