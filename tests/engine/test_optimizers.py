"""Whatever makes the step, next to none of it lies in a hard-protected space."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import LBFGS, SGD, Adafactor, Adagrad, Adam, AdamW, Muon, RMSprop

from avalanche_sd import InputError, ProjectionWarning, Projector, SpaceDecoupling
from tests.support.combinations import in_pairs
from tests.support.training import (
    EXACT,
    assert_equal_weights,
    assert_no_leak,
    loss_on,
    random_task,
    small_mlp,
    train,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*will not learn")


class Decaying(SGD):
    """It moves parameters that have no gradient, before and after its parent's step."""

    @torch.no_grad()
    def step(self, closure=None):
        self._decay()
        super().step(closure)
        self._decay()

    def _decay(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.mul_(0.99)


def by_kind(kind, parameters, **options):
    parameters = list(parameters)
    biases = {"params": [each for each in parameters if each.ndim == 1], "lr": 0.003}
    return kind([{"params": [each for each in parameters if each.ndim > 1]}, biases], **options)


OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.1),
    "fused sgd": partial(SGD, lr=0.1, fused=True),
    "foreach nesterov": partial(SGD, lr=0.03, momentum=0.9, nesterov=True, foreach=True),
    "fused momentum": partial(SGD, lr=0.03, momentum=0.9, weight_decay=0.01, fused=True),
    "decay": partial(SGD, lr=0.1, weight_decay=0.05),
    "amsgrad": partial(Adam, lr=0.01, amsgrad=True, weight_decay=0.01),
    "fused adam": partial(Adam, lr=0.01, fused=True),
    "fused adamw": partial(AdamW, lr=0.01, weight_decay=0.1, fused=True),
    "rmsprop": partial(RMSprop, lr=0.002, momentum=0.5),
    "adagrad": partial(Adagrad, lr=0.02),
    "adafactor": partial(Adafactor, lr=0.05),
    "sgd groups": partial(by_kind, SGD, lr=0.1),
    "adamw groups": partial(by_kind, AdamW, lr=0.01),
    "subclass": partial(Decaying, lr=0.1),
}


def normed_mlp():
    return nn.Sequential(nn.LayerNorm(24), *small_mlp())


def protected(make_optimizer, device="cpu"):
    model, old = normed_mlp().to(device), random_task(device=device)
    optimizer, projector = make_optimizer(model.parameters()), Projector(model, **EXACT)
    projector.attach(optimizer)
    train(model, optimizer, old, steps=5)
    projector.remember([old])
    return model, optimizer, projector


@in_pairs(name=OPTIMIZERS, clip=[None, clip_grad_norm_, clip_grad_value_], to_none=[False, True])
def test_no_leak_with_accumulation_and_clipping(name, clip, to_none, device):
    model, optimizer, projector = protected(OPTIMIZERS[name], device)
    before, parts = weights(model), [random_task(4, device=device) for _ in range(2)]
    first_loss = sum(loss_on(model, part) for part in parts)
    for _ in range(8):
        optimizer.zero_grad(set_to_none=to_none)
        for part in parts:
            loss_on(model, part).backward()
        if clip is not None:
            clip(model.parameters(), 0.1)
        optimizer.step()
    assert_no_leak(projector, before)
    assert sum(loss_on(model, part) for part in parts) < first_loss


def test_weights_and_biases_in_two_optimizers():
    model, optimizer, projector = protected(lambda p: Muon([x for x in p if x.ndim == 2], lr=0.01))
    other = AdamW([each for each in model.parameters() if each.ndim == 1], lr=0.01)
    projector.attach(other)
    before, new = weights(model), random_task()

    def step():
        model.zero_grad()
        loss_on(model, new).backward()
        optimizer.step()
        other.step()

    with pytest.warns(ProjectionWarning, match=r"bias of layer '\d' will not learn"):
        step()
    step()
    assert_no_leak(projector, before)


def test_the_history_of_lbfgs_moves_nothing_that_is_held():
    model = normed_mlp()
    optimizer, projector = LBFGS(model.parameters(), lr=0.1, max_iter=4), Projector(model, **EXACT)
    projector.attach(optimizer)

    def closure(task):
        optimizer.zero_grad()
        loss = loss_on(model, task)
        loss.backward()
        return loss

    old = random_task()
    optimizer.step(partial(closure, old))
    projector.remember([old])
    before = weights(model)
    optimizer.step(partial(closure, random_task()))
    assert_no_leak(projector, before)


def test_a_gradient_edited_unseen_after_project_gradients_is_still_projected():
    model, optimizer, projector = protected(OPTIMIZERS["sgd"])
    before = weights(model)
    loss_on(model, random_task()).backward()
    projector.project_gradients(optimizer)
    model[1].weight.grad.data.add_(model[1].weight.data)
    optimizer.step()
    assert_no_leak(projector, before)


@pytest.mark.parametrize("name", ["sgd", "decay", "fused adam", "subclass"])
@pytest.mark.parametrize("early", [False, True])
def test_a_soft_constraint_acts_once_through_accumulation_and_clipping(name, early):
    """All directions are held at half strength, so the step is half of a free twin's."""
    layer, parts = nn.Linear(6, 3, bias=False).double(), torch.randn(2, 20, 6).double()
    twin, start = copy.deepcopy(layer), layer.weight.detach().clone()
    half = SpaceDecoupling(plasticity_epsilon=1, plasticity_zeta=0.5, strength="constant")
    projector = Projector(layer, decoupling=half, **EXACT)
    projector.remember([parts[0]])
    for model in (layer, twin):
        optimizer = OPTIMIZERS[name](model.parameters())
        if model is layer:
            projector.attach(optimizer)
        for part in parts:
            model(part).sin().sum().backward()
            if early and model is layer:
                projector.project_gradients(optimizer)
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    tolerance = 0.02 if name == "subclass" else 1e-12  # its second decay meets another weight
    step, free_step = layer.weight - start, twin.weight - start
    assert (step - free_step / 2).norm() < tolerance * step.norm()


def test_after_project_gradients_clipping_measures_the_step():
    model, optimizer, projector = protected(partial(SGD, lr=1.0))
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer.zero_grad()
    loss_on(model, random_task()).backward()
    projector.project_gradients(optimizer)
    clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    step = nn.utils.parameters_to_vector(model.parameters()).detach() - before
    assert step.norm() == pytest.approx(0.01, rel=1e-3)


def test_an_optimizer_that_would_protect_nothing_is_refused():
    model = small_mlp()
    with pytest.raises(InputError, match="no parameter of the projector's model"):
        Projector(model).attach(SGD(copy.deepcopy(model).parameters()))
    with pytest.raises(InputError, match="step of list runs no hooks"):
        Projector(model).attach([])


def test_lookaheads_old_slow_weights_are_refused_and_new_ones_work():
    from timm.optim import Lookahead

    model, optimizer, projector = protected(lambda p: Lookahead(AdamW(p, 0.01), k=3))
    before = weights(model)
    with pytest.raises(InputError, match=r"Lookahead writes weights.*anew after each remember"):
        train(model, optimizer, random_task(), steps=3)
    projector.attach(optimizer := Lookahead(AdamW(model.parameters(), 0.01), k=3))
    train(model, optimizer, random_task(), steps=9)
    assert_no_leak(projector, before)


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])
@pytest.mark.parametrize("origin", ["remembered", "loaded"])
@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_that_was_not_attached_steps_as_if_it_were(fused, origin, decoupling):
    model, old, new = small_mlp(), random_task(), random_task()
    twin = copy.deepcopy(model)
    careful, forgetful = (Projector(each, decoupling=decoupling) for each in (twin, model))
    careful.remember([old])
    if origin == "loaded":
        forgetful.load_state_dict(careful.state_dict())
    else:
        forgetful.remember([old])
    careful.attach(optimizer := AdamW(twin.parameters(), 0.01, fused=fused))
    train(twin, optimizer, new)
    with pytest.warns(ProjectionWarning, match="AdamW is stepping.*has been attached") as given:
        train(model, AdamW(model.parameters(), 0.01, fused=fused), new)
    assert len(given) == 1
    assert_equal_weights(model, twin)

    forgetful.detach()  # from here on the user has chosen to train freely
    plain = copy.deepcopy(model)
    for each in (model, plain):
        train(each, AdamW(each.parameters(), 0.01), new)
    assert_equal_weights(model, plain)


@pytest.mark.parametrize("method", ["gpm", "trgp"])
def test_one_lbfgs_learns_a_second_task(method):
    model = small_mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")
    projector = Projector(model, method, **EXACT, **({"trust": 0} if method == "trgp" else {}))
    projector.attach(optimizer)
    for label, task in enumerate([random_task(), random_task()]):

        def closure(label=label, task=task):
            optimizer.zero_grad()
            with projector.task(label):
                (loss := loss_on(model, task)).backward()
            return loss

        before = weights(model)
        projector.begin_task([task])
        for _ in range(10):
            optimizer.step(closure)
        assert closure() < 0.05
        if label:
            assert_no_leak(projector, before)
        projector.remember([task])


@pytest.mark.parametrize("bad", [torch.nan, 1e6])
def test_a_rollback_leaves_nothing_of_the_bad_steps(bad):
    model, optimizer, _ = protected(lambda p: torch.optim.SGD(p, 0.01, momentum=0.9))
    (x, y), saved = random_task(), copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, (x * bad, y), steps=1)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, (x, y), steps=1)
    torch.testing.assert_close(weights(model), dict(saved[0]), atol=0, rtol=0)


def test_an_optimizer_that_moves_the_weights_before_its_closure():
    class Probing(torch.optim.Optimizer):
        def step(self, closure):
            parameters = self.param_groups[0]["params"]
            for parameter in parameters:
                parameter.data.add_(0.1)
            closure()
            for parameter in parameters:
                parameter.data.sub_(0.1 + (0 if parameter.grad is None else 0.01 * parameter.grad))

    model, new = normed_mlp().double(), (torch.randn(8, 24).double(), torch.randint(3, (8,)))
    optimizer, projector = Probing(model.parameters(), {}), Projector(model, **EXACT)
    projector.remember([torch.randn(8, 24).double()])
    projector.attach(optimizer)
    before = weights(model)
    optimizer.step(lambda: loss_on(model, new).backward())
    assert_no_leak(projector, before)


def test_a_soft_constraint_stays_soft_when_the_bias_is_frozen():
    layer, inputs = nn.Linear(6, 3).double(), torch.randn(20, 6).double()
    half = SpaceDecoupling(plasticity_epsilon=1, plasticity_zeta=0.5, strength="constant")
    projector, optimizer = Projector(layer, decoupling=half, **EXACT), SGD([layer.weight], lr=1)
    projector.remember([inputs])
    projector.attach(optimizer)
    before, layer.weight.grad = layer.weight.detach().clone(), inputs[:3].clone()
    optimizer.step()
    torch.testing.assert_close(before - layer.weight, inputs[:3] / 2)
