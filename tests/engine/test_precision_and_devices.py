"""Mixed precision, compilation, checkpointing, memory formats and devices."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint

from avalanche_sd import InputError, Projector, SpaceDecoupling
from avalanche_sd.methods import METHODS
from tests.support.combinations import in_pairs
from tests.support.fake_device import FAKE, FakeDevice
from tests.support.training import (
    EXACT,
    assert_no_leak,
    learn,
    loss_on,
    predict,
    random_task,
    relative_change,
    small_mlp,
    train,
    weights,
)
from tests.support.zoo import Lambda, RunningMean

SHAPE = (8, 4, 4)
OPTIMIZERS = [lambda p: SGD(p, lr=0.1), lambda p: AdamW(p, lr=0.01, fused=True)]


def network():
    return nn.Sequential(
        nn.Conv2d(8, 16, 3),
        nn.BatchNorm2d(16),
        nn.Tanh(),
        nn.Flatten(),
        RunningMean(64),
        nn.Linear(64, 48, bias=False),
        nn.Tanh(),
        nn.Linear(48, 3),
    )


def tasks(count=2, device="cpu"):
    return [random_task(4, SHAPE, device) for _ in range(count)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("make", OPTIMIZERS)
def test_autocast_with_a_scaler_that_skips_steps(make, dtype, device):
    model, (old, new) = network().to(device), tasks(device=device)
    optimizer, projector = make(model.parameters()), Projector(model, **EXACT)
    projector.remember([old])
    projector.attach(optimizer)
    before, outputs = weights(model), predict(model, old[0])
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**22)
    for _ in range(30):
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype):  # around the step too, as careless loops have it
            scaler.scale(loss_on(model.train(), new)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale() < 2.0**22) == (dtype == torch.float16)
    assert_no_leak(projector, before)
    assert relative_change(predict(model, old[0]), outputs) < 1e-4


@contextmanager
def older_switch():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@contextmanager
def newer_switch():
    backend = torch.backends.mkldnn.matmul
    before, backend.fp32_precision = backend.fp32_precision, "bf16"
    try:
        yield
        assert backend.fp32_precision == "bf16"
    finally:
        backend.fp32_precision = before


@pytest.mark.parametrize("switch", [older_switch, newer_switch])
@pytest.mark.parametrize("make", OPTIMIZERS)
def test_fast_float32_products_do_not_reach_the_projection(make, switch, device):
    model = small_mlp().to(device)
    optimizer, projector = make(model.parameters()), Projector(model, **EXACT)
    projector.remember([random_task(20, device=device)])
    projector.attach(optimizer)
    before = weights(model)
    with switch():
        train(model, optimizer, random_task(device=device))
    assert_no_leak(projector, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_are_refused_unless_they_are_frozen(dtype):
    model, (x, y) = small_mlp(), random_task()
    projector, optimizer = Projector(model), torch.optim.SGD(model.parameters(), lr=0.1)
    projector.remember([x])
    projector.attach(optimizer)
    before = weights(model.to(dtype))
    with pytest.raises(InputError, match=r"'0' is stored in half precision.*autocast"):
        train(model, optimizer, (x.to(dtype), y))
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)

    projector = Projector(model := small_mlp().to(dtype))
    with pytest.raises(InputError, match="half precision"):
        projector.remember([x.to(dtype)])
    model.requires_grad_(False)
    projector.remember([x.to(dtype)])
    assert projector.tasks == 1


def compiled_in_place(model):
    model.compile(backend="aot_eager")
    return model


@pytest.mark.parametrize(
    ("compile", "method"),
    [(partial(torch.compile, backend="aot_eager"), "trgp"), (compiled_in_place, "gpm")],
)
def test_a_compiled_model_trains_like_a_plain_one(compile, method):
    plain, loaders = Lambda(lambda self, x: self.net(x), net=network()), [[t] for t in tasks(3)]
    twin, states = copy.deepcopy(plain), []
    torch.compiler.reset()
    for model in (plain, compile(twin)):
        projector = Projector(
            model, method, **EXACT, **({"trust": 0.0} if method == "trgp" else {})
        )
        learn(projector, SGD(model.parameters(), lr=0.1), loaders, epochs=3)
        states.append(projector.state_dict())
    torch.testing.assert_close(weights(twin), weights(plain), atol=1e-5, rtol=1e-4)
    assert plain.net[1].num_batches_tracked == 3
    assert states[1]["held"] == states[0]["held"]
    assert list(states[1]["layers"]) == ["net.0", "net.5", "net.7"]


def test_a_compiled_optimizer_step_is_projected():
    model = small_mlp()
    optimizer, projector = AdamW(model.parameters(), lr=0.01), Projector(model, **EXACT)
    projector.remember([random_task()])
    projector.attach(optimizer)
    before, step = weights(model), torch.compile(optimizer.step, backend="eager")
    for _ in range(3):
        optimizer.zero_grad()
        loss_on(model, random_task()).backward()
        step()
    assert_no_leak(projector, before)


@pytest.mark.parametrize(
    ("method", "reentrant"), [("gpm", True), *((method, False) for method in METHODS)]
)
def test_activation_checkpointing_changes_nothing(method, reentrant):
    def checkpointed(self, x):
        if not torch.is_grad_enabled():
            return self.net(x)
        return checkpoint(self.net[1:], self.net[0](x), use_reentrant=reentrant)

    net, data = nn.Sequential(*small_mlp(), nn.LayerNorm(3)), [random_task() for _ in range(3)]
    models = [Lambda(f, net=copy.deepcopy(net)) for f in (checkpointed, lambda s, x: s.net(x))]
    for model in models:
        optimizer, projector = SGD(model.parameters(), lr=0.01), Projector(model, method)
        projector.attach(optimizer)
        for task, batch in enumerate(data):
            projector.begin_task([batch])
            for _ in range(3):
                optimizer.zero_grad()
                with projector.task(task):
                    output = model(batch[0])
                    loss = nn.functional.cross_entropy(output, batch[1])
                    projector.step(optimizer, loss + projector.penalty(batch, output))
            projector.end_task([batch])
            projector.remember([batch])
    torch.testing.assert_close(*map(weights, models))


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_channels_last_weights_stay_so(make, device):
    model = network().to(device, memory_format=torch.channels_last)
    optimizer, projector = make(model.parameters()), Projector(model, **EXACT)
    old, new = ((x.to(memory_format=torch.channels_last), y) for x, y in tasks(device=device))
    projector.remember([old])
    projector.attach(optimizer)
    before, outputs = weights(model), predict(model, old[0])
    train(model, optimizer, new)
    assert_no_leak(projector, before)
    assert relative_change(predict(model, old[0]), outputs) < 1e-4
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_float64_keeps_outputs_to_its_own_precision(make, device):
    model, old, new = network().to(device).double(), *((x.double(), y) for x, y in tasks(2, device))
    optimizer, projector = make(model.parameters()), Projector(model, **EXACT)
    projector.remember([old])
    projector.attach(optimizer)
    outputs = predict(model, old[0])
    train(model, optimizer, new)
    assert relative_change(predict(model, old[0]), outputs) < 1e-12


def test_a_model_may_move_and_change_precision_while_attached(device):
    model, (old, new) = network(), tasks()
    optimizer, projector = SGD(model.parameters(), lr=0.1), Projector(model, **EXACT)
    projector.remember([old])
    projector.attach(optimizer)
    outputs = predict(model, old[0])
    for place, dtype in [("cpu", torch.float32), (device, torch.float64), ("cpu", torch.float32)]:
        train(model.to(place, dtype), optimizer, (new[0].to(place, dtype), new[1].to(place)), 5)
    assert relative_change(predict(model, old[0]), outputs) < 1e-4


def test_the_fake_device_catches_a_stray_tensor():
    with FakeDevice():
        there = torch.arange(4.0).to(FAKE)
        assert (there @ there).item() == 14
        with pytest.raises(RuntimeError, match="mixes devices"):
            there @ torch.ones(4)


@in_pairs(method=METHODS, decoupling=[None, SpaceDecoupling()], momentum=[0.0, 0.5])
@pytest.mark.filterwarnings("ignore:.* are not protected")
def test_another_device_gives_the_same_weights_and_takes_over_the_state(
    method, decoupling, momentum
):
    start, data = network().double(), [(x.double(), y) for x, y in tasks(3)]
    settings = {"decoupling": decoupling} | ({"trust": 0.0} if method == "trgp" else {})

    def weights_after(devices):
        model, state = copy.deepcopy(start), None
        for task, (device, batch) in enumerate(zip(devices, data, strict=True)):
            projector = Projector(model.to(device), method, **settings)
            if state is not None:
                projector.load_state_dict(state)
            optimizer = SGD(model.parameters(), lr=0.02, momentum=momentum)
            learn(projector, optimizer, [[[part.to(device) for part in batch]]], task, epochs=2)
            projector.detach()
            state = projector.state_dict()
        return weights(projector.export(2).to("cpu"))

    expected = weights_after(["cpu"] * 3)
    with FakeDevice():
        actual = weights_after(["cpu", FAKE, FAKE])
    torch.testing.assert_close(actual, expected)
