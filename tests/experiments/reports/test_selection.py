"""Choosing settings on validation data, and the table for a paper."""

import csv
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from avalanche_sd.cli import main
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.reports.benchmarks import Benchmark
from avalanche_sd.experiments.reports.groups import Group
from avalanche_sd.experiments.reports.result import Result
from avalanche_sd.experiments.reports.selection import selected
from avalanche_sd.experiments.running.folder import METHOD_MARK, RunFolder
from tests.support.made_up_results import write
from tests.support.runs import QUICK, results_in

pytestmark = pytest.mark.usefixtures("empty_folder", "blank_figures")
SELECT = ["--select", "validation"]


def run(preset, seed, validation, test, *overrides):
    return write(preset, seed, [[test], [test, test]], *overrides, validation_acc=validation)


def table():
    with Path("out/report/table.csv").open() as file:
        return {row["Method"]: row for row in csv.DictReader(file)}


@pytest.fixture
def grid():
    """The test scores favour other points than the validation scores do."""
    for rate, validation, test in [(0.01, 70, 91.1), (0.1, 80, 60), (1, 75, 92.2)]:
        run("digits/gpm", 0, validation, test, f"train.lr={rate}")
        run("digits/gpm-sd", 0, 70 + rate, test - 30, f"train.lr={rate}")
    run("digits/gpm", 1, 10, 64, "train.lr=0.1")  # a seed that the others lack must not count
    run("digits/replay", 0, 50, 53.3)


def test_each_method_gets_one_row_at_its_best_point(grid, capsys):
    assert main(["report", "out", *SELECT]) == 0
    found = {name: (row["Chosen"], row["Seeds"], row["ACC"]) for name, row in table().items()}
    assert found == {
        "Replay": ("", "1", "53.3"),
        "GPM": ("lr=0.1", "2", "62.0"),
        "GPM+SD": ("lr=1.0 (the largest tried)", "1", "62.2"),
    }
    assert (table()["GPM+SD"]["Base"], table()["GPM+SD"]["Gain"]) == ("GPM", "2.2")
    texts = [Path(f"out/report/table.{suffix}").read_text() for suffix in ("md", "tex")]
    for text in (output := capsys.readouterr().out, *texts):
        assert "lr=1.0 (the largest tried)" in text
        assert "91.1" not in text
    assert "At the edge of the grid: GPM+SD." in output


def test_without_a_choice_a_grid_shows_its_validation_scores(grid, capsys):
    assert main(["report", "out"]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("75.0", "53.3", "--select"))
    assert "91.1" not in output
    headings = list(table()["GPM (lr=0.01)"])
    assert headings.index("Validation") < headings.index("ACC")
    assert table()["GPM (lr=0.01)"]["ACC"] == "91.1"
    assert "bold" not in Path("out/report/table.tex").read_text()


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 99)), min_size=1, max_size=6))
def test_no_test_score_affects_the_choice(scores):
    def choice(tests):
        groups = []
        for rate, ((validation, _), acc) in enumerate(zip(scores, tests, strict=True)):
            result = Result.model_construct(acc=acc, validation_acc=validation)
            groups.append(Group("gpm", {"train.lr": rate}, {0: result}, files=[Path("x")]))
        (best,) = next(selected([Benchmark("", groups)])).groups
        return best.settings["train.lr"]

    validations, tests = zip(*scores, strict=True)
    assert choice(tests) == choice(tests[::-1]) == validations.index(max(validations))


def test_other_data_and_extensions_are_rows_and_never_candidates():
    run("digits/gpm", 0, 70, 1)
    run("digits/gpm", 0, 80, 2, "benchmark.validation=0.3")
    run("digits/gpm", 0, 90, 3, "method.extensions=flat-minima")
    run("digits/gpm", 0, 90, 4, "method.softness=0.1")
    assert main(["report", "out", *SELECT]) == 0
    assert sorted(row["ACC"] for row in table().values()) == ["1.0", "2.0", "3.0", "4.0"]


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_short_protocol_never_competes_with_the_full_one(is_marked):
    for number, protocol in enumerate(["pmnist", "pmnist-short"]):
        file = run(f"{protocol}/gpm", 0, 90 - number, 50 + number)
        folder = Path("out", f"mine{number}" if is_marked else protocol, "gpm")
        folder.mkdir(parents=True)
        file.parent.rename(folder / "seed0")
        if is_marked:
            (folder / METHOD_MARK).write_text(protocol)
    assert main(["report", "out", *SELECT]) == 0
    paper = Path("out/report/table.tex").read_text()
    assert r"GPM & $50.0$ & $0.0$ & $51.0$ & $0.0$ \\" in paper
    assert "pmnist-short}" in paper


def test_the_only_point_that_did_not_fail_is_named_too():
    run("digits/gpm", 0, 70, 50, "train.lr=0.03")
    config = Config(**documents.load("digits/gpm", ["train.lr=9"]))
    RunFolder(Path("out/diverged"), config).write_config()
    assert main(["report", "out", *SELECT]) == 0
    assert table()["GPM"]["Chosen"] == "lr=0.03 (the smallest tried)"


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([(0, None)], "benchmark.validation=0.1"),
        ([(0, 50), (0, None)], "the run out/1 has none"),
        ([(0, 50), (1, 60)], "share no seed"),
    ],
)
def test_a_report_refuses_to_choose_blindly(runs, message, capsys):
    for epochs, (seed, validation) in enumerate(runs, 1):
        run("digits/gpm", seed, validation, 50, f"train.epochs={epochs}")
    assert main(["report", "out", *SELECT]) == 2
    assert message in capsys.readouterr().err


def test_a_comparison_without_validation_data_is_refused_before_it_trains(capsys):
    Path("mine.py").write_text(
        "from avalanche_sd.streams import permuted_digits\n"
        "def build(): return permuted_digits(tasks=2, validation=0)\n"
    )
    Path("mine.yaml").write_text("extends: digits/gpm\nbenchmark: {name: 'mine.py:build'}\n")
    for words in (["digits", "benchmark.validation=0"], ["mine.yaml"]):
        assert main(["compare", *words, "--methods=gpm", "--out=out", *SELECT]) == 2
        assert "benchmark.validation=0.1" in capsys.readouterr().err
    assert not Path("out").exists()


def test_further_seeds_run_only_at_the_chosen_point(runs_here, capsys):
    trained = runs_here
    Path("soft.yaml").write_text("method: {name: gpm, softness: 0.01, decoupling: true}")
    Path("hard.yaml").write_text("method: {name: gpm, decoupling: true}")
    words = ["compare", "digits", "--methods=soft.yaml,hard.yaml", "--seeds=3,1", "--out=out"]
    words += ["--grid=train.lr=1e-5,0.1,1e9", *QUICK, *SELECT]
    assert main(words) == 1  # the largest rate diverges
    assert trained[6:] == ["soft/train.lr=0.1/seed1", "hard/train.lr=0.1/seed1"]
    assert all(name.endswith("seed3") for name in trained[:6])
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("[")]
    assert sum(": validation ACC" in line and "BWT" not in line for line in lines) == 6

    *rows, _, _ = (compared := table()).values()
    scores = [results_in(f"out/hard/train.lr=0.1/seed{seed}")["acc"] for seed in (1, 3)]
    (hard,) = (row for row in rows if "0.01" not in row["Method"])
    assert float(hard["ACC"]) == pytest.approx(sum(scores) / 2, abs=1e-4)
    assert [row["Seeds"] for row in rows] == ["2", "2"]
    assert [row["Chosen"] for row in rows] == ["lr=0.1"] * 2  # no edge, as a larger one diverged
    assert main(["report", "out", *SELECT]) == 0
    assert list(table().values())[:2] == list(compared.values())[:2]

    del trained[:]
    assert main(words) == 1
    assert all("1000000000" in name for name in trained)


@pytest.fixture
def paper(grid):
    for seed in (0, 1):
        write("pmnist/gpm", seed, [[90], [80 + seed, 90]], validation_acc=1)
        write("pmnist/naive", seed, [[90], [85, 60]], validation_acc=1, method="_a & b^%")
    assert main(["report", "out", *SELECT]) == 0
    return Path("out/report/table.tex").read_text()


def test_latex_has_a_pair_of_columns_for_each_benchmark_and_the_best_in_bold(paper):
    assert r"Method & ACC & BWT & ACC & BWT \\" in paper
    assert (
        r"GPM & $62.0 \pm 2.8$ & {\boldmath$0.0 \pm 0.0$} & {\boldmath$85.2 \pm 0.4$} & "
        r"$-9.5 \pm 0.7$ \\"
    ) in paper
    assert r"GPM+SD & {\boldmath$62.2$} & {\boldmath$0.0$} & -- & -- \\" in paper
    assert all(fact in paper for fact in ("seeds: 1 (GPM: 2)", "stored examples: Replay"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_table_compiles_and_fits_a_column(paper):
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{out/report/table}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "paper"]
    log = subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL).stdout
    assert b"Overfull" not in log
