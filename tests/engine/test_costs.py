"""What a step and the state cost, counted rather than timed."""

import warnings

import pytest
import torch
from avalanche.training import Naive
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from avalanche_sd import GPM, GPMSD, AdNS, Projector, SpaceDecoupling
from avalanche_sd.engine.batches.tagged import BatchTag, TaggedBatch, copy_to, tasks_in
from avalanche_sd.engine.enforcement import buckets, drift
from avalanche_sd.errors import ProjectionWarning
from avalanche_sd.experiments.checking.step_time import random_stream
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.linalg import SMALLEST_ON_DEVICE, computing_on
from avalanche_sd.methods import METHODS
from avalanche_sd.models import MLP, AlexNet, PreActResNet18, ReducedResNet18
from avalanche_sd.streams import TensorBatches, split_cifar100
from avalanche_sd.utils.nested import tensors_in
from benchmarks.speed.counting import count_step
from tests.support.data_copies import write_cifar_pickles
from tests.support.fake_device import FAKE, UPLOAD, FakeDevice, WaitCounter
from tests.support.training import (
    assert_no_leak,
    build,
    learn,
    loss_on,
    random_task,
    small_mlp,
    strategy_named,
    train,
    train_without_ending,
    weights,
)


@pytest.mark.filterwarnings("ignore:These layers are full")
@pytest.mark.parametrize("loader", [[TensorBatches()], []], ids=["tensors", "avalanche"])
@pytest.mark.parametrize("method", ["naive", *METHODS, "two-sided"])
def test_no_step_waits_for_the_device(method, loader, monkeypatch):
    monkeypatch.setattr(drift, "STEPS_BETWEEN_CHECKS", 3)
    kind = {"naive": Naive, "two-sided": GPM}.get(method) or strategy_named(method)
    options = {
        "trgp": {"trust": 0.0},
        "adns": {"head_epochs": 0},
        "two-sided": {"softness": 0.01, "two_sided": True},
    }.get(method, {})
    stream = random_stream((1, 4, 4), 10, tasks=2)
    with FakeDevice() as device:
        counter, model = WaitCounter(device), MLP(16, 5, hidden=(20,)).to(FAKE)
        strategy = build(kind, model, device=FAKE, plugins=[*loader, counter], **options)
        strategy.train_mb_size = 2
        strategy.train(stream)
        assert counter.waits == []
        assert counter.steps > 3  # past the drift check's turn
        strategy.loss.item()
        assert device.waits


NETWORKS = {
    "alexnet": lambda: AlexNet(tasks=2),
    "reduced": lambda: ReducedResNet18(tasks=2, classes=10, size=32, width=2),
    "preact": lambda: PreActResNet18(tasks=2, width=2),
}


@pytest.fixture(scope="module")
def cifar(tmp_path_factory):
    folder = write_cifar_pickles(tmp_path_factory.mktemp("data") / "cifar-100-python", (1, 1))
    with warnings.catch_warnings(action="ignore"):
        return split_cifar100(10, data=folder, validation=0, augment=True).train_stream[:2]


@pytest.mark.filterwarnings("ignore:These layers are full")
@pytest.mark.parametrize(
    ("network", "kind", "loader"),
    [(name, kind, "tensors") for name in NETWORKS for kind in (Naive, GPMSD)]
    + [("reduced", kind, "avalanche") for kind in (Naive, GPMSD, AdNS)],
)
def test_no_step_of_a_multi_head_network_waits(network, kind, loader, cifar):
    with FakeDevice() as device:
        counter, model = WaitCounter(device), NETWORKS[network]().to(FAKE)
        plugins = [TensorBatches(), counter] if loader == "tensors" else [counter]
        options = {Naive: {}, GPMSD: {"samples": 2}, AdNS: {"samples": 2, "head_epochs": 0}}[kind]
        strategy = build(kind, model, device=FAKE, train_mb_size=5, plugins=plugins, **options)
        strategy.train(cifar[0])
        train_without_ending(strategy, cifar[1])
    # Without any plugin of ours, the labels reach the device unseen, and are read back once a step.
    assert len(counter.waits) == (4 if (kind, loader) == (Naive, "avalanche") else 0)
    assert counter.steps == 2


def test_task_labels_that_have_changed_are_read_again():
    with FakeDevice() as device:
        labels = torch.ones(4, dtype=torch.long, device=FAKE)
        TaggedBatch([labels.float(), labels.clone(), labels], BatchTag(1))
        assert tasks_in(labels) == tasks_in(copy_to(labels, FAKE)) == [1]
        assert not device.waits
        assert tasks_in(labels - 1) == [0]
        labels[:2].zero_()
        assert tasks_in(labels) == tasks_in(copy_to(labels, FAKE)) == [0, 1]


def test_a_blocking_copy_to_the_device_counts_as_a_wait():
    with FakeDevice() as device:
        there = torch.ones(2).to(FAKE, non_blocking=True).copy_(torch.ones(2), non_blocking=True)
        assert not device.waits
        torch.ones(2).to(FAKE), there.copy_(torch.ones(2)), there[torch.tensor([0, 1])]
        assert device.waits == [UPLOAD] * 3


def test_a_change_between_steps_is_still_noticed_on_another_device(monkeypatch):
    monkeypatch.setattr(drift, "STEPS_BETWEEN_CHECKS", 3)
    with FakeDevice():
        model, task = small_mlp().to(FAKE), random_task(device=FAKE)
        optimizer, projector = torch.optim.SGD(model.parameters(), lr=0.01), Projector(model)
        projector.remember([task])
        projector.attach(optimizer)
        with torch.no_grad():
            model[0].weight.mul_(2)
        with pytest.warns(ProjectionWarning, match="changed outside"):
            train(model, optimizer, task, steps=6)


@pytest.mark.parametrize(("method", "limit"), [("gpm", 1.1), ("sgp", 1.1), ("trgp", 1.3)])
def test_projecting_wide_layers_adds_few_operations(method, limit):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(3)))
    optimizer, (old, new) = (
        torch.optim.SGD(model.parameters(), lr=0.01),
        (random_task(40, (512,)) for _ in range(2)),
    )
    with FlopCounterMode(display=False) as plain:
        train(model, optimizer, new, steps=1)
    projector = Projector(model, method, **({"trust": 0.0} if method == "trgp" else {}))
    projector.remember([old])
    projector.attach(optimizer)
    projector.begin_task([new])
    optimizer.zero_grad()
    with FlopCounterMode(display=False) as projected, projector.task(1):
        projector.step(optimizer, loss_on(model, new))
    assert 1 < projected.get_total_flops() / plain.get_total_flops() < limit


def test_a_nearly_full_layer_does_not_slow_down_others_of_its_shape():
    class Branches(nn.ModuleList):
        def forward(self, inputs):
            return self[0](inputs[:, 0]) + self[1](inputs[:, 1])

    model, old = Branches(nn.Linear(64, 8, bias=False) for _ in range(2)), torch.randn(99, 2, 64)
    old[:, 0, 4:] = old[:, 1, 60:] = 0  # 4 directions are protected in one, and 4 free in the other
    optimizer, projector = torch.optim.Adam(model.parameters()), Projector(model, threshold=1.0)
    projector.remember([old])
    projector.attach(optimizer)
    before = weights(model)
    model(torch.randn(5, 2, 64)).sum().backward()
    optimizer.step()
    with FlopCounterMode(display=False) as counter:
        optimizer.step()
    thin_product = 2 * 8 * 64 * 4  # the dense matrix would take 16 times as many operations
    assert 0 < counter.get_total_flops() <= 4 * thin_product
    assert_no_leak(projector, before)


@pytest.mark.filterwarnings("ignore:These layers are full")
@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()], ids=["base", "sd"])
@pytest.mark.parametrize("method", METHODS)
def test_the_state_is_bounded_however_many_tasks_come(method, decoupling):
    model = nn.Linear(6, 3, bias=False)
    projector = Projector(model, method, decoupling=decoupling)
    learn(projector, torch.optim.SGD(model.parameters(), lr=0.01), [[random_task(4, (6,))]] * 12)
    state = projector.state_dict() | {"scalings": {}}
    assert sum(tensor.numel() for tensor in tensors_in(state)) <= 3 * 6**2 + 6


@pytest.mark.parametrize(
    ("method", "most"), [("gpm-sd", 1.25), ("trgp-sd", 2.5), ("adam-nscl-sd", 1.4)]
)
@pytest.mark.filterwarnings("ignore:These layers are full")
def test_a_step_takes_few_more_operators_than_naives(method, most):
    naive, ours = count_step(method, projects=False), count_step(method)
    assert naive["aten.convolution.default"] == ours["aten.convolution.default"] == 20
    assert naive.total() < ours.total() <= most * naive.total()


def test_trgp_installs_its_hooks_once_a_task_and_takes_them_off():
    model = small_mlp()
    projector, optimizer = Projector(model, "trgp", trust=0), torch.optim.SGD(model.parameters())
    seen = []
    optimizer.register_step_pre_hook(lambda *_: seen.append(tuple(model[0]._forward_pre_hooks)))
    learn(projector, optimizer, [[random_task()] for _ in range(3)], epochs=3)
    assert [len(each) for each in dict.fromkeys(seen)] == [0, 1, 1]
    assert not model[0]._forward_pre_hooks


class Decompositions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.large_products = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._linalg_eigh.default:
            self.seen.append((args[0].device, len(args[0])))
        if (
            func is torch.ops.aten.mm.default
            and min(*args[0].shape, *args[1].shape) >= SMALLEST_ON_DEVICE
        ):
            self.large_products.append(args[0].device)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("shared", [0, 20])
def test_adam_nscl_sd_takes_three_large_decompositions_on_the_models_device(shared):
    size, common = 400, torch.randn(shared, 400)
    spans = [torch.cat([common, torch.randn(130, size)]) for _ in range(2)]
    tasks = [torch.randn(500, len(span)) @ span for span in spans]
    here = Projector(nn.Linear(size, 2, bias=False), "adam-nscl", decoupling=SpaceDecoupling())
    with FakeDevice():
        model = nn.Linear(size, 2, bias=False).to(FAKE)
        there = Projector(model, "adam-nscl", decoupling=SpaceDecoupling())
        for task in tasks:
            here.remember([task])
            with Decompositions() as counter:
                there.remember([task])
        state = there.state_dict()
    assert there.dimensions() == here.dimensions()
    assert there.dimensions()[""]["I"] == shared
    # The sum, the task alone and their intersection. If that is not empty, it splits the space, and
    # each part is decomposed too.
    large = [(device, order) for device, order in counter.seen if order > shared]
    assert large == [(FAKE, n) for n in (size, size, 130 + shared, *[260] * bool(shared))]
    assert {tensor.device.type for tensor in tensors_in(state)} == {"cpu"}


@pytest.mark.parametrize("method", ["gpm", "sgp", "adam-nscl", "adns"])
def test_large_products_are_formed_on_the_models_device(method):
    common = torch.randn(170, 400)
    spans = [torch.cat([common, torch.randn(100, 400)]) for _ in range(3)]
    tasks = [torch.randn(500, len(span)) @ span for span in spans]
    with FakeDevice():
        model = nn.Linear(400, 2, bias=False).to(FAKE)
        projector = Projector(model, method, decoupling=SpaceDecoupling(), samples=None)
        with Decompositions() as counter:
            for task in tasks:
                projector.remember([task])
    assert set(counter.large_products) == {FAKE}


def test_a_decomposition_that_fails_on_the_device_is_repeated_on_the_cpu(monkeypatch):
    def failing(real):
        def decompose(matrix, *args):
            if matrix.is_meta:
                raise torch.OutOfMemoryError
            return real(matrix, *args)

        return decompose

    rows = torch.randn(150, 200, dtype=torch.float64)
    for name in ("eigh", "qr"):
        monkeypatch.setattr(torch.linalg, name, failing(getattr(torch.linalg, name)))
    with computing_on(FAKE):
        values = Covariance.of(rows).spectrum().values
    torch.testing.assert_close(values, torch.linalg.svdvals(rows) ** 2)


class ForeachCalls(TorchDispatchMode):
    """Records whether CUDA could run each call as one kernel, which takes equal dense strides."""

    def __init__(self):
        super().__init__()
        self.fused = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "_foreach_" in str(func):
            lists = [each for each in args if isinstance(each, list)]
            for peers in zip(*lists, strict=True):
                self.fused.append(
                    len({*map(_steps, peers), _steps(torch.empty_like(peers[0]))}) == 1
                )
        return func(*args, **kwargs or {})


def _steps(tensor):
    return tuple(step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


@pytest.mark.parametrize("keeps_buffers", [True, False])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_biases_and_layouts_do_not_split_the_foreach_kernels(momentum, keeps_buffers, monkeypatch):
    if not keeps_buffers:
        monkeypatch.setattr(buckets, "MOST_BYTES_KEPT", 0)
    layers = nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8, 3)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum)
    projector = Projector(model, threshold=1.0)
    projector.remember([random_task(3, (8, 5, 5))])
    projector.attach(optimizer)
    before = weights(model)
    with ForeachCalls() as calls:
        train(model, optimizer, random_task(3, (8, 5, 5)), steps=3)
    assert set(calls.fused) == {True}
    assert_no_leak(projector, before)


class Allocations(TorchDispatchMode):
    """Counts the bytes that were allocated inside it and are still in use."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors_in(args)}
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if StorageWeakRef(storage) not in given:
                self.sizes[StorageWeakRef(storage)] = storage.nbytes()
        return result

    def in_use(self):
        return sum(size for storage, size in self.sizes.items() if not storage.expired())


def test_the_buffers_of_a_large_layer_are_freed_between_steps(monkeypatch):
    def kept_after_steps():
        layer, task = nn.Linear(100, 100), random_task(200, (100,))
        optimizer, projector = torch.optim.Adam(layer.parameters()), Projector(layer)
        projector.remember([random_task(2, (100,))])
        projector.attach(optimizer)
        with Allocations() as allocations:
            train(layer, optimizer, task, steps=2)
        return allocations.in_use() / layer.weight.nbytes

    as_small = kept_after_steps()
    monkeypatch.setattr(buckets, "MOST_BYTES_KEPT", 0)
    assert as_small - kept_after_steps() == pytest.approx(2, abs=0.1)
