"""Presets parse and train, follow their rules, and hold the settings that papers published."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from avalanche_sd import InputError, SpaceDecoupling
from avalanche_sd.data.images import DataSet, Images
from avalanche_sd.data.locate import Source
from avalanche_sd.experiments.comparing.plan import Request, plan
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.method_configs import BASELINES
from avalanche_sd.experiments.config.presets import ROOT, presets
from avalanche_sd.experiments.config.schema import BENCHMARKS as BENCHMARK_SHAPES
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.running import catalog
from avalanche_sd.experiments.titles import title_of
from avalanche_sd.methods import METHODS
from avalanche_sd.utils.variant import Variant
from tests.support.training import relative_change, weights

BENCHMARKS = ["pmnist", "cifar100-10", "cifar100-20", "miniimagenet-20", "tinyimagenet-25"]
IN_SD_PAPER = ["cifar100-10", "cifar100-20", "miniimagenet-20"]
BEST = {"cifar100-10/best": "trgp", "cifar100-10-short/best": "trgp-sd"}
BEST |= {"miniimagenet-20/best": "trgp"}
COLD = ["cifar100-10-cold", "cifar100-10-cold-short"]
BEST |= {f"{benchmark}/best": "gpm" for benchmark in COLD}
BEST_PRETRAINED = {"cifar100-10-vit/best": "gpm", "cifar100-10-vit-short/best": "gpm"}
PRETRAINED = [name for name in presets() if "-vit" in name]


def load(name, *overrides):
    return Config(**documents.load(name, overrides))


preset = cache(load)


def method_of(name):
    return (BEST | BEST_PRETRAINED).get(name, name.partition("/")[2])


#: Each method trains once with per-task heads, and so does each network and data set. The tests of
#: resuming train them all on the MLP, and the class-incremental presets have tests of their own.
TRAINED = [
    *(f"cifar100-10/{name}" for name in BASELINES if name != "icarl"),
    *("cifar100-10-short/best", "cifar100-10/gpm", "cifar100-20/sgp-sd", "cifar100-10/adns-sd"),
    *("miniimagenet-20/trgp", "tinyimagenet-25/adam-nscl", "pmnist/gpm-sd", "digits/inflora-sd"),
]


def test_every_preset_parses_and_has_the_method_that_it_names():
    variants = {name: preset(name).method.variant for name in presets()}
    assert variants == {name: method_of(name).removesuffix("-adam") for name in presets()}


@pytest.mark.parametrize(
    ("name", "base", "override"),
    [
        ("pmnist/ewc", "pmnist/naive", "method.name=ewc"),
        ("digits/trgp-sd", "digits/trgp", "method.decoupling=true"),
        (
            "cifar100-10-short/sgp-sd",
            "cifar100-10-short/sgp",
            "method.decoupling={min_cosine: 0.999, accumulate: true, forced: false}",
        ),
    ],
)
def test_a_preset_without_a_file_follows_its_rule(name, base, override, tmp_path):
    assert not (ROOT / f"{name}.yaml").exists()
    assert load(name) == load(base, override) != load(base)
    (tmp_path / "mine.yaml").write_text(f"extends: {name}\nseed: 3")
    assert load(str(tmp_path / "mine.yaml")) == load(name, "seed=3")


@pytest.mark.parametrize(
    ("name", "base"),
    [("pmnist-short/ewc", "pmnist-short/naive"), ("pmnist-short/gpm-sd", "pmnist-short/gpm")],
)
def test_a_file_wins_over_the_rule(name, base):
    assert load(name).train.lr != load(base).train.lr


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Work in a folder with a copy of ``configs/``, as in a checkout beside an installed wheel."""
    shutil.copytree(ROOT, tmp_path / "configs")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("name", ["pmnist/gpm", "pmnist/ewc", "pmnist/gpm-sd"])
def test_a_path_under_configs_names_its_preset(name):
    path, expected = f"configs/{name}.yaml", load(name)
    Path("mine.yaml").write_text(f"extends: {path}")
    assert load(path) == load(str(ROOT / f"{name}.yaml")) == load("mine.yaml") == expected
    for benchmark, method in [(path, expected.method.variant), ("pmnist", path)]:
        assert list(plan(Request(benchmark, [method], ["0"], [], [])).values()) == [expected]


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize(
    "name",
    [
        "pmnist/ewc-sd",
        "configs/pmnist/naive-sd.yaml",
        "configs/pmnist/ecw.yaml",
        "configs/pmnist/ewc.yml",
        "mine/pmnist/ewc.yaml",
    ],
)
def test_the_rules_give_nothing_but_presets(name):
    shutil.copytree("configs/pmnist", "mine/pmnist")
    with pytest.raises(InputError, match="neither a preset nor a file"):
        load(name)


def test_the_best_settings_carry_over_to_miniimagenet_unchanged():
    best, tuned, paper = map(
        preset, ["miniimagenet-20/best", "cifar100-10/best", "miniimagenet-20/trgp"]
    )
    only_for_plateau = {"patience", "decay", "min_lr"}
    assert best.train.model_dump(exclude=only_for_plateau) == tuned.train.model_dump(
        exclude=only_for_plateau
    )
    assert (best.method, best.benchmark, best.model) == (tuned.method, paper.benchmark, paper.model)


def test_every_shipped_method_has_a_title_for_tables():
    assert [name for name in (*METHODS, *BASELINES) if title_of(name) == name] == []


def test_every_benchmark_has_every_variant():
    benchmarks = ["digits", "rmnist", *BENCHMARKS, *(f"{name}-short" for name in BENCHMARKS)]
    methods = [
        *BASELINES.keys() - {"icarl"},
        "naive-adam",
        *(name + suffix for name in METHODS for suffix in ("", "-sd")),
    ]
    expected = {
        f"{b}/{m}" for b in benchmarks for m in methods if b == "digits" or "inflora" not in m
    }
    expected |= {f"{b}/{m}" for b in COLD for m in (*BASELINES, "first-task", "gpm", "gpm-sd")}
    expected |= {f"{b}/naive-adam" for b in COLD}
    expected |= {
        "cifar100-10-short/icarl",
        *(f"cifar100-10-cold-short/sgp{s}" for s in ("", "-sd")),
    }
    assert set(presets()) - set(PRETRAINED) == expected | set(BEST) - set(PRETRAINED)


@pytest.mark.parametrize("name", BEST | BEST_PRETRAINED)
def test_the_best_preset_has_no_unfair_advantage(name):
    best, gpm = load(name), load(name.replace("best", "gpm"))
    assert (best.benchmark, best.model, best.plugins) == (gpm.benchmark, gpm.model, gpm.plugins)
    assert best.train.epochs <= gpm.train.epochs
    assert not best.method.stores_old_data


@pytest.mark.filterwarnings("ignore:These layers are full")  # noise spans all directions
@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.slow
def test_a_preset_trains_two_tasks(name, monkeypatch):
    # Only the sizes shrink: random images stand in for the data, and the ResNets are thin.
    thin = ["model.width=2"] if "resnet" in load(name).model.name else []
    batch = 25 if name.endswith("cumulative") else 8  # it needs a place for every task
    config = load(name, "train.epochs=1", f"train.batch_size={batch}", *thin)
    facts, method = config.benchmark.facts, method_of(name)
    labels = np.arange(BENCHMARK_SHAPES[config.benchmark.name][1] or 10).repeat(3)
    pixels = np.random.default_rng(0).integers(256, size=(len(labels), *facts.shape), dtype="uint8")
    data = DataSet(Images(pixels, labels), Images(pixels[::3], labels[::3]), "random")
    monkeypatch.setattr(Source, "load", lambda *_: data)
    monkeypatch.setattr("avalanche_sd.streams.classic.load_digits", lambda: data)

    strategy = catalog.build_strategy(config, facts, torch.device("cpu"), evaluator=None)
    benchmark = catalog.build_benchmark(config, None)
    strategy.plugins[:0] = catalog.build_plugins(config, benchmark)
    strategy.train(benchmark.train_stream[0])
    before = weights(strategy.model)
    strategy.train(benchmark.train_stream[1])

    after = weights(strategy.model)
    assert max(relative_change(after[key], before[key]) for key in after if "weight" in key) > 1e-4
    if config.method.name in METHODS:
        state = strategy.projector.state_dict()
        assert state["method"] == method
        assert not any(name.startswith("heads") for name in state["layers"])
        assert ("heads.1.weight" in state["held"]) == (config.model.name != "mlp")


@pytest.mark.parametrize("name", [name for name in presets() if Variant.parse(name).decoupled])
def test_a_method_meets_its_baseline_on_the_same_data_and_network(name):
    benchmark, config = name.partition("/")[0], preset(name)
    has_own = config.train.optimizer == "adam" and name not in PRETRAINED
    naive = preset(f"{benchmark}/naive{'-adam' * has_own}")
    for each in (config, preset(Variant.parse(name).name)):
        assert each.benchmark == naive.benchmark
        assert dict(each.model) | {"trained_layers": None} == dict(naive.model) | {
            "trained_layers": None
        }
        assert each.train.epochs == naive.train.epochs
    is_pinned = benchmark.removesuffix("-short") in IN_SD_PAPER
    pinned = SpaceDecoupling(min_cosine=0.999, accumulate=True, forced=False)
    assert config.method.decoupling == (pinned if is_pinned else SpaceDecoupling())


PLATEAU = {
    "optimizer": "sgd",
    "batch_size": 64,
    "epochs": 200,
    "schedule": "plateau",
    "keep": "best",
}
ALEXNET = {**PLATEAU, "model": "alexnet", "lr": 0.01, "patience": 6, "decay": 0.5, "min_lr": 1e-5}
ALEXNET |= {"validation": 0.05, "threshold": 0.97, "samples": 125, "augment": False}
REDUCED = {**PLATEAU, "model": "reduced-resnet18", "lr": 0.1, "patience": 5, "decay": 1 / 3}
REDUCED |= {"min_lr": 1e-3, "validation": 0.02, "threshold": 0.985, "samples": 100}
MLP = {"model": "mlp", "batch_size": 10, "lr": 0.01, "epochs": 5, "samples": 300, "keep": "last"}
MLP |= {"threshold": {"fc1": 0.95, "fc2": 0.99, "fc3": 0.99}, "validation": 0.1}
ADAM = {"model": "preact-resnet18", "optimizer": "adam", "weight_decay": 5e-5, "epochs": 80}
ADAM |= {"schedule": "steps", "milestones": (30, 60), "decay": 0.5, "augment": True}
ADAM |= {"width": None, "samples": None, "norm_penalty": 100, "frobenius_gain": True}


def adam(batch_size, rates, ratio, **more):
    rates = dict(zip(("lr", "later_lr", "head_lr", "norm_lr"), rates, strict=True))
    return {**ADAM, "batch_size": batch_size, **rates, "ratio": ratio, **more}


def adns(last_ratio, distillation, head_epochs):
    settings = {"last_ratio": last_ratio, "distillation": distillation, "head_epochs": head_epochs}
    return {**settings, "average_batches": True}


PUBLISHED = {
    "pmnist/gpm": MLP,
    "pmnist/trgp": {**MLP, "trust": 0.2},
    "cifar100-10/gpm": {**ALEXNET, "threshold_step": 0.003},
    "cifar100-10/sgp": {**ALEXNET, "lr": 0.05, "min_lr": 5e-5, "alpha": 10},
    "cifar100-20/sgp": {**ALEXNET, "lr": 0.05, "min_lr": 5e-5, "threshold_step": 0.0015},
    "cifar100-10/adam-nscl": adam(32, (1e-4, 5e-5, 1e-3, 5e-4), 10),
    "cifar100-20/adam-nscl": adam(16, (1e-4, 5e-5, 1e-3, 5e-4), 30),
    "tinyimagenet-25/adam-nscl": adam(16, (5e-5, 5e-5, 1e-3, 5e-4), 10),
    "cifar100-10/adns": adam(32, (2e-4, 1e-4, 2e-3, 1e-3), 160, **adns(150, 0.5, 10)),
    "cifar100-20/adns": adam(16, (1e-4, 5e-5, 1e-3, 5e-4), 180, **adns(150, 1.0, 15)),
    "tinyimagenet-25/adns": adam(16, (1e-4, 1e-4, 2e-3, 1e-3), 20, **adns(5, 0.8, 15)),
    # The six of the Space Decoupling supplement's appendix D.
    "cifar100-10/trgp-sd": {**ALEXNET, "trust": 0.5, "threshold_step": 0.003},
    "cifar100-20/trgp-sd": {**ALEXNET, "trust": 0.5, "threshold_step": 0.0015},
    "miniimagenet-20/trgp-sd": {**REDUCED, "trust": 0.5},
    "cifar100-10/adam-nscl-sd": adam(32, (5e-5, 5e-5, 1e-3, 5e-4), 5),
    "cifar100-20/adam-nscl-sd": adam(16, (5e-5, 5e-5, 1e-3, 5e-4), 5),
    "miniimagenet-20/adam-nscl-sd": adam(16, (5e-5, 5e-5, 1e-3, 5e-4), 5),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_holds_its_published_protocol(name):
    config = preset(name)
    sections = (config.method, config.benchmark, config.model, config.train)
    values = {key: value for section in sections for key, value in section}
    values["model"] = config.model.name
    assert {key: values[key] for key in PUBLISHED[name]} == PUBLISHED[name]
    assert name.startswith(config.benchmark.name)
    assert config.benchmark.tasks == (10 if "pmnist" in name else int(name.split("/")[0][-2:]))


@pytest.mark.parametrize("method", ["gpm", "sgp-sd", "trgp"])
def test_the_short_alexnet_protocol_changes_only_the_training(method):
    short = preset(f"cifar100-10-short/{method}")
    train = short.train
    assert (train.epochs, train.lr, train.schedule, train.keep) == (4, 0.05, "cosine", "last")
    assert short.method == preset(f"cifar100-10/{method}").method
