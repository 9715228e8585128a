"""Warm-up, clipping, momentum, AdamW, precision and compilation, in Python and as config keys."""

import copy

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import clip_grad_norm_, parameters_to_vector
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from torch.optim.optimizer import register_optimizer_step_pre_hook

from avalanche_sd import InputError, MixedPrecision, SpaceDecoupling
from avalanche_sd.cli import main
from avalanche_sd.experiments.checking.step_time import random_stream
from avalanche_sd.models import MLP
from avalanche_sd.protocol import TrainingProtocol
from avalanche_sd.streams import TensorBatches, permuted_digits
from avalanche_sd.utils.lr_schedule import Rate, Schedule
from tests.support.combinations import in_pairs
from tests.support.runs import results_in
from tests.support.training import assert_equal_weights, build, loss_on, strategy_named

pytestmark = pytest.mark.usefixtures("empty_folder", "blank_figures")
SMALL = ["benchmark.first_tasks=2", "train.epochs=2", "model.hidden=[32]", "--out=run"]


@pytest.fixture(scope="module")
def digits():
    return permuted_digits(2)


@settings(max_examples=15)
@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 3))
def test_the_warm_up_and_the_cosine_after_it_are_pytorchs(steps, warmup, later):
    optimizer, rising = SGD([torch.zeros(1)], lr=1.0), warmup * steps
    parts = LinearLR(optimizer, 1 / (rising + 1), total_iters=rising)
    scheduler = SequentialLR(
        optimizer, [parts, CosineAnnealingLR(optimizer, later * steps)], [rising]
    )
    rate = Rate(Schedule(schedule="cosine", warmup=warmup), 1.0)
    for step in range((warmup + later) * steps):
        factor = rate.factor(step, step // steps, steps, warmup + later)
        assert factor == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()


def test_each_task_warms_up_for_a_share_of_its_epochs(digits):
    plugins, rates = [TensorBatches(), TrainingProtocol(warmup=0.75)], []
    strategy = build(Naive, MLP(256, hidden=[8]), plugins=plugins, train_mb_size=400)
    strategy.optimizer.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    strategy.train(digits.train_stream)
    assert rates == pytest.approx([0.025, 0.05, 0.075, 0.1] * 2)
    with pytest.raises(InputError, match="Shorten"):
        build(Naive, MLP(256), plugins=[TrainingProtocol(warmup=2)]).train(digits.train_stream)


def test_a_plateau_does_not_begin_during_the_warm_up():
    rate = Rate(Schedule(schedule="plateau", patience=1, warmup=3), 1.0)
    factors = []
    for epochs in range(1, 6):
        rate.observe(1.0, epochs)
        factors.append(rate.factor(epochs, epochs, 1, 10))
    assert factors == [0.5, 0.75, 1, 0.5, 0.25]


@pytest.mark.parametrize("kind", [SGD, Adam])
def test_a_baseline_is_clipped_as_pytorch_does_it(kind, digits):
    model, dataset = MLP(256, hidden=[8]), digits.train_stream[0].dataset
    twin, plugins = copy.deepcopy(model), [TensorBatches(), TrainingProtocol(clip=0.01)]
    options = {"plugins": plugins, "train_mb_size": len(dataset), "train_epochs": 3}
    strategy = build(Naive, model, kind(model.parameters(), 0.1), **options)
    strategy.train(digits.train_stream[0], shuffle=False)

    optimizer = kind(twin.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss_on(twin, dataset.examples.batch(torch.arange(len(dataset)))).backward()
        assert clip_grad_norm_(twin.parameters(), 0.01) > 0.01
        optimizer.step()
    assert_equal_weights(model, twin)
    assert not strategy.optimizer._optimizer_step_pre_hooks


@pytest.mark.filterwarnings("ignore:These layers are full")
@in_pairs(
    variant=["gpm", "gpm-sd", "sgp", "trgp-sd"],
    momentum=[0, 0.9],
    dtype=[None, torch.bfloat16, torch.float16],
)
def test_the_step_that_is_taken_has_the_clipped_length(variant, momentum, dtype, device):
    """It also has the direction of the unclipped step, so a soft constraint has acted once."""
    method, decoupled = variant.removesuffix("-sd"), variant.endswith("-sd")
    stream, features = random_stream((3, 4, 4), 10, 2), [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)]
    start = nn.Sequential(*features, nn.Flatten(), nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 5))

    def first_step(clip):
        torch.manual_seed(0)
        model = copy.deepcopy(start).to(device)
        optimizer, values = SGD(model.parameters(), 0.0, momentum), []
        plugins = [TensorBatches(), *([MixedPrecision(dtype)] if dtype else [])]
        soft = SpaceDecoupling(plasticity_zeta=0.05) if decoupled else None
        options = {"plugins": plugins, "decoupling": soft, "device": device}
        strategy = build(strategy_named(method), model, optimizer, train_epochs=4, **options)
        strategy.train(stream[0])
        optimizer.state.clear()
        optimizer.param_groups[0]["lr"] = 100.0
        strategy.plugins.insert(0, TrainingProtocol(clip=clip))

        class FirstStep(SupervisedPlugin):
            def before_update(self, strategy, **_):
                values.append(parameters_to_vector(model.parameters()).detach().double())

            def after_update(self, strategy, **_):
                self.before_update(strategy)
                raise StopIteration  # these weights are not worth remembering

        strategy.plugins.append(FirstStep())
        with pytest.raises(StopIteration):
            strategy.train(stream[1])
        return (values[1] - values[0]) / 100

    clipped, free = first_step(0.01), first_step(None)
    assert free.norm() > 0.1
    assert float(clipped.norm()) == pytest.approx(0.01, rel=1e-3)
    assert torch.cosine_similarity(clipped, free, dim=0) > 0.999


@pytest.mark.parametrize(
    ("keys", "kind", "expected"),
    [
        (["train.momentum=0.9", "train.lr=0.01"], SGD, {"momentum": 0.9}),
        (["train.optimizer=adamw", "train.lr=0.003"], AdamW, {"weight_decay": 0}),
        (["train.optimizer=adamw", "train.lr=0.003", "train.weight_decay=0.1"], AdamW, {}),
    ],
)
def test_the_keys_reach_the_optimizer_and_old_tasks_stay(keys, kind, expected):
    seen = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: seen.append(optimizer)):
        assert main(["run", "digits/gpm", *SMALL, *keys]) == 0
    assert type(seen[-1]) is kind
    assert expected.items() <= seen[-1].param_groups[0].items()
    assert results_in("run")["acc"] > 80
    assert results_in("run")["bwt"] > -2


@pytest.mark.parametrize(
    ("method", "precision"),
    [
        ("naive", "bfloat16"),
        ("replay", "float16"),
        ("gpm-sd", "float16"),
        ("trgp-sd", "bfloat16"),
        ("adns-sd", "float16"),
    ],
)
def test_a_run_in_mixed_precision_is_near_that_in_float32(method, precision, device):
    arguments = ["run", f"digits/{method}", *SMALL[:-1], "train.epochs=1", "--device", device.type]
    assert main([*arguments, "--out=full"]) == 0
    assert main([*arguments, "--out=mixed", f"train.precision={precision}"]) == 0
    full, mixed = (torch.load(f"{name}/checkpoint.pt")["model"] for name in ("full", "mixed"))
    assert not torch.equal(full["fc1.weight"], mixed["fc1.weight"])
    assert results_in("mixed")["acc"] == pytest.approx(results_in("full")["acc"], abs=2)


@pytest.mark.parametrize("method", ["lwf", "trgp-sd"])
def test_a_compiled_run_trains_each_task_through_its_graphs(method, monkeypatch):
    calls, compile_ = [], torch.compile

    def counting(graph, _):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    monkeypatch.setattr(torch, "compile", lambda f, **k: compile_(f, backend=counting, **k))
    # That is more tasks than the compiler keeps graphs for, and each has batches of two sizes.
    keys = ["benchmark.tasks=6", "train.epochs=1", "train.batch_size=1000", "model.hidden=[16]"]
    arguments = ["run", f"digits/{method}", *keys, "train.precision=bfloat16", "--device=cpu"]
    assert main([*arguments, "--out=eager"]) == 0
    assert main([*arguments, "--out=compiled", "train.compile=true"]) == 0
    assert len(calls) == 1 + 6 * 2
    eager, compiled = (
        torch.load(f"{name}/checkpoint.pt")["model"] for name in ("eager", "compiled")
    )
    torch.testing.assert_close(compiled, eager, atol=1e-3, rtol=0)


def test_a_machine_without_a_compiler_is_refused_before_anything_is_written(
    monkeypatch, capsys, tmp_path
):
    def missing(graph, _):
        raise OSError("no g++")

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **k: compile_(f, backend=missing, **k))
    assert main(["run", "digits/gpm", *SMALL, "train.compile=true"]) == 2
    assert "train.compile=false" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        (["train.precision=bf16"], "'float32', 'bfloat16' or 'float16'"),
        (["train.momentum=0.9", "train.optimizer=adam"], "train.optimizer=sgd"),
        (["train.momentum=1"], "less than 1"),
        (["train.warmup=3"], "at most train.epochs"),
        (["train.clip=0"], "greater than 0"),
    ],
)
def test_bad_values_are_refused(keys, remedy, capsys):
    assert main(["run", "digits/gpm", *SMALL, *keys]) == 2
    assert remedy in capsys.readouterr().err
