"""A stored figure is reused only for the same experiment, and other people's files stay."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from avalanche_sd.cli import main
from avalanche_sd.experiments.config import documents, yaml_text
from avalanche_sd.experiments.reports.benchmarks import benchmarks_in
from avalanche_sd.experiments.reports.finding import find_runs
from tests.support import ROOT
from tests.support.data_copies import write_mnist
from tests.support.own_parts import edit
from tests.support.runs import results_in

pytestmark = pytest.mark.usefixtures("empty_folder", "blank_figures")

BRIEF = ["train.epochs=1", "benchmark.first_tasks=1", "--device=cpu"]
SOURCE = """
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from torch import nn

from avalanche_sd.streams import permuted_digits

WIDTH = 8
def Net(): return nn.Sequential(nn.Flatten(), nn.Linear(256, WIDTH), nn.Linear(WIDTH, 10))
def digits(): return permuted_digits(2)
class Plugin(SupervisedPlugin): pass
class Strategy(Naive): pass
"""
OWN = [
    "model.name=own.py:Net",
    "benchmark.name=own.py:digits",
    "method.name=own.py:Strategy",
    "plugins=[{name: 'own.py:Plugin'}]",
]


@pytest.mark.parametrize("override", OWN)
def test_edited_code_is_another_experiment(override, capsys):
    Path("own.py").write_text(SOURCE)
    words = ["run", "digits/naive", override, *BRIEF]
    assert main(words) == main(words) == 0
    (first,) = Path("runs").rglob("results.json")
    edit("own.py", SOURCE.replace("8", "16"))
    assert main([*words, "seed=1"]) == main(words) == 0
    assert len(list(Path("runs").rglob("results.json"))) == 3
    assert main([*words, f"--out={first.parent}"]) == 2
    assert "before you edited its code" in capsys.readouterr().err
    assert main(["report", "runs"]) == 0
    assert Path("runs/report/table.md").read_text("utf-8").count("code=") == 2


def test_a_released_run_of_ones_own_model_is_still_found():
    Path("own.py").write_text(SOURCE)
    words = [OWN[0], OWN[3], *BRIEF[:2]]
    folder = Path("runs/digits/naive/seed0-older")
    assert main(["run", "digits/naive", *words, f"--out={folder}"]) == 0
    stored = yaml.safe_load((folder / "run.yaml").read_text())
    del stored["model"]["code"], stored["plugins"][0]["code"]
    (folder / "run.yaml").write_text(yaml.dump(stored))
    assert main(["run", "digits/naive", *words]) == 0
    assert [file.parent for file in Path("runs").rglob("results.json")] == [folder]


def test_a_finished_run_is_not_reused_for_other_data(capsys):
    for seed, name in enumerate(["first", "second"]):
        for number, pixels in enumerate(np.random.default_rng(seed).integers(256, size=(24, 4, 4))):
            (folder := Path(name, "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype("uint8")).save(folder / f"{number}.png")
    settings = ["benchmark={name: folders, tasks: 1, size: 4}", *BRIEF]
    for words, out in [
        (["run", "digits/gpm"], "out/gpm/seed0"),
        (["compare", "digits", "--methods=gpm", "--seeds=0"], "out"),
    ]:
        assert main([*words, *settings, "--data=first", f"--out={out}"]) == 0
        assert main([*words, *settings, "--data=second", f"--out={out}"]) == 2
        assert "began on other data" in capsys.readouterr().err


def test_a_run_on_given_data_is_not_reused_for_the_downloaded_data(monkeypatch, capsys):
    def download(root, **_):
        shutil.copytree("downloaded", Path(root, "MNIST/raw"), dirs_exist_ok=True)

    import_module("avalanche.benchmarks")  # it subclasses MNIST, so it must precede the patch
    (file,) = write_mnist(Path("downloaded")).glob("train-labels*")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setattr("torchvision.datasets.MNIST", download)
    words = ["run", "pmnist-short/naive", *BRIEF]
    assert main([*words, "--data=downloaded"]) == main(words) == 0
    content = file.read_bytes()
    file.write_bytes(content[:8] + content[:7:-1])
    assert main(words) == 2
    assert "began on other data" in capsys.readouterr().err


@pytest.mark.parametrize("recorded", ["pmnist-short/naive", "cifar100-10/gpm"])
def test_a_run_on_a_copy_of_the_published_data_is_shown_without_it(recorded, monkeypatch, capsys):
    monkeypatch.delattr("avalanche_sd.data.locate.Source.load")
    Path("out").mkdir()
    shutil.copy(ROOT / f"benchmarks/results/{recorded}-seed0.json", "out/results.json")
    Path("out/run.yaml").write_text(yaml.dump(results_in("out")["config"]))
    assert main(["run", "out/run.yaml", "--out=out"]) == 0
    assert f"{results_in('out')['acc']:.1f}" in capsys.readouterr().out


NOISY = """
import pathlib, random, torch
from avalanche.benchmarks import nc_benchmark

def points(seed):
    labels = torch.arange(4).repeat(5)
    noise = float(pathlib.Path("noise.txt").read_text()) * random.random() * torch.randn(20, 4)
    data = torch.utils.data.TensorDataset(torch.eye(4)[labels] + noise, labels)
    data.targets = labels.tolist()
    return nc_benchmark(data, data, 2, False, seed=seed)
"""


def test_ones_own_data_is_told_from_what_the_seed_does_to_it(capsys):
    Path("noisy.py").write_text(NOISY)
    words = ["run", "digits/naive", "benchmark.name=noisy.py:points", *BRIEF]
    for seed, noise in enumerate(["0.1", "0.1", "0.1", "0.5"]):
        Path("noise.txt").write_text(noise)
        assert main([*words, f"seed={seed}"]) == 0
    benchmarks = benchmarks_in(find_runs(Path("runs")).results)
    assert sorted(sorted(each.groups[0].by_seed) for each in benchmarks) == [[0, 1, 2], [3]]
    assert main([*words, "seed=3"]) == 0
    assert main([*words, "seed=0"]) == 2
    assert "began on other data" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["epoch.pt", "checkpoint.previous.pt", "checkpoint.pt"])
def test_a_users_file_in_the_folder_stays(name, capsys):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert main(["run", "digits/naive", *BRIEF, "--out=out"]) == 2
    assert "delete" not in capsys.readouterr().err.lower()
    assert [file.read_text() for file in Path("out").iterdir()] == ["mine"]


def test_other_tools_files_and_a_runs_curves_are_left_alone(capsys):
    assert main(["run", "digits/naive", *BRIEF, "--out=runs/ours"]) == 0
    Path("runs/theirs").mkdir()
    Path("runs/theirs/results.json").write_text(json.dumps({"accuracy": 0.5}))
    Path("runs/log-seed0.json").write_text('{"step": 1}\n{"step": 2}\n')
    assert main(["report", "runs"]) == 0
    assert f"{results_in('runs/ours')['acc']:.1f}" in Path("runs/report/table.md").read_text(
        "utf-8"
    )

    files = sorted(Path("runs/ours").iterdir())
    assert main(["compare", "digits", "--seeds=0", *BRIEF, "--out=runs/ours"]) == 2
    assert "folder of a single run" in capsys.readouterr().err
    assert sorted(Path("runs/ours").iterdir()) == files


def test_a_method_file_is_trained_as_written_or_refused(capsys):
    Path("hidden=8.yaml").write_text("extends: digits/gpm\nmodel: {hidden: [8]}")
    assert main(["compare", "digits", "--methods", "gpm,hidden=8.yaml"]) == 2
    assert "hidden=8.yaml sets another benchmark or model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "value"),
    [("010", 10), ("08", 8), ("-007", -7), ("1_000", 1000), ("00.5", 0.5), ("1:30", "1:30")],
)
def test_numbers_mean_what_people_type(text, value):
    assert documents.parse_override(f"key={text}") == ("key", value)
    assert yaml_text.parse(yaml_text.dump({"key": text}), "") == [{"key": text}]
