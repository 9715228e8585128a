"""Configs that name the user's own model, benchmark, strategy, plugin and images."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_sd import InputError, load_run
from avalanche_sd.cli import main
from avalanche_sd.streams import permuted_digits
from tests.support.own_parts import SOURCE
from tests.support.runs import QUICK, assert_same_run, interrupt, results_in

CONFIG = """
extends: digits/trgp
benchmark: {name: "mine:blobs", arguments: {noise: 1e-1}}
model: {name: "mine.py:Net", arguments: {inputs: 12}}
train: {epochs: 4, optimizer: adam, lr: 0.05, batch_size: 8}
method: {threshold: 0.9}
"""


@pytest.fixture(autouse=True)
def _own_files(empty_folder, blank_figures):
    Path("mine.py").write_text(SOURCE)
    Path("mine.yaml").write_text(CONFIG)
    yield
    sys.modules.pop("mine", None)


def run(*words):
    return main(["run", *words, "--device=cpu"])


def test_ones_own_model_and_benchmark_train_and_resume_with_growing_heads(monkeypatch):
    assert run("mine.yaml", "--out", "whole") == 0
    results = results_in("whole")
    assert len(results["accuracy_matrix"]) == 3
    assert results["acc"] > 90
    assert results["config"]["benchmark"]["arguments"] == {"noise": 0.1}
    interrupt(monkeypatch, 3, 3)
    assert run("mine.yaml", "--out", "parts") == 130
    assert run("mine.yaml", "--out", "parts") == 0
    assert_same_run("whole", "parts")


def test_ones_own_plugin_acts_and_its_run_starts_again(monkeypatch, capsys):
    words = ["digits/naive", *QUICK, "plugins=[{name: mine.Shrink, arguments: {factor: 0}}]"]
    interrupt(monkeypatch, 2, 1)
    assert run(*words, "--out", "out") == 130
    assert run(*words, "--out", "out") == 0
    assert "Starting again" in capsys.readouterr().err
    assert not load_run("out").model.fc1.weight.any()
    assert results_in("out")["stores_old_data"] is None


def test_a_strategy_by_import_path_equals_the_same_baseline_by_name():
    path = ["method.name=avalanche.training:EWC", "method.arguments.ewc_lambda=5"]
    assert run("digits/gpm", *QUICK, *path, "--out", "a") == 0
    assert run("digits/ewc", *QUICK, "method.ewc_lambda=5", "--out", "b") == 0
    assert results_in("a")["accuracy_matrix"] == results_in("b")["accuracy_matrix"]
    assert results_in("a")["method"] == "EWC"


def test_ones_own_images():
    random = np.random.default_rng(0)
    for label, colour in enumerate([(200, 0, 0), (0, 200, 0), (0, 0, 200), (200, 200, 0)]):
        Path(f"photos/{label}").mkdir(parents=True)
        for number in range(12):
            pixels = (random.integers(50, size=(20, 30, 3)) + colour).astype("uint8")
            Image.fromarray(pixels).save(f"photos/{label}/{number}.jpg")
    words = ["benchmark={name: folders, tasks: 2, size: 24}", "model.name=alexnet", "train.lr=0.01"]
    assert run("cifar100-10-short/gpm", *words, "--data", "photos", "--out", "out") == 0
    assert results_in("out")["acc"] == 100
    assert load_run("out")(torch.randn(5, 3, 24, 24), task=1).shape == (5, 2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name=mine:Nte", "cannot import mine:Nte (AttributeError"),
        ("model.name=nowhere.py:Net", "No module named 'nowhere'"),
        ("model.arguments.depth=3", "unexpected keyword argument 'depth'"),
        ("model.arguments.inputs=7", "cannot take the batches of task 1"),
        ("model={name: mine.Shrink, arguments: {factor: 1}}", "should give a Module, not Shrink"),
        ("model={name: torch.nn.Linear, arguments: {in_features: 12, out_features: 1}}", "Widen"),
        ("model.arguments.inputs=2020-01-01", "should hold only text"),
        ("benchmark.first_tasks=4", "has 3 training and 3 test experiences"),
        ("benchmark={name: folders, tasks: 2}", "Pass them with --data"),
        ("train.keep=best", "need validation data"),
    ],
)
def test_a_part_that_does_not_fit_exits_2(override, message, capsys):
    assert run("mine.yaml", override, "--out", "out") == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize("method", ["naive", "trgp-sd"])
def test_a_loaded_run_scores_what_it_reported(method):
    assert run(f"digits/{method}", *QUICK, "--out", "out") == 0
    generator, model = torch.get_rng_state(), load_run("out")
    assert torch.equal(torch.get_rng_state(), generator)
    for task, reported in enumerate(results_in("out")["accuracy_matrix"][-1]):
        dataset = permuted_digits().test_stream[task].dataset
        x, y, _ = dataset.collate_fn(list(dataset))
        assert 100 * (model(x, task).argmax(1) == y).double().mean() == pytest.approx(reported)
    with pytest.raises(InputError, match="tasks 0 to 2, not 3"):
        model(x, 3)


def test_loading_and_reporting_import_nothing_that_a_folder_names():
    assert run("mine.yaml", "--out", "out") == 0
    mine = sys.modules.pop("mine")
    with pytest.raises(InputError, match="pass it as model="):
        load_run("out")
    assert main(["report", "out"]) == 0
    assert "mine" not in sys.modules

    model = mine.Net(12)
    with pytest.raises(InputError, match="does not fit the model"):
        load_run("out", model)
    for experience in mine.blobs(0.1, 0).train_stream:
        model.heads.adaptation(experience)
    x, y, _ = experience.dataset[0]
    assert load_run("out", model)(x[None], 2).argmax() == y
