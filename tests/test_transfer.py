"""Forward transfer, against the accuracies of models that are built and loaded separately."""

from statistics import fmean

import pytest
import torch

from avalanche_sd import load_run
from avalanche_sd.cli import main
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.running import catalog
from helpers import QUICK, results_in

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_forward_transfer_follows_its_definition():
    for tasks in (1, 2, 3):
        words = [*QUICK, f"benchmark.first_tasks={tasks}", f"--out={tasks}"]
        assert main(["run", "digits/gpm-sd", *words]) == 0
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
