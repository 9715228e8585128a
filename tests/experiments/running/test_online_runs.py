"""The command line on a user's benchmark whose training stream is online."""

import sys
from pathlib import Path

import pytest
import torch
from avalanche.training.plugins.clock import Clock

from avalanche_sd import load_run
from avalanche_sd.cli import main
from tests.support.own_parts import SOURCE
from tests.support.runs import assert_same_run, results_in

ONLINE = """
from avalanche.benchmarks import CLScenario, OnlineCLScenario, split_online_stream
from avalanche.benchmarks.scenarios.online import split_continuous_linear_decay_stream
from avalanche_sd.streams import permuted_digits


def online(form="new", boundaries=True, size=16, tasks=None):
    whole = permuted_digits(2) if form == "digits" else blobs(0.4, 0)
    train, test = whole.train_stream, whole.test_stream
    if form == "scenario":
        return OnlineCLScenario([train, test], None, size, access_task_boundaries=boundaries)
    if form == "blended":
        return CLScenario([split_continuous_linear_decay_stream(train, size, 4, 3, True), test])
    train = [train[task] for task in tasks] if tasks else train
    stream = split_online_stream(train, size, access_task_boundaries=boundaries)
    if form == "new":
        return CLScenario([stream, test])
    whole.train_stream = stream
    return whole
"""
OWN_MODEL = ["model={name: 'cut.py:Net', arguments: {inputs: 12}}", "train.batch_size=8"]


@pytest.fixture(autouse=True)
def _own_file(empty_folder):
    Path("cut.py").write_text(SOURCE + ONLINE)
    yield
    sys.modules.pop("cut", None)


def run(method, arguments, *more, out="out"):
    benchmark = f"benchmark={{name: 'cut.py:online', arguments: {{{arguments}}}}}"
    words = [f"digits/{method}", benchmark, "train.epochs=1", *more, "--device=cpu"]
    return main(["run", *words, f"--out={out}"])


@pytest.mark.filterwarnings("default:This online stream hides")
@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("naive", "form: scenario"),
        ("gpm-sd", "form: replaced, boundaries: false"),
        ("trgp-sd", "form: new"),
        ("trgp-sd", "form: new, boundaries: false"),
    ],
)
def test_the_figures_are_those_of_the_whole_tasks(method, arguments):
    assert run(method, arguments, *OWN_MODEL, "train.lr=0.5") == 0
    results, cut = results_in("out"), sys.modules["cut"]
    assert [len(row) for row in results["accuracy_matrix"]] == [1, 2, 3]
    # Each task's 40 examples come in experiences of 16, 16 and 8, and so in five batches.
    assert torch.load("out/checkpoint.pt")["steps"] == 15

    torch.manual_seed(0)
    tasks, model = cut.blobs(0.4, 0).test_stream, cut.Net(12)
    for experience in tasks:
        model.heads.adaptation(experience)
    trained, accuracies = load_run("out", model), []
    for task, experience in enumerate(tasks):
        x, y, _ = experience.dataset.collate_fn(list(experience.dataset))
        accuracies.append(100 * float((trained(x, task).argmax(1) == y).double().mean()))
    assert results["accuracy_matrix"][-1] == pytest.approx(accuracies)
    assert results["acc"] == pytest.approx(sum(accuracies) / 3)
    assert results["acc"] > 70


def test_a_stopped_run_starts_again_and_ends_the_same(monkeypatch, capsys):
    words, end = (
        ["gpm-sd", "form: digits, size: 500", "model.hidden=[24]"],
        Clock.after_training_exp,
    )

    def end_or_stop(self, strategy, **kwargs):
        end(self, strategy, **kwargs)
        if self.train_exp_counter == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Clock, "after_training_exp", end_or_stop)
        assert run(*words, out="parts") == 130
    assert run(*words, out="parts") == run(*words, out="whole") == 0
    assert "Starting again: checkpoints hold no state of an online" in capsys.readouterr().err
    assert results_in("whole")["validation_acc"] > 20
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    ("method", "arguments", "more", "message"),
    [
        ("gpm", "form: blended", [], "blends the tasks"),
        ("gpm", "tasks: [1, 0]", [], "in the order of its test stream"),
        ("gpm", "", ["train.schedule=cosine"], "Set train.schedule=constant."),
        ("replay", "", [], "would take each small experience"),
        ("gpm", "", ["method.lwf=true"], "would take each small experience"),
    ],
)
def test_what_would_give_wrong_figures_is_refused(method, arguments, more, message, capsys):
    assert run(method, arguments, *OWN_MODEL, *more) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
