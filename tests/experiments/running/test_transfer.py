"""Forward transfer, against the accuracies of models that are built and loaded separately."""

import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch

from avalanche_sd import load_run
from avalanche_sd.cli import main
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.running import catalog, transfer
from tests.support.runs import QUICK, interrupt, results_in

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_forward_transfer_follows_its_definition():
    for tasks in (1, 2, 3):  # each run goes on from the one before
        assert (
            main(["run", "digits/gpm", *QUICK, f"benchmark.first_tasks={tasks}", "--out=out"]) == 0
        )
        shutil.copytree("out", str(tasks))
    config = Config(**documents.load("3/run.yaml"))
    stream = catalog.build_benchmark(config, None).test_stream

    def accuracy(model, task):
        examples = stream[task].dataset.examples
        inputs, labels, _ = examples.batch(torch.arange(len(examples)))
        return 100 * (model(inputs).argmax(1) == labels).float().mean().item()

    untrained = catalog.build_model(config, config.benchmark.facts)
    gains = [accuracy(load_run(str(t)).model, t) - accuracy(untrained, t) for t in (1, 2)]
    assert results_in("3")["fwt"] == pytest.approx(fmean(gains), abs=1e-4)
    assert any(gains)
    assert results_in("1")["fwt"] is None


def test_a_method_with_parameters_for_each_task_has_none():
    assert main(["run", "digits/trgp", *QUICK, "--out=out"]) == 0
    assert results_in("out")["fwt"] is None


MODELS = """
from torch import nn

class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.3))

def noisy():
    return nn.Sequential(nn.Flatten(), Noisy(256, 10))

def lazy():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(10))
"""


@pytest.mark.parametrize("model", ["noisy", "lazy"])
def test_measuring_it_changes_no_training_and_survives_a_stop(model, monkeypatch):
    Path("models.py").write_text(MODELS)
    words = ["run", "digits/naive", *QUICK, f"model.name=models.py:{model}"]
    assert main([*words, "--out=whole"]) == 0
    interrupt(monkeypatch, task=3, epoch=1)
    assert [main([*words, "--out=broken"]) for _ in range(2)] == [130, 0]
    assert results_in("broken")["fwt"] == results_in("whole")["fwt"]
    monkeypatch.setattr(transfer, "measure_untrained", lambda _: [])
    assert main([*words, "--out=unmeasured"]) == 0
    assert results_in("unmeasured")["accuracy_matrix"] == results_in("whole")["accuracy_matrix"]
