"""``MixedPrecision`` lowers the precision of training passes, and of nothing else."""

import copy
import random

import pytest
import torch
from avalanche.benchmarks import nc_benchmark, split_online_stream
from avalanche.benchmarks.utils.classification_dataset import (
    _make_taskaware_tensor_classification_dataset as tensor_dataset,
)
from avalanche.core import SupervisedPlugin
from avalanche.training import (
    AGEM,
    DER,
    ER_ACE,
    EWC,
    MER,
    LwF,
    Naive,
    Replay,
    StreamingLDA,
    SynapticIntelligence,
)
from torch import nn

from avalanche_sd import (
    GPMSD,
    FlatMinima,
    InputError,
    MixedPrecision,
    SpaceDecoupling,
    load_checkpoint,
    save_checkpoint,
)
from avalanche_sd.experiments.checking.step_time import random_stream
from avalanche_sd.models import MLP, ReducedResNet18
from avalanche_sd.streams import TensorBatches, permuted_digits
from tests.support.training import (
    EXACT,
    assert_equal_weights,
    assert_no_leak,
    build,
    loss_on,
    predict,
    relative_change,
    small_mlp,
    strategy_named,
    train_without_ending,
    weights,
)

in_both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:These layers are full")


def tasks(count=2, shape=(24,), examples=8, labelled=True):
    """A stream of random tasks, each with two classes of its own."""
    inputs = torch.randn(count * examples, *shape)
    data = tensor_dataset(inputs, torch.arange(count * examples) % (2 * count), task_labels=0)
    return nc_benchmark(data, data, count, task_labels=labelled, shuffle=False).train_stream


def batch_of(experience, device="cpu"):
    dataset = experience.dataset
    return [part.to(device) for part in dataset.collate_fn(list(dataset))[:2]]


def convolutional():
    features = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 6))


def record_types(layer):
    """Returns a set that gets the type of each output, and whether the layer was training."""
    seen = set()
    layer.register_forward_hook(lambda module, _, out: seen.add((module.training, out.dtype)))
    return seen


def watching(**callbacks):
    methods = {name: lambda _, strategy, f=f, **__: f(strategy) for name, f in callbacks.items()}
    return type("Watcher", (SupervisedPlugin,), methods)()


@in_both_types
def test_a_step_is_that_of_pytorchs_recipe(dtype, device):
    stream, model = tasks(1), small_mlp().to(device)
    twin, scaler = (
        copy.deepcopy(model),
        torch.amp.GradScaler(device.type, enabled=dtype == torch.float16),
    )
    options = {"train_epochs": 3, "device": device, "plugins": [MixedPrecision(dtype)]}
    build(Naive, model, **options).train(stream[0], shuffle=False)

    (inputs, labels), optimizer = (
        batch_of(stream[0], device),
        torch.optim.SGD(twin.parameters(), 0.1),
    )
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype):
            output = twin(inputs)
        scaler.scale(nn.functional.cross_entropy(output.float(), labels)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_equal_weights(model, twin)


@in_both_types
@pytest.mark.parametrize("method", ["gpm", "trgp", "inflora"])
def test_float32_outputs_on_remembered_data_stay(method, dtype, device):
    stream, model = tasks(3, (8, 4, 4), examples=4), convolutional().to(device)
    seen, options = record_types(model[4]), {"train_epochs": 20, "device": device, **EXACT}
    strategy = build(strategy_named(method), model, plugins=[MixedPrecision(dtype)], **options)

    def outputs(task):
        with strategy.projector.task(task):
            return predict(model, batch_of(stream[task], device)[0])

    strategy.train(stream[0])
    remembered, untrained = outputs(0), outputs(1)
    strategy.train(stream[1:])
    assert relative_change(outputs(0), remembered) < 1e-4
    assert relative_change(outputs(1), untrained) > 0.1
    assert (True, dtype) in seen
    assert {each.dtype for each in model.parameters()} == {torch.float32}


@pytest.mark.parametrize(("method", "momentum"), [("gpm", 0), ("trgp", 0.9), ("adam-nscl", 0.9)])
def test_no_step_leaks_on_a_resnet_with_sd(method, momentum, device):
    stream, model = random_stream((3, 32, 32), 10, 2), ReducedResNet18(2, size=32, width=4)
    strategy = build(
        strategy_named(method),
        model.to(device),
        torch.optim.SGD(model.parameters(), 0.1, momentum),
        decoupling=SpaceDecoupling(stability_zeta=0, plasticity_zeta=0),
        plugins=[MixedPrecision(), TensorBatches()],
        hold_norms=True,
        train_mb_size=5,
        device=device,
    )
    strategy.train(stream[0])
    before = weights(model)
    train_without_ending(strategy, stream[1])
    assert_no_leak(strategy.projector, before)


def test_the_bases_are_those_of_float32():
    stream, model, states = tasks(1), small_mlp(), []
    for plugins in ([], [MixedPrecision()]):
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        strategy = build(GPMSD, model, optimizer, plugins=plugins)
        strategy.train(stream[0])
        states.append(strategy.projector.state_dict()["layers"])
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_the_fast_path_is_taken_in_bfloat16(fast_steps, device):
    strategy = build(GPMSD, small_mlp(), plugins=[MixedPrecision()], device=device)
    strategy.train(tasks(examples=2)[:1])
    strategy.criterion = lambda: strategy.mb_output.square().mean()
    strategy.train(tasks(examples=2)[1])
    assert fast_steps == [True] * 3


STRATEGIES = {
    Naive: {},
    Replay: {"mem_size": 8},
    EWC: {"ewc_lambda": 1},
    LwF: {"alpha": 1, "temperature": 2},
    AGEM: {"patterns_per_exp": 4, "sample_size": 4},
    SynapticIntelligence: {"si_lambda": 1},
    DER: {"mem_size": 8, "batch_size_mem": 2},
    ER_ACE: {"mem_size": 8, "batch_size_mem": 2},
    MER: {"mem_size": 8, "batch_size_mem": 2, "n_inner_steps": 1},
    GPMSD: {"extensions": [FlatMinima()], "class_incremental": False},
}


@in_both_types
@pytest.mark.parametrize("kind", STRATEGIES, ids=lambda kind: kind.__name__)
def test_any_strategy_learns_what_it_does_in_float32(kind, dtype, device):
    stream, start = tasks(labelled=False), nn.Sequential(nn.Linear(24, 48), nn.Linear(48, 4))

    def learned(*plugins):
        torch.manual_seed(0)
        random.seed(0)
        model = copy.deepcopy(start).to(device)
        seen, options = record_types(model[0]), {"train_mb_size": 4, "device": device}
        build(kind, model, plugins=list(plugins), **options, **STRATEGIES[kind]).train(stream)
        return model[0].weight.detach().cpu() - start[0].weight.detach(), seen

    if kind is MER and dtype == torch.float16:
        with pytest.raises(InputError, match="Use bfloat16"):
            learned(MixedPrecision(dtype))
        return
    (change, seen), (expected, _) = learned(MixedPrecision(dtype)), learned()
    assert (True, dtype) in seen
    assert 0 < relative_change(change, expected) < 0.05


def test_a_strategy_that_keeps_the_models_outputs_gets_float32():
    model = nn.Linear(24, 6)
    seen, options = record_types(model), {"plugins": [MixedPrecision()], "evaluator": None}
    strategy = StreamingLDA(
        slda_model=model, criterion=nn.CrossEntropyLoss(), input_size=6, num_classes=4, **options
    )
    strategy.train(tasks(labelled=False))
    assert strategy.cK.tolist() == [4] * 4
    assert seen == {(False, torch.float32)}  # a hook on the model itself comes after the cast


def test_evaluation_is_in_float32_even_between_steps():
    model = small_mlp()
    seen, options = record_types(model[0]), {"eval_every": 1, "peval_mode": "iteration"}
    build(Naive, model, plugins=[MixedPrecision()], **options).train(tasks(1))
    assert seen == {(True, torch.bfloat16), (False, torch.float32)}


@in_both_types
@pytest.mark.parametrize("callback", ["after_forward", "before_backward", "before_update"])
def test_an_interrupt_leaves_nothing_behind(callback, dtype):
    def interrupt(_):
        raise KeyboardInterrupt

    model, stream = small_mlp(), tasks(1)
    plugins = [MixedPrecision(dtype), watching(**{callback: interrupt})]
    strategy, seen = build(Naive, model, plugins=plugins), record_types(model[0])
    with pytest.raises(KeyboardInterrupt):
        strategy.train(stream[0])
    assert "forward" not in vars(model)
    seen.clear()
    del strategy.plugins[:2]
    strategy.train(stream[0])
    assert seen == {(True, torch.float32)}


def test_other_plugins_see_unscaled_losses_and_gradients(device):
    model, stream, seen = small_mlp().to(device), tasks(1), []
    expected = loss_on(model, batch_of(stream[0], device))
    (gradient,) = torch.autograd.grad(expected, model[0].weight)
    watcher = watching(
        before_backward=lambda _: model[0].weight.sum().backward(),
        after_backward=lambda s: seen.extend([s.loss.detach(), model[0].weight.grad - 1]),
    )
    plugins = [watcher, MixedPrecision(torch.float16)]
    build(Naive, model, plugins=plugins, device=device).train(stream[0])
    assert relative_change(seen[0], expected.detach()) < 1e-3
    assert relative_change(seen[1], gradient) < 1e-2


def test_float16_keeps_gradients_that_would_underflow(device):
    model, stream = small_mlp().to(device), tasks(1)
    (gradient,) = torch.autograd.grad(loss_on(model, batch_of(stream[0], device)), model[0].weight)
    strategy = build(Naive, model, plugins=[MixedPrecision(torch.float16)], device=device)
    strategy.criterion = lambda: (
        1e-7 * nn.functional.cross_entropy(strategy.mb_output, strategy.mb_y)
    )
    strategy.train(stream[0])
    assert relative_change(model[0].weight.grad * 1e7, gradient) < 0.02


def test_an_overflow_skips_the_step_and_the_scale_outlasts_an_experience(device):
    model, moved = MLP(256, hidden=[16]).to(device), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, weight_decay=1.0)
    watcher = watching(after_update=lambda _: moved.append(not model.fc1.weight.equal(start)))
    start, plugins = model.fc1.weight.detach().clone(), [MixedPrecision(torch.float16), watcher]
    strategy = build(Naive, model, optimizer, plugins=plugins, train_mb_size=128, device=device)
    strategy.criterion = lambda: strategy.mb_output.sum()  # 65536 is above float16's range
    strategy.train(split_online_stream(permuted_digits(1).train_stream, 128))
    assert not moved[0]
    assert moved[-1]
    assert all(each.isfinite().all() for each in model.parameters())


def test_a_checkpoint_holds_the_scale_and_the_precision(tmp_path):
    stream, start = tasks(), nn.Sequential(nn.Linear(24, 48), nn.Linear(48, 4))

    def strategy(dtype=torch.float16):
        summed = nn.CrossEntropyLoss(reduction="sum")  # its first steps overflow
        options = {"plugins": [MixedPrecision(dtype)], "criterion": summed}
        return build(GPMSD, copy.deepcopy(start), train_epochs=6, **options)

    whole, resumed = strategy(), strategy()
    whole.train(stream[0])
    save_checkpoint(whole, tmp_path / "saved.pt")
    whole.train(stream[1])
    assert load_checkpoint(resumed, tmp_path / "saved.pt", stream) == 1
    assert resumed.plugins[0].state_dict()["scale"] < 65536
    resumed.train(stream[1])
    assert_equal_weights(resumed.model, whole.model)
    with pytest.raises(InputError, match="precision was"):
        load_checkpoint(strategy(torch.bfloat16), tmp_path / "saved.pt", stream)


def test_what_cannot_work_is_refused_before_training(monkeypatch):
    with pytest.raises(InputError, match="leave the plugin out"):
        MixedPrecision(torch.float32)
    with pytest.raises(InputError, match=r"model\.float\(\)"):
        build(Naive, small_mlp().double(), plugins=[MixedPrecision()]).train(tasks())
    with pytest.raises(InputError, match="has two"):
        build(Naive, small_mlp(), plugins=[MixedPrecision(), MixedPrecision()]).train(tasks())
    strategy = build(Naive, small_mlp())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    for name in ("meta", "cuda"):
        strategy.device = torch.device(name)
        with pytest.raises(InputError, match=f"{name} cannot train in bfloat16"):
            MixedPrecision().check(strategy)
    MixedPrecision(torch.float16).check(strategy)
