"""The results page says what the result files say."""

import json
import shutil

import pytest

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from benchmarks.page.__main__ import PAGES, rebuild
from tests.support import ROOT

TABLES = """
table:
  columns: [Method, Seeds, ACC, Published, ACC by seed, Gain by seed, Protected]
  rows:
    - {run: pmnist/gpm, control: true}
    - {run: pmnist/trgp, control: true}
    - {run: pmnist/gpm-sd train.lr=0.5}
    - {run: pmnist/trgp-sd}
"""


@pytest.fixture
def project(tmp_path):
    for name in (*PAGES, "benchmarks/tables.yaml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("Before\n<!-- table -->\nstale\n<!-- end -->\nAfter\n")
    (tmp_path / "benchmarks/tables.yaml").write_text(TABLES)
    return tmp_path


def finish(project, run, acc, sizes=({"S": 10}, {"S": 20}, {"S": 99})):
    preset, *overrides = run.split()
    results = json.loads((ROOT / "benchmarks/results/pmnist-short/gpm-seed0.json").read_text())
    results["config"] = Config(**documents.load(preset, overrides)).model_dump(mode="json")
    results |= {"acc": acc, "dimensions": [{"layer": spaces} for spaces in sizes]}
    folder = project / "runs" / run
    folder.mkdir(parents=True)
    (folder / "results.json").write_text(json.dumps(results))


def test_the_pages_are_up_to_date(tmp_path):
    for name in ("benchmarks", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "README.md", tmp_path)
    rebuild(tmp_path)
    for page in PAGES:
        assert (ROOT / page).read_text("utf-8") == (tmp_path / page).read_text("utf-8")


def test_runs_become_rows_with_gains_over_the_nearest_control(project):
    finish(project, "pmnist/gpm seed=0", 93.0)
    finish(project, "pmnist/gpm seed=2", 95.0)
    finish(project, "pmnist/trgp seed=0", 95.3)
    finish(project, "pmnist/gpm-sd train.lr=0.5", 92.0, [{"S": 9, "I_hat": 1, "R_hat": 3}] * 2)
    finish(project, "pmnist/trgp-sd train.epochs=1", 50.0)  # which no row asks for
    rebuild(project, [project / "runs"])
    lines = (project / "README.md").read_text("utf-8").splitlines()
    assert lines[:2] + lines[-2:] == ["Before", "<!-- table -->", "<!-- end -->", "After"]
    assert lines[4:-2] == [
        "| GPM | 0, 2 | 94.0 ± 1.4 | 93.91 / -3.0 | 93.0, 95.0 |  | 15 ± 0 |",
        "| TRGP | 0 | 95.3 | 96.34 / -0.8 |  |  | 15 |",
        "| GPM+SD | 0 | 92.0 |  |  | -3.3 | 4 |",
        "| TRGP+SD | not run |  |  |  |  |  |",
    ]
    assert (project / "benchmarks/results/pmnist/gpm-sd,lr=0.5-seed0.json").is_file()


def test_a_row_may_quote_an_argument_as_a_shell_needs_it(project):
    finish(project, "pmnist/gpm-sd train.milestones=[4,8]", 92.0)
    tables = project / "benchmarks/tables.yaml"
    tables.write_text("""table:
      columns: [Arguments, ACC]
      rows: [run: "pmnist/gpm-sd 'train.milestones=[4,8]'"]""")
    rebuild(project, [project / "runs"])
    row = "| `pmnist/gpm-sd 'train.milestones=[4,8]'` | 92.0 |"
    assert row in (project / "README.md").read_text("utf-8")
    assert (project / "benchmarks/results/pmnist/gpm-sd,milestones=[4,8]-seed0.json").is_file()


def test_a_result_without_a_row_is_refused(project):
    finish(project, "pmnist/gpm-sd train.lr=0.5", 92.0)
    rebuild(project, [project / "runs"])
    (project / "benchmarks/tables.yaml").write_text(TABLES.replace("0.5", "0.4"))
    with pytest.raises(InputError, match=r"No row .*gpm-sd,lr=0\.5-seed0\.json"):
        rebuild(project)
