"""What every method must do, with and without Space Decoupling. A new method inherits this."""

import copy
import json
from functools import cache
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import pytest
import torch
from avalanche.training import Naive, Replay
from torch import nn

import avalanche_sd
from avalanche_sd import InputError, NumericalError, ProjectionPlugin, Projector
from avalanche_sd.cli import main
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.methods import METHODS
from avalanche_sd.streams import permuted_digits
from avalanche_sd.utils.nested import tensors_in
from tests.support.algebra import assert_orthonormal
from tests.support.training import (
    build,
    learn,
    random_task,
    relative_change,
    strategy_named,
    through_a_file,
    weights,
)

VARIANTS = [f"{method}{suffix}" for method in METHODS for suffix in ("", "-sd")]
FAMILY = ("GPM", "SGP", "TRGP", "AdamNSCL", "AdNS", "InfLoRA")
NULL_SPACE = ("adam-nscl", "adns")
NOISE_FILLS_LAYERS = pytest.mark.filterwarnings("ignore:These layers are full")


def preset(variant, *overrides):
    return Config(**documents.load(f"digits/{variant}", overrides))


@cache
def trained(variant, *overrides):
    """The results and the final weights of a preset."""
    with TemporaryDirectory() as out:
        assert main(["run", f"digits/{variant}", *overrides, "--out", out, "--device=cpu"]) == 0
        checkpoint = torch.load(Path(out, "checkpoint.pt"), weights_only=True)
        return json.loads(Path(out, "results.json").read_text()), checkpoint["model"]


def hurried(variant):
    """A sixth of the preset's steps, at a higher rate so that Naive still forgets."""
    factor = 1 if variant.startswith("trgp") else 3  # TRGP's scaling diverges at higher rates
    brief = "benchmark.first_tasks=4", "train.epochs=2", "train.batch_size=64"
    return trained(variant, *brief, f"train.lr={factor * preset(variant).train.lr}")


def settings_of(variant, **more):
    settings = dict(preset(variant).method) | more
    del settings["lwf"]  # a key of the command line alone
    return settings.pop("name"), settings


def optimizer_for(variant, model):
    if variant.startswith(NULL_SPACE):
        return torch.optim.Adam(model.parameters(), lr=0.003, weight_decay=1e-4)
    return torch.optim.SGD(model.parameters(), lr=0.05)


def small_convnet():
    """With biases, groups and running statistics, which the papers' networks lack."""
    return nn.Sequential(
        nn.Conv2d(1, 6, 5, stride=3),
        nn.BatchNorm2d(6),
        nn.Tanh(),
        nn.Conv2d(6, 8, 3, groups=2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(32, 24, bias=False),
        nn.Tanh(),
        nn.Linear(24, 10),
    )


def loaders(device="cpu"):
    return [[random_task(12, (1, 16, 16), device) for _ in range(3)] for _ in range(3)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_beats_naive_on_digits(variant):
    results, _ = hurried(variant)
    for baseline in ("naive", "naive-adam"):
        naive, _ = hurried(baseline)
        assert results["acc"] > naive["acc"] + 5
        assert results["bwt"] > naive["bwt"] + 8


@pytest.mark.parametrize("method", METHODS)
def test_sd_equals_its_base_only_with_nothing_cut(method):
    everything = 0 if method in NULL_SPACE else 1
    brief = (
        "benchmark.tasks=3",
        "train.epochs=1",
        "train.batch_size=256",
        "model.hidden=[32]",
    )
    uncut = [
        f"method.decoupling.{part}_epsilon={everything}" for part in ("stability", "plasticity")
    ]
    uncut += [f"method.decoupling.{part}_zeta=0" for part in ("stability", "plasticity")]
    torch.set_default_dtype(torch.float64)  # or training magnifies the rounding
    try:
        _, base = trained(method, *brief)
        _, same = trained(method, *brief, *uncut)
        _, other = trained(f"{method}-sd", *brief)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(same, base, atol=1e-6, rtol=0)
    assert fmean(relative_change(other[name], base[name]) for name in base) > 1e-3


@pytest.mark.parametrize("variant", VARIANTS)
@NOISE_FILLS_LAYERS
def test_state_survives_a_save_and_load(variant, device):
    method, settings = settings_of(variant, samples=20)
    tasks, model = loaders(device), small_convnet().to(device)
    original = Projector(model, method, **settings)
    learn(original, optimizer_for(variant, model), tasks[:2])
    restored = Projector(copy.deepcopy(model), method, **settings)
    restored.load_state_dict(through_a_file(original.state_dict()))

    for projector in (original, restored):
        learn(projector, optimizer_for(variant, projector.model), tasks[2:], first=2)
    for task in range(3):
        torch.testing.assert_close(weights(restored.export(task)), weights(original.export(task)))
    assert restored.dimensions() == original.dimensions()
    assert_orthonormal(restored.basis("3", group=1), atol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
@NOISE_FILLS_LAYERS
def test_the_plain_loop_equals_avalanche(variant):
    method, settings = settings_of(variant, samples=64)
    settings |= {"rising": False} if method == "inflora" else {}  # a plain loop has no length
    stream, model = permuted_digits(3, validation=0.95).train_stream, small_convnet().double()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    twin = copy.deepcopy(model)

    strategy = build(strategy_named(method), model, optimizer_for(variant, model), **settings)
    strategy.train(stream, shuffle=False)

    projector = Projector(twin, method, **settings | ({"tasks": 3} if method == "adns" else {}))
    tasks = [torch.utils.data.DataLoader(experience.dataset, 32) for experience in stream]
    learn(projector, optimizer_for(variant, twin), tasks)

    assert projector.dimensions() == strategy.projector.dimensions()
    for task in range(3):
        expected = weights(strategy.projector.export(task))
        torch.testing.assert_close(weights(projector.export(task)), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
@NOISE_FILLS_LAYERS
def test_a_failed_remember_changes_nothing(variant):
    method, settings = settings_of(variant)
    tasks, model = loaders(), small_convnet()
    projector = Projector(model, method, **settings)
    learn(projector, optimizer_for(variant, model), tasks[:2])
    projector.begin_task(tasks[2])
    projector.end_task(tasks[2])
    state, before = projector.state_dict(), weights(model)

    with pytest.raises(NumericalError, match="'0'"):
        projector.remember([tasks[2][0][0] * torch.nan])
    with pytest.raises(InputError, match="No example"):
        projector.remember([])
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)
    assert projector.state_dict()["tasks"] == 2
    assert all(map(torch.equal, tensors_in(projector.state_dict()), tensors_in(state)))


@pytest.mark.parametrize("variant", VARIANTS)
@NOISE_FILLS_LAYERS
def test_the_plugin_works_inside_another_strategy(variant):
    method, settings = settings_of(variant)
    benchmark, model = permuted_digits(3, validation=0.95), small_convnet()
    plugin = ProjectionPlugin(method, **settings)
    strategy = build(Replay, model, optimizer_for(variant, model), mem_size=20, plugins=[plugin])
    strategy.train(benchmark.train_stream[:2])
    before, basis = model[6].weight.detach().clone(), plugin.projector.basis("6")
    strategy.train(benchmark.train_stream[2])

    # Even a soft constraint holds the strongest direction hard.
    step = model[6].weight.detach() - before
    assert 0 < (step @ basis).norm(dim=0).min() < 1e-3 * step.norm()
    assert list(model.state_dict()) == list(small_convnet().state_dict())


@pytest.mark.parametrize("name", [n for n in avalanche_sd.__all__ if n.startswith(FAMILY)])
def test_a_model_and_an_optimizer_are_enough(name):
    kind, model = getattr(avalanche_sd, name), nn.Sequential(nn.Flatten(), nn.Linear(256, 10))
    arguments = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.01)}
    if name.endswith("Plugin"):
        strategy = build(Naive, **arguments, plugins=[holder := kind()])
    else:
        strategy = holder = kind(**arguments)
    strategy.train(permuted_digits(2, validation=0.99).train_stream)
    assert holder.projector.basis("1").shape[1] > 0
    assert ("I" in holder.projector.dimensions()["1"]) == name.endswith("SD")
