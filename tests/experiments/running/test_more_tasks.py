"""Raising ``benchmark.first_tasks`` goes on from where a run stopped."""

import json
import shutil
from pathlib import Path

import pytest

from avalanche_sd import InputError, load_run
from avalanche_sd.cli import main
from tests.support import ROOT
from tests.support.data_copies import truncate, write_cifar_pickles
from tests.support.runs import assert_same_run, command, interrupt, results_in

pytestmark = [
    pytest.mark.usefixtures("empty_folder", "blank_figures"),
    pytest.mark.filterwarnings("ignore:These layers are full"),
]

BRIEF = ["train.epochs=1", "model.hidden=[8]", "benchmark.per_class.train=8", "--device=cpu"]
RESNET = "model={name: reduced-resnet18, width: 2}"
CLASSES = "benchmark.scenario=class-incremental"


def tasks(count):
    return f"benchmark.first_tasks={count}"


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("[!.]*")}


@pytest.mark.parametrize(
    "words",
    [
        ["digits/gpm", *BRIEF],
        ["digits/trgp-sd", *BRIEF],
        ["digits/replay", *BRIEF],
        ["cifar100-10-short/gpm", RESNET],
        ["cifar100-10-short/adns", "model.width=2", "method.head_epochs=1"],
        ["cifar100-10-short/gpm-sd", RESNET, CLASSES],
        ["cifar100-10-short/lwf", RESNET, CLASSES],
    ],
    ids=lambda words: words[0],
)
def test_a_run_that_is_lengthened_ends_as_an_unbroken_one(words, tmp_path, capsys):
    words = ["run", *words, "train.epochs=1", "--device=cpu"]
    if "cifar" in words[1]:
        words.append(f"--data={write_cifar_pickles(tmp_path / 'data')}")
    assert main([*words, tasks(3), "--out=whole"]) == main([*words, tasks(1), "--out=parts"]) == 0
    capsys.readouterr()
    assert main([*words, tasks(3), "--out=parts"]) == 0
    log = capsys.readouterr().err
    assert "Resuming after task 1 of 3" in log
    assert "task 1 of 3:" not in log
    assert_same_run("whole", "parts")
    assert Path("parts/run.yaml").read_text() == Path("whole/run.yaml").read_text()


def test_a_stopped_run_is_lengthened_and_a_lengthened_run_is_stopped(monkeypatch):
    words = ["run", "digits/gpm", *BRIEF, "train.epochs=2", "benchmark.tasks=4"]
    assert main([*words, "--out=whole"]) == 0
    interrupt(monkeypatch, 2, 2)
    assert main([*words, tasks(2), "--out=parts"]) == 130
    assert main([*words, tasks(3), "--out=parts"]) == 0
    shorter = results_in("parts")
    interrupt(monkeypatch, 4, 2)
    assert main([*words, "--out=parts"]) == 130
    assert results_in("parts") == shorter
    assert load_run("parts").tasks == 3
    assert main([*words, "--out=parts"]) == 0
    assert_same_run("whole", "parts")


def test_a_run_that_has_to_start_again_is_not_loaded_half_trained(monkeypatch):
    words = ["run", "digits/naive", *BRIEF, "--out=out"]
    assert main([*words, tasks(2)]) == 0
    Path("out/checkpoint.pt").unlink()
    interrupt(monkeypatch, 2, 1)
    assert main([*words, tasks(3)]) == 130
    assert len(results_in("out")["accuracy_matrix"]) == 2
    with pytest.raises(InputError, match="has started again"):
        load_run("out")


def test_the_default_folder_is_that_of_the_longest_run_that_can_go_on():
    for count, expected in [(2, [2]), (3, [3]), (2, [2, 3]), (2, [2, 3]), (4, [2, 4])]:
        assert main(["run", "digits/naive", *BRIEF, tasks(count)]) == 0
        runs = Path("runs/digits/naive").iterdir()
        assert sorted(len(results_in(each)["accuracy_matrix"]) for each in runs) == expected


def test_a_run_that_cannot_be_lengthened_keeps_its_results(capsys):
    assert main(command("naive", "out", tasks(2))) == 0
    truncate(Path("out/checkpoint.pt"))
    before = files_in("out")
    for words, message in [
        ([tasks(1)], "first_tasks (2 there, 1 here)"),
        ([tasks(3), "train.lr=0.5"], "another config: train.lr"),
        ([tasks(3)], "checkpoint.pt is damaged"),
    ]:
        assert main(command("naive", "out", *words)) == 2
        assert message in capsys.readouterr().err
        assert files_in("out") == before


def test_a_comparison_is_lengthened(runs_here, capsys):
    for count in (1, 2):
        words = ["digits", "--methods=gpm", "--seeds=0", *BRIEF, tasks(count), "--out=out"]
        assert main(["compare", *words]) == 0
    assert "Resuming after task 1 of 2" in capsys.readouterr().err
    assert len(results_in("out/gpm/seed0")["accuracy_matrix"]) == 2

    truncate(Path("out/gpm/seed0/checkpoint.pt"))
    assert main(["compare", *words[:-2], tasks(3), words[-1]]) == 1
    assert "1 of 1 runs failed" in capsys.readouterr().err
    assert len(results_in("out/gpm/seed0")["accuracy_matrix"]) == 2


def test_a_run_that_a_release_finished_is_found_and_lengthened(capsys):
    """``expected.json`` holds what that release gave for three tasks without a break."""
    folder = shutil.copytree(ROOT / "tests/stored/format-2/finished", "runs/digits/gpm/seed0-old")
    words = ["model.hidden=[4]", "method.threshold=0.5", "train.epochs=1", "--device=cpu"]
    assert main(["run", "digits/gpm", *words, tasks(3)]) == 0
    assert "Resuming after task 2 of 3" in capsys.readouterr().err
    results, expected = results_in(folder), json.loads(Path(folder, "expected.json").read_text())
    # Other processors round otherwise, which may move a few of the 360 test images.
    assert results["accuracy_matrix"][2] == pytest.approx(expected["last_row"], abs=1.5)
    assert results["fwt"] == pytest.approx(expected["fwt"], abs=1)
