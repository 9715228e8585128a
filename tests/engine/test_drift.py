"""Changes from outside the attached steps are noticed, and training is never taken for one."""

import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from avalanche_sd import ProjectionWarning, Projector, SpaceDecoupling
from tests.support.training import random_task, relative_change, small_mlp, through_a_file, train
from tests.support.zoo import Lambda

SETTINGS = {
    "gpm": {},
    "gpm-sd": {"decoupling": SpaceDecoupling()},
    "soft": {"softness": 1e-4},
    "two-sided": {"softness": 1e-4, "two_sided": True},
    "sgp": {"method": "sgp"},
    "sgp-sd": {"method": "sgp", "decoupling": SpaceDecoupling()},
    "adam-nscl-sd": {"method": "adam-nscl", "decoupling": SpaceDecoupling()},
}
every_kind = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


def protected(settings):
    model = small_mlp()
    projector, optimizer = Projector(model, **settings), torch.optim.Adam(model.parameters(), 0.003)
    projector.attach(optimizer)
    projector.remember([random_task()])
    return model, optimizer, projector


@every_kind
@pytest.mark.parametrize("steps", [(0, 0), (20, 0), (20, 20)])
def test_one_write_is_noticed_whenever_it_happens(settings, steps):
    model, optimizer, projector = protected(settings)
    train(model, optimizer, random_task(), steps[0])
    model[2].weight.data += 0.05 * torch.randn(48, 48)  # `.data` hides it from the version counter
    train(model, optimizer, random_task(), steps[1])
    with pytest.warns(ProjectionWarning, match="^2 changed outside"):
        projector.detach()


@every_kind
def test_a_small_write_after_each_step_is_noticed(settings):
    model, optimizer, _ = protected(settings)
    optimizer.register_step_post_hook(lambda *_: model[0].weight.data.mul_(0.99))
    with pytest.warns(ProjectionWarning, match="^0 changed outside"):
        train(model, optimizer, random_task(), 100)


@every_kind
def test_training_and_a_rollback_are_no_drift(settings, recwarn):
    model, optimizer, projector = protected(settings)
    train(model, optimizer, random_task(), 10)
    best = copy.deepcopy(model.state_dict())
    x, y = random_task()
    projector.attach(optimizer := torch.optim.Adam(model.double().parameters(), 0.01))
    train(model, optimizer, (x.double(), y), 110)
    model.load_state_dict(best)
    projector.detach()
    assert not recwarn


@every_kind
@pytest.mark.parametrize("state_first", [False, True])
def test_a_write_after_loading_is_noticed_but_loading_is_not(settings, state_first):
    trained, _, saved = protected(settings)
    model, state = small_mlp(), through_a_file(saved.state_dict())
    projector = Projector(model, **settings)
    calls = [(model, trained.state_dict()), (projector, state)]
    for target, values in reversed(calls) if state_first else calls:
        target.load_state_dict(values)
    model[4].weight.data.neg_()
    with pytest.warns(ProjectionWarning, match="^4 changed outside"):
        projector.attach(torch.optim.SGD(model.parameters()))


def resumed_late_in_a_task(settings):
    """Also returns weights from early in that task. The steps after the stop are tiny."""
    trained, optimizer, saved = protected(settings)
    early = copy.deepcopy(trained.state_dict())
    train(trained, optimizer, random_task(), 60)
    model = small_mlp()
    projector = Projector(model, **settings)
    projector.load_state_dict(through_a_file(saved.state_dict()))
    model.load_state_dict(trained.state_dict())
    projector.attach(optimizer := torch.optim.SGD(model.parameters(), 1e-5))
    train(model, optimizer, random_task(), 2)
    return model, projector, early


@every_kind
def test_a_rollback_to_before_a_stop_is_no_drift_but_a_later_write_is(settings):
    model, projector, early = resumed_late_in_a_task(settings)
    model.load_state_dict(early)
    model[2].weight.data += 0.05 * torch.randn(48, 48)
    with pytest.warns(ProjectionWarning, match="^2 changed outside"):
        projector.detach()


@pytest.mark.parametrize(("kind", "later"), [("gpm", False), ("sgp", False), ("soft", True)])
def test_unrelated_weights_show_in_hard_directions_and_after_the_resumed_task(kind, later):
    model, projector, _ = resumed_late_in_a_task(SETTINGS[kind])
    if later:
        projector.remember([random_task()])
    model.load_state_dict({name: -value for name, value in model.state_dict().items()})
    with pytest.warns(ProjectionWarning, match="0, 2.* changed outside"):
        projector.detach()


class Tf32Convolutions(TorchFunctionMode):
    """Stands in for cuDNN, which by default rounds the operands to ten bits."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.conv2d and torch.backends.cudnn.conv.fp32_precision == "tf32":
            args = (args[0].half().float(), args[1].half().float(), *args[2:])
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])
def test_cudnns_tf32_does_not_reach_the_bases(decoupling):
    model, images = nn.Sequential(nn.Conv2d(2, 30, 3), nn.Conv2d(30, 3, 1)), torch.randn(9, 2, 6, 6)
    exact, rounded = (Projector(model, decoupling=decoupling, samples=None) for _ in range(2))
    model[0].requires_grad_(False)
    exact.remember([images])
    with Tf32Convolutions():
        rounded.remember([images])
        outputs = model(images)
    assert 1e-5 < relative_change(outputs, model(images).detach()) < 1e-2
    assert torch.equal(rounded.basis("1"), exact.basis("1"))
    assert torch.backends.cudnn.allow_tf32


def test_a_model_may_set_cudnns_flags_while_it_is_remembered():
    def forward(self, x):
        with torch.backends.cudnn.flags(enabled=False):
            return self.a(x)

    Projector(Lambda(forward, a=nn.Linear(24, 3))).remember([random_task()])
    assert torch.backends.cudnn.allow_tf32


@every_kind
def test_weights_may_be_loaded_in_parts_and_in_inference_mode(settings, recwarn):
    trained, _, saved = protected(settings)
    for in_parts in (False, True):
        model = small_mlp()
        projector = Projector(model, **settings)
        projector.load_state_dict(saved.state_dict())
        with torch.inference_mode():
            for own, source in zip(model, trained, strict=True) if in_parts else [(model, trained)]:
                own.load_state_dict(source.state_dict())
        projector.attach(optimizer := torch.optim.SGD(model.parameters()))
        train(model, optimizer, random_task(), 2)
        projector.detach()
    assert not recwarn


@every_kind
def test_a_head_may_grow_in_place_but_a_smaller_one_is_named(settings):
    model, optimizer, projector = protected(settings)
    train(model, optimizer, random_task(), 2)
    for parameter in model[4].parameters():
        parameter.data = torch.cat([parameter.data, parameter.data[:1]])
    optimizer.state.clear()
    train(model, optimizer, random_task(), 2)
    projector.detach()
    model[4] = nn.Linear(48, 2)
    with pytest.warns(ProjectionWarning, match="^4 changed outside"):
        projector.attach(torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize("way", ["copied", "bound late"])
def test_any_projector_with_a_state_attaches_a_forgotten_optimizer(way):
    model, _, projector = protected({})
    if way == "copied":
        model, projector = copy.deepcopy((model, projector))
    else:
        state, model, projector = projector.state_dict(), copy.deepcopy(model), Projector(None)
        projector.load_state_dict(state)
        projector.model = model
    with pytest.warns(ProjectionWarning, match="has been attached"):
        train(model, torch.optim.SGD(model.parameters()), random_task(), 1)
