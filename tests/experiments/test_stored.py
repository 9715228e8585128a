"""What users stored with a release still opens. The files in ``stored/`` are never regenerated."""

import copy
import json
import shutil

import pytest
import torch
from torch import nn

from avalanche_sd import GPM, Projector, SpaceDecoupling, load_checkpoint, load_run
from avalanche_sd.cli import main
from avalanche_sd.models import MLP
from avalanche_sd.streams import permuted_digits
from tests.support import ROOT
from tests.support.algebra import assert_same_space
from tests.support.runs import curves_in, results_in
from tests.support.training import assert_no_leak, build, weights

FORMAT_1 = ROOT / "tests/stored/format-1"


@pytest.mark.parametrize(
    ("file", "decoupling", "spaces"),
    [
        ("gpm.pt", None, {"S": 3}),
        ("gpm-sd.pt", SpaceDecoupling(), {"S": 3, "I": 1, "R": 2}),
    ],
)
def test_projector_state_of_format_1(file, decoupling, spaces):
    # Its first task spanned axes 0 and 1, and its second axes 1 and 2.
    axes = torch.eye(6)
    model = nn.Sequential(nn.Linear(6, 3, bias=False), nn.BatchNorm1d(3))
    projector = Projector(model, threshold=1.0, decoupling=decoupling)
    projector.load_state_dict(torch.load(FORMAT_1 / file, weights_only=True))

    assert spaces.items() <= projector.dimensions()["0"].items()
    assert_same_space(projector.basis("0"), axes[:, :3], atol=1e-6)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    projector.attach(optimizer)
    model(torch.randn(8, 6)).square().sum().backward()
    optimizer.step()
    assert model[1].weight.tolist() == [1, 1, 1]

    projector.remember([axes[2:4]])
    assert_same_space(projector.basis("0"), axes[:, :4], atol=1e-6)


@pytest.mark.parametrize("variant", ["sgp", "trgp-sd", "adam-nscl-sd", "adns"])
def test_the_other_methods_state_of_format_1(variant):
    # Beside the state, each file holds what the projector answered when it was saved.
    stored = torch.load(FORMAT_1 / f"{variant}.pt", weights_only=True)
    model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 3))
    model.load_state_dict(stored["model"])
    method = variant.removesuffix("-sd")
    settings = {"distillation": 0} if method == "adns" else {}
    decoupling = SpaceDecoupling() if method != variant else None
    projector = Projector(model, method, decoupling=decoupling, **settings)
    projector.load_state_dict(stored["projector"])

    assert projector.dimensions() == stored["dimensions"]
    assert projector.overlaps() == {}
    torch.testing.assert_close(projector.state_dict()["layers"], stored["projector"]["layers"])
    assert_same_space(projector.basis("0"), stored["basis"], atol=1e-5)
    torch.testing.assert_close(projector.export(1).eval()(stored["inputs"]), stored["outputs"])
    assert projector.penalty().item() == pytest.approx(stored["penalty"], rel=1e-5)


@pytest.fixture
def run_folder(tmp_path):
    """A finished run of three tasks, with the checkpoint that it had after the second."""
    return shutil.copytree(FORMAT_1 / "run", tmp_path / "run")


def rerun(folder):
    return main(["run", str(folder / "run.yaml"), "--out", str(folder), "--device=cpu"])


def test_config_and_results_of_format_1(run_folder, capsys):
    assert rerun(run_folder) == 0
    assert "GPM+SD 81.8 -4.7" in " ".join(capsys.readouterr().out.split())
    assert not list(run_folder.glob("events.*")), "a finished run was trained again"


def test_a_strategys_checkpoint_of_format_1():
    benchmark, model = permuted_digits(tasks=3), MLP(256, hidden=[4])
    strategy = build(GPM, model, torch.optim.Adam(model.parameters()), threshold=0.5)
    assert load_checkpoint(strategy, FORMAT_1 / "strategy.pt", benchmark.train_stream) == 2
    assert strategy.optimizer.state[model.fc1.weight]["step"] == 2 * 41
    assert strategy.optimizer.param_groups[0]["lr"] == 0.01
    before = weights(model)
    projector = copy.deepcopy(strategy.projector)
    strategy.train(benchmark.train_stream[2])
    projector.model = model
    assert_no_leak(projector, before)


@pytest.mark.parametrize("stored", ["format-1/unfinished", "format-2/unfinished-inflora"])
def test_an_epochs_checkpoint_of_a_release(stored, tmp_path, capsys):
    """It was stopped in the second epoch of the second task, and went on to the stored results."""
    folder = shutil.copytree(FORMAT_1.parent / stored, tmp_path / "run")
    assert rerun(folder) == 0
    assert "Resuming after epoch 1 of task 2" in capsys.readouterr().err
    expected = json.loads((folder / "expected.json").read_text())
    assert results_in(folder)["accuracy_matrix"][1] == pytest.approx(expected, abs=1.5)


def test_a_run_of_format_1_loads_for_prediction(run_folder):
    dataset = permuted_digits().test_stream[1].dataset
    x, y, _ = dataset.collate_fn(list(dataset))
    accuracy = 100 * (load_run(run_folder)(x, 1).argmax(1) == y).double().mean()
    assert accuracy == pytest.approx(results_in(run_folder)["accuracy_matrix"][1][1], abs=0.6)


def test_checkpoint_of_format_1(run_folder, capsys):
    file = run_folder / "results.json"
    stored = json.loads(file.read_text())
    file.unlink()

    assert rerun(run_folder) == 0
    resumed = json.loads(file.read_text())
    assert "Resuming after task 2" in capsys.readouterr().err
    assert resumed["accuracy_matrix"][:2] == stored["accuracy_matrix"][:2]
    # Other processors round otherwise, which may move a few of the 360 test images.
    assert resumed["accuracy_matrix"][2] == pytest.approx(stored["accuracy_matrix"][2], abs=1.5)
    assert resumed["dimensions"][2]["fc1"]["S"] > stored["dimensions"][1]["fc1"]["S"]
    assert [step for step, _ in curves_in(run_folder)["accuracy/ACC"]] == [1, 2, 3]
    assert [list(layers) for layers in resumed["overlaps"][:2]] == [[], []]
    assert resumed["overlaps"][2]["fc1"]["tolerance"] == 0.999
