"""Class-incremental runs of the command line, and the example on Avalanche's own benchmark."""

import json
import runpy
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
import yaml
from avalanche.models import SimpleMLP

from avalanche_sd import GPMSD, AdamNSCLSD, load_run
from avalanche_sd.cli import main
from avalanche_sd.data.mnist import MNIST
from avalanche_sd.plugins.class_incremental.plugin import classifier_of
from avalanche_sd.protocol import Score, validate
from avalanche_sd.streams import TensorBatches, split_cifar100
from avalanche_sd.streams.tasks import Normalisation, split_classes
from tests.support import ROOT
from tests.support.data_copies import write_cifar_pickles
from tests.support.runs import assert_same_run, curves_in, interrupt, results_in
from tests.support.training import build

pytestmark = [
    pytest.mark.usefixtures("empty_folder", "blank_figures"),
    pytest.mark.filterwarnings("ignore:These layers are full", "ignore:.*CIFAR-100"),
]

SMALL = ["benchmark.scenario=class-incremental", "benchmark.first_tasks=2", "train.epochs=2"]
MLP = ["model={name: mlp, hidden: [16]}", "method.threshold=0.5"]
SOURCE = """
import torch
from avalanche.benchmarks import nc_benchmark


def blobs(task_labels=False):
    labels = torch.arange(4).repeat(10)
    data = torch.utils.data.TensorDataset(torch.eye(8)[labels] + 0.1 * torch.randn(40, 8), labels)
    data.targets = labels.tolist()
    return nc_benchmark(data, data, 2, task_labels, shuffle=False)
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_cifar_pickles(tmp_path_factory.mktemp("data") / "cifar-100-python", (3, 2))


def run(*words):
    return main(["run", *map(str, words), "--device=cpu"])


def test_labels_go_on_from_task_to_task_and_no_task_label_tells_them_apart(data):
    options = {"data": data, "class_order": [7, 3, 9, 1]}
    by_task = split_cifar100(2, **options).test_stream[1]
    by_class = split_cifar100(2, scenario="class-incremental", **options).test_stream[1]
    assert (by_class.classes_in_this_experience, list(by_class.task_labels)) == ([2, 3], [0])
    for (x, y, _), (same, label, task) in zip(by_task.dataset, by_class.dataset, strict=True):
        assert torch.equal(x, same)
        assert (label, task) == (y + 2, 0)


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("gpm-sd", ["model={name: reduced-resnet18, width: 2}", "classifier.drift_ridge=1"]),
        ("adns", ["model.width=2", "method.head_epochs=1", "classifier.imprint_scale=4"]),
        ("lwf", [MLP[0], "classifier.name=nearest-mean"]),
        ("gpm-sd", [*MLP, "method.softness=0.01", "method.lwf.alpha=10"]),
        ("der", [MLP[0], "method.mem_size=20"]),
        ("icarl", ["model={name: reduced-resnet18, width: 2}", "method.mem_size=40"]),
    ],
)
def test_a_run_resumes_and_loads_with_its_classifier(method, words, data, monkeypatch):
    words = [f"cifar100-10-short/{method}", *SMALL, *words, "--data", data]
    assert run(*words, "--out", "whole") == 0
    interrupt(monkeypatch, 2, 2)
    assert [run(*words, "--out", "parts") for _ in range(2)] == [130, 0]
    assert_same_run("whole", "parts")
    results, model = results_in("whole"), load_run("whole")
    assert results["scenario"] == "class-incremental"
    assert results["classifier"] == results["config"]["classifier"]

    benchmark = split_cifar100(data=data, scenario="class-incremental")
    for experience, reported in zip(
        benchmark.test_stream, results["accuracy_matrix"][-1], strict=False
    ):
        x, y, _ = experience.dataset.collate_fn(list(experience.dataset))
        scores = model(x)
        assert torch.equal(scores, load_run("parts")(x))
        assert scores.argmax(1).max() < 20 or (method, results["predicts_by"]) == ("der", "head")
        assert 100 * (scores.argmax(1) == y).double().mean() == pytest.approx(reported)

    Path("parts/results.json").unlink()  # as if it was stopped after its last task
    assert run(*words, "--out", "parts") == 0
    assert results_in("parts")["validation_acc"] == results["validation_acc"]


def test_each_part_of_the_best_cold_start_changes_its_training(data):
    trained = {}
    for name, words in {
        "best": ["cifar100-10-cold-short/best"],
        "projection": ["cifar100-10-cold-short/best", "method.lwf=false"],
        "distillation": ["cifar100-10-cold-short/lwf"],
        "full": ["cifar100-10-cold/best"],
    }.items():
        assert run(*words, *SMALL, "model.width=2", "--data", data, "--out", name) == 0
        trained[name] = load_run(name).model.conv1.weight
    assert not torch.equal(trained["best"], trained["projection"])
    assert not torch.equal(trained["best"], trained["distillation"])
    assert results_in("best")["state_bytes"] > results_in("projection")["state_bytes"]
    assert results_in("full")["predicts_by"] == "lda"
    assert main(["report", "best"]) == 0
    assert "lwf.alpha=" in Path("best/report/table.md").read_text("utf-8")


def test_the_report_names_the_scenario_and_each_classifier(data, capsys):
    words = ["cifar100-10-short/gpm", *SMALL, *MLP, "--data", data]
    assert run(*words, "train.epochs=0", "--out", "out/frozen") == 0
    assert "Class-incremental: the model predicts by ridge" in capsys.readouterr().out
    assert run(*words, "classifier=false", "--out", "out/head") == 0
    assert results_in("out/head")["classifier"] is None
    assert main(["report", "out"]) == 0
    table = Path("out/report/table.md").read_text()
    assert all(text in table for text in ("mlp, class-incremental", "| ridge", "| its head"))
    assert 0 < table.index(" Last |") < table.index(" Average |") < table.index(" ACC |")
    assert "Method & Last & Average" in Path("out/report/table.tex").read_text()
    assert "null" not in table


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["digits/gpm", SMALL[0]], "cannot be class-incremental"),
        (["cifar100-10/trgp-sd", SMALL[0]], "trgp needs task labels"),
        (["cifar100-10/gpm", "benchmark.first_classes=50"], "benchmark.first_classes: the heads"),
        (["digits/gpm", "benchmark.class_order=shuffled"], "has all classes"),
        (["digits/naive", "method.name=icarl"], "icarl needs a class-incremental benchmark"),
        (["digits/gpm", "train.epochs=0"], "train.epochs: should be greater"),
        (["cifar100-10/gpm", SMALL[0], "classifier.name=knn"], "classifier.name: should be"),
    ],
)
def test_bad_configs(words, message, capsys):
    assert run(*words) == 2
    assert message in capsys.readouterr().err


def make_it_older(folder, is_finished):
    """Take out of a run without a classifier all that a release before the classifier lacked."""
    config = yaml.safe_load((folder / "run.yaml").read_text())
    del config["classifier"]
    (folder / "run.yaml").write_text(yaml.safe_dump(config | {"version": 1}))
    results = results_in(folder)
    del results["scenario"], results["classifier"], results["config"]["classifier"]
    (folder / "results.json").write_text(json.dumps(results))
    if not is_finished:
        (folder / "results.json").unlink()


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("task_labels", [False, True])
def test_an_older_run_is_not_taken_for_one_with_the_classifier(task_labels, is_finished, capsys):
    Path("blobs.py").write_text(SOURCE)
    benchmark = f"benchmark={{name: 'blobs.py:blobs', arguments: {{task_labels: {task_labels}}}}}"
    words = ["digits/gpm", benchmark, *MLP, "train.epochs=1"]
    assert run(*words, "classifier=false", "--out", "old") == 0
    make_it_older(Path("old"), is_finished)
    assert run(*words, "--out", "old") == (0 if task_labels else 2)
    assert ("by passing old/run.yaml" in capsys.readouterr().err) != task_labels
    assert run("old/run.yaml", "--out", "old") == 0
    assert run(*words, "classifier=false", "--out", "old") == 0
    assert not results_in("old").get("classifier")
    assert run(*words, "--out", "new") == 0
    assert bool(results_in("new")["classifier"]) != task_labels


@pytest.mark.parametrize("task_labels", [False, True])
def test_a_run_from_before_drift_correction_is_not_taken_for_one_with_it(task_labels, capsys):
    Path("blobs.py").write_text(SOURCE)
    benchmark = f"benchmark={{name: 'blobs.py:blobs', arguments: {{task_labels: {task_labels}}}}}"
    words = ["digits/gpm", benchmark, *MLP, "train.epochs=1", "--out", "old"]
    assert run("digits/gpm", *words[1:-2], "classifier.drift_ridge=null", *words[-2:]) == 0
    assert run(*words) == (0 if task_labels else 2)
    assert ("classifier.drift_ridge (null there" in capsys.readouterr().err) != task_labels


@pytest.mark.parametrize(("task_labels", "folders"), [(False, 2), (True, 1)])
def test_such_a_run_is_trained_again_only_if_it_has_a_classifier(task_labels, folders):
    Path("blobs.py").write_text(SOURCE)
    benchmark = f"benchmark={{name: 'blobs.py:blobs', arguments: {{task_labels: {task_labels}}}}}"
    words = ["digits/gpm", benchmark, *MLP, "train.epochs=1"]
    assert run(*words, "classifier.drift_ridge=null") == run(*words) == 0
    assert len(list(Path("runs").rglob("results.json"))) == folders


@pytest.mark.parametrize(("own", "expected"), [(90.0, "head"), (50.0, "ridge")])
def test_a_baseline_predicts_by_what_does_better_on_validation_data(own, expected, monkeypatch):
    def validate(strategy, _):
        is_own = not classifier_of(strategy).state_dict()["own_head"]
        return Score(0.0, own if is_own else 70.0)

    monkeypatch.setattr("avalanche_sd.experiments.running.classifying.validate", validate)
    Path("blobs.py").write_text(SOURCE)
    assert run("digits/replay", "benchmark={name: 'blobs.py:blobs'}", MLP[0], "--out", "out") == 0
    assert results_in("out")["predicts_by"] == expected
    stored = torch.load("out/checkpoint.pt", weights_only=True)
    assert bool(stored["classifier"]["state"]["own_head"]) == (expected == "ridge")
    assert torch.equal(load_run("out").model.fc2.weight, stored["model"]["fc2.weight"])


def test_a_large_first_task_and_a_class_order(data):
    stream = split_cifar100(3, data=data, first_classes=50, class_order="shuffled").test_stream
    assert [len(each.classes_in_this_experience) for each in stream] == [50, 25, 25]
    keys = ["tasks=3", "first_classes=6", "class_order=[9,8,7,6,5,4,3,2,1,0]"]
    words = ["cifar100-10-short/gpm", *SMALL, *MLP, *(f"benchmark.{key}" for key in keys)]
    assert run(*words, "--data", data, "--out", "out") == 0
    results = results_in("out")
    (first,), (old, new) = results["accuracy_matrix"]
    assert results["last_acc"] == pytest.approx((6 * old + 2 * new) / 8)
    assert results["average_acc"] == pytest.approx((first + results["last_acc"]) / 2)
    assert curves_in("out")["accuracy/last"][-1] == (2, pytest.approx(results["last_acc"]))
    assert load_run("out")(torch.zeros(1, 3, 32, 32)).shape == (1, 10)


@pytest.mark.parametrize(
    ("kind", "optimizer", "rate"),
    [(GPMSD, torch.optim.SGD, 0.05), (AdamNSCLSD, torch.optim.Adam, 0.001)],
)
def test_split_mnist_reaches_85_percent(kind, optimizer, rate, real_data):
    mnist, random = MNIST.load(ROOT / real_data), np.random.default_rng(1)
    groups = random.permutation(10).reshape(5, 2).tolist()
    train = mnist.train.take(random.permutation(len(mnist.train.labels))[:12_000])
    data, scale = mnist.of(train, mnist.test, ""), Normalisation([0.1307 * 255], [0.3081 * 255])
    benchmark = split_classes(data, groups, scale, 0, 1, scenario="class-incremental")
    model = SimpleMLP()
    options = {"train_epochs": 2, "train_mb_size": 64, "eval_mb_size": 500}
    own = optimizer(model.parameters(), rate)
    strategy = build(kind, model, own, plugins=[TensorBatches()], **options)
    strategy.train(benchmark.train_stream)
    assert fmean(validate(strategy, task.dataset).accuracy for task in benchmark.test_stream) >= 85


def test_the_example_on_avalanches_split_cifar100(data, monkeypatch, capsys):
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *args: True)
    words = ["--data", str(data.parent), "--tasks=2", "--epochs=1", "--out=out", "--device=cpu"]
    monkeypatch.setattr(sys, "argv", ["example", *words])
    runpy.run_path(str(ROOT / "examples/split_cifar100.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-4:-1]]
    assert [row[0] for row in rows] == ["Naive", "LwF", "GPM+SD"]
    for name, accuracy, _ in rows:
        curve = curves_in(f"out/{name}")["Top1_Acc_Stream/eval_phase/test_stream/Task000"]
        assert 100 * curve[-1][1] == pytest.approx(float(accuracy), abs=0.06)
