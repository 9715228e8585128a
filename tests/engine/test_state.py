import copy
from itertools import product

import pytest
import torch
from torch import nn
from torch.optim import SGD

from avalanche_sd import InputError, Projector, SpaceDecoupling
from avalanche_sd.methods import METHODS
from tests.support.algebra import decaying_rows
from tests.support.costs import bytes_held_by
from tests.support.training import (
    assert_equal_weights,
    random_task,
    small_mlp,
    through_a_file,
    train,
)


@pytest.fixture
def state():
    projector = Projector(small_mlp())
    projector.remember([random_task()])
    return projector.state_dict()


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])
def test_a_restored_projector_goes_on_as_the_original_does(decoupling, device):
    model = nn.Sequential(nn.BatchNorm1d(24), small_mlp()).to(device)
    tasks = [random_task(device=device) for _ in range(3)]
    original = Projector(model, samples=5, decoupling=decoupling)
    original.remember([tasks[0]])
    restored = Projector(copy.deepcopy(model), samples=5, decoupling=decoupling)
    restored.load_state_dict(through_a_file(original.state_dict()))

    for projector in (original, restored):
        optimizer = SGD(projector.model.parameters(), lr=0.1)
        projector.attach(optimizer)
        for task in tasks[1:]:
            train(projector.model, optimizer, task, steps=5)
            projector.remember([task])
    assert_equal_weights(original.model, restored.model)
    assert original.dimensions() == restored.dimensions()


def test_the_state_holds_no_example():
    layer, inputs = nn.Linear(24, 3, bias=False), torch.randn(8, 24)
    projector = Projector(layer, decoupling=SpaceDecoupling())
    projector.remember([inputs])
    (memory,) = projector.state_dict()["layers"][""]
    for rows in (memory["basis"].T, memory["ranking"]):
        assert nn.functional.cosine_similarity(rows[:, None], inputs, dim=2).abs().max() < 0.99


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.update(format=2), "Upgrade"),
        (lambda state: state.clear(), "no projector state"),
        (lambda state: state.update(method="gpm-sd"), "same method and decoupling"),
        (lambda state: state.pop("held"), "damaged"),
        (lambda state: state["layers"]["0"][0]["basis"].fill_(torch.nan), "damaged"),
        (lambda state: state["layers"].update(extra=state["layers"]["0"]), "the model lacks"),
        (lambda state: state["layers"].update({"2": state["layers"]["0"]}), "49 inputs"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_nothing_is_lost(state, spoil, message):
    projector = Projector(small_mlp())
    projector.remember([random_task()])
    before = projector.basis("0")
    spoil(state)
    with pytest.raises(InputError, match=message):
        projector.load_state_dict(state)
    assert torch.equal(projector.basis("0"), before)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore:These layers are full")
def test_a_loaded_state_grows_bit_for_bit_as_the_original_does(method):
    for size, rows in product((5, 37, 72), (4, 200)):
        layer, tasks = nn.Linear(size, 2, bias=False), [decaying_rows(rows, size).float()] * 2
        original, loaded = (Projector(layer, method, decoupling=SpaceDecoupling()) for _ in "ab")
        original.remember(tasks[:1])
        loaded.load_state_dict(through_a_file(original.state_dict()))
        for projector in (original, loaded):
            projector.remember([tasks[1] + 0.01 * tasks[1].roll(1, 1)])
        reloaded = Projector(layer, method, decoupling=SpaceDecoupling())
        reloaded.load_state_dict(original.state_dict())
        assert bytes_held_by(original) == bytes_held_by(reloaded)
        states = (projector.state_dict()["layers"] for projector in (original, loaded))
        torch.testing.assert_close(*states, atol=0, rtol=0)
