"""One object owns all that a projector puts on a model, an optimizer or a strategy."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.swa_utils import AveragedModel

from avalanche_sd import InputError, MixedPrecision, Projector, SpaceDecoupling
from avalanche_sd.methods import METHODS, Extension
from avalanche_sd.models import MLP
from avalanche_sd.streams import permuted_digits
from tests.support import ROOT
from tests.support.combinations import in_pairs
from tests.support.training import (
    assert_equal_weights,
    build,
    learn,
    loss_on,
    predict,
    random_task,
    relative_change,
    small_mlp,
    strategy_named,
    traces,
    train,
)

SETTINGS = {"trgp": {"trust": 0.0}, "adns": {"head_epochs": 1}}
PHASES = ["attached", "loaded", "begun", "stepped", "ended", "remembered"]
every_method = pytest.mark.parametrize("method", METHODS)
with_and_without_sd = pytest.mark.parametrize("sd", [None, SpaceDecoupling()], ids=["", "sd"])


def network():
    return small_mlp().insert(1, nn.BatchNorm1d(48))


def step(projector, optimizer, task, label=1):
    optimizer.zero_grad()
    with projector.task(label):
        output = projector.model.train()(task[0])
    loss = nn.functional.cross_entropy(output, task[1]) + projector.penalty(task[0], output)
    projector.step(optimizer, loss)


def in_phase(phase, model, optimizer, method, sd, task, extensions=()):
    """Returns a projector whose second task has come so far."""
    projector = Projector(
        model, method, decoupling=sd, extensions=extensions, **SETTINGS.get(method, {})
    )
    learn(projector, optimizer, [[random_task()]])
    calls = [
        lambda: None,
        lambda: projector.load_state_dict(projector.state_dict()),
        lambda: projector.begin_task([task]),
        lambda: step(projector, optimizer, task),
        lambda: projector.end_task([task]),
        lambda: projector.remember([task]),
    ]
    for call in calls[: PHASES.index(phase) + 1]:
        call()
    return projector


def outputs(projector, inputs, label):
    with projector.task(label):
        return predict(projector.model, inputs)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@in_pairs(method=METHODS, phase=PHASES, sd=[None, SpaceDecoupling()])
def test_detach_and_export_leave_nothing_and_keep_the_outputs(method, phase, sd):
    model, task, label = network(), random_task(), int(PHASES.index(phase) > 1)
    clean = traces(model, optimizer := SGD(model.parameters(), 0.1))
    projector = in_phase(phase, model, optimizer, method, sd, task)
    expected = outputs(projector, task[0], label)
    assert traces(model, optimizer) != clean

    exported = projector.export(label)
    assert traces(exported) == traces(network())
    assert b"avalanche_sd" not in pickle.dumps(exported)
    (fresh := network()).load_state_dict(exported.state_dict())
    for plain in (fresh, torch.jit.script(exported)):
        torch.testing.assert_close(predict(plain, task[0]), expected)

    projector.detach()
    assert traces(model, optimizer) == clean
    torch.testing.assert_close(outputs(projector, task[0], label), expected)
    torch.testing.assert_close(predict(projector.export(label), task[0]), expected)
    assert traces(model, optimizer) == clean


@with_and_without_sd
@every_method
def test_a_task_that_was_detached_goes_on_and_ends_as_an_unbroken_one(method, sd):
    start, task, ends = network(), random_task(), []
    for detaches in (False, True):
        torch.manual_seed(0)
        optimizer = SGD((model := copy.deepcopy(start)).parameters(), 0.1)
        projector = in_phase("stepped", model, optimizer, method, sd, task)
        if detaches:
            projector.detach()
            projector.attach(optimizer)
        step(projector, optimizer, task)
        if detaches:
            projector.detach()
        projector.end_task([task])
        projector.remember([task])
        ends.append(projector.export(1).state_dict())
    torch.testing.assert_close(*ends)
    assert traces(model) == traces(start)


class Shift(Extension):
    """Uses both ways in which an extension keeps hooks."""

    def begin_task(self, task):
        module, shift = task.layers["0"].module, task.add_parameter("0", "shift", torch.zeros(48))
        task.keep_hooks([module.register_forward_hook(lambda layer, _, out: out + layer.shift)])
        task.hooks["idle"] = [module.register_forward_pre_hook(lambda *_: None)]
        task.scratch["shift"] = shift


def test_an_extensions_hooks_come_off_with_detach_and_back_with_attach():
    model, task = network(), random_task()
    clean = traces(model, optimizer := SGD(model.parameters(), 1.0))
    projector = in_phase("stepped", model, optimizer, "gpm", None, task, [Shift()])
    expected = predict(model, task[0])
    projector.detach()
    assert traces(model, optimizer) == clean
    assert not torch.allclose(predict(model, task[0]), expected)
    projector.attach(optimizer)
    assert torch.equal(predict(model, task[0]), expected)


def test_an_export_that_would_lose_an_extensions_parameters_is_refused():
    model, task = network(), random_task()
    projector = in_phase(
        "stepped", model, SGD(model.parameters(), 1.0), "gpm", None, task, [Shift()]
    )
    with pytest.raises(InputError, match="Export it after remember"):
        projector.export(1)
    projector.remember([task])
    assert torch.equal(predict(projector.export(1), task[0]), predict(model, task[0]))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
@every_method
def test_a_copy_in_the_middle_of_a_task_goes_on_by_itself(method, clone):
    model, task = network(), random_task()
    first = in_phase("stepped", model, SGD(model.parameters(), 0.1), method, None, task)
    second = clone(first)
    for projector in (first, second):
        projector.attach(optimizer := SGD(projector.model.parameters(), 0.1))
        step(projector, optimizer, task)
        projector.end_task([task])
        projector.remember([task])
        projector.detach()
    assert_equal_weights(first.export(1), second.export(1))
    assert traces(second.model) == traces(network())


@every_method
def test_a_strategy_is_as_it_was_after_detach(method):
    model, stream = MLP(256, hidden=[16]), permuted_digits(2, validation=0.9).train_stream
    plugins, settings = [MixedPrecision()], SETTINGS.get(method, {})
    strategy = build(strategy_named(method), model, plugins=plugins, **settings)
    clean = traces(model, strategy.optimizer), set(vars(strategy))
    strategy.train(stream)
    strategy.projector.detach()
    assert traces(model, strategy.optimizer) == clean[0]
    assert not [name for name in set(vars(strategy)) - clean[1] if callable(vars(strategy)[name])]


@pytest.mark.filterwarnings("ignore:This projector takes the place")
@pytest.mark.parametrize("same_optimizer", [True, False])
@pytest.mark.parametrize("method", ["adam-nscl", "trgp", "inflora"])
def test_a_rerun_cell_trains_as_its_first_run_does(method, same_optimizer):
    start, old, new = network(), random_task(), random_task()

    def trained(runs):
        optimizer = Adam((model := copy.deepcopy(start)).parameters(), 0.01)
        for _ in range(runs):
            optimizer = optimizer if same_optimizer else Adam(model.parameters(), 0.01)
            projector = Projector(model, method, **SETTINGS.get(method, {}))
            gc.collect()  # nothing of the user's refers to the earlier projector
            projector.attach(optimizer)
            projector.remember([old])
            projector.begin_task([new])
        step(projector, optimizer, new)
        return model

    assert_equal_weights(trained(2), trained(1))


def protected(model, task):
    projector = Projector(model, threshold=1.0)
    projector.attach(optimizer := SGD([each for each in model.parameters() if each.requires_grad]))
    projector.remember([task])
    return projector, optimizer


def change_after_training(model, optimizer, task):
    before = predict(model, task[0])
    train(model, optimizer, random_task())
    return relative_change(predict(model, task[0]), before)


def test_models_that_share_a_frozen_encoder_keep_their_own_projectors():
    encoder, task = nn.Linear(24, 24).requires_grad_(False), random_task()
    pairs = [protected(nn.Sequential(encoder, small_mlp()), task) for _ in range(2)]
    for projector, optimizer in pairs:
        assert change_after_training(projector.model, optimizer, task) < 1e-5


def test_taking_over_warns_of_lost_tasks_and_is_undone_if_it_fails():
    model, task = small_mlp(), random_task()
    _, optimizer = protected(model, task)
    with pytest.warns(match="no longer protected"), pytest.raises(InputError, match="typo"):
        Projector(model, "inflora", adapt=["typo"]).begin_task([task])
    assert change_after_training(model, optimizer, task) < 1e-5


def test_detaching_inside_a_task_block_leaves_nothing():
    model, task = network(), random_task()
    clean = traces(model, optimizer := SGD(model.parameters(), 0.1))
    projector = in_phase("stepped", model, optimizer, "trgp", None, task)
    with projector.task(1):
        projector.detach()
        assert traces(model, optimizer) == clean
    assert traces(model, optimizer) == clean


def test_inflora_takes_the_best_weights_back_after_its_task_has_ended():
    model, task = network(), random_task()
    projector = in_phase("stepped", model, SGD(model.parameters(), 1.0), "inflora", None, task)
    best, expected = copy.deepcopy(model.state_dict()), predict(model, task[0])
    projector.end_task([task])
    model.load_state_dict(best)
    projector.remember([task])
    torch.testing.assert_close(predict(model, task[0]), expected)


def test_an_added_parameter_joins_only_one_optimizer():
    model = small_mlp()
    projector = Projector(model, "inflora")
    optimizers = [SGD([model[-1].weight]), SGD([model[-1].bias])]
    projector.begin_task([random_task()])
    for optimizer in optimizers:
        projector.attach(optimizer)
    listed = [each for optimizer in optimizers for each in optimizer.param_groups[0]["params"]]
    assert len(listed) == len(set(listed)) > 2


def test_projectors_of_separate_parts_share_an_optimizer():
    model, task = small_mlp(), random_task()
    optimizer, before = SGD(model.parameters(), 0.1), predict(model, task[0])
    for part, inputs in ((model[:2], task[0]), (model[2:], predict(model[:2], task[0]))):
        projector = Projector(part, threshold=1.0)
        projector.remember([inputs])
        projector.attach(optimizer)
    loss_on(model, random_task()).backward()
    optimizer.step()
    assert relative_change(predict(model, task[0]), before) < 1e-5


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("method", ["trgp", "inflora"])
def test_an_averaged_model_pairs_the_right_tensors(method, use_buffers):
    model, task = network(), random_task()
    average = AveragedModel(model, use_buffers=use_buffers)
    in_phase("stepped", model, SGD(model.parameters(), 0.1), method, None, task)
    average.update_parameters(model)
    assert len(list(model.parameters())) > len(list(average.parameters()))
    for name, tensor in average.module.state_dict().items():
        assert torch.equal(tensor, model.state_dict()[name])


@pytest.mark.parametrize("name", ["trgp", "inflora"])
def test_a_whole_model_that_a_release_pickled_within_a_task_opens(name):
    file = io.BytesIO((ROOT / f"tests/stored/format-2/model-{name}.pt").read_bytes())
    stored = torch.load(file, weights_only=False)  # it is our own file, and holds hooks
    torch.testing.assert_close(predict(stored["model"], stored["inputs"]), stored["outputs"])
    assert "0.weight" in stored["model"].state_dict()


def test_the_projector_shows_only_its_documented_members():
    text = (ROOT / "docs/api.rst").read_text().partition("autoclass:: Projector\n")[2]
    documented = text.partition(":members:")[2].partition("..")[0].replace(",", " ").split()
    assert {name for name in dir(Projector(small_mlp())) if name[0] != "_"} == set(documented)
