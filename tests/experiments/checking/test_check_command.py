"""``avalanche-sd check`` passes where all is well, and fails where a step is wrong."""

from contextlib import nullcontext

import pytest
import torch

from avalanche_sd.cli import main
from avalanche_sd.engine.enforcement import step_plan
from avalanche_sd.experiments.checking import (
    CASES,
    MOST_PLUGIN_ERROR,
    PRECISIONS,
    guarantee,
    step_time,
)
from avalanche_sd.maths.operator import Operator
from avalanche_sd.maths.pairs import PairTerm
from tests.support.fake_device import FAKE, FakeDevice


@pytest.fixture(autouse=True)
def _small_timing(monkeypatch):
    for name, value in {"WIDTH": 2, "BATCH": 5, "STEPS": 1, "EPOCHS": {True: 2, False: 2}}.items():
        monkeypatch.setattr(step_time, name, value)


def rows_of(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    heading, _, *rows = filter(None, rows)
    return {row[0]: dict(zip(heading, row, strict=True)) for row in rows}


def test_the_methods_pass(device, tmp_path, capsys):
    """On the CPU, other tests compare every method with its formula, so four are enough here."""
    names = ["trgp", "gpm-two-sided", "adns-sd", "inflora"] if device.type == "cpu" else list(CASES)
    out = tmp_path / "new" / "check.md"
    assert (
        main(["check", "--device", device.type, "--out", str(out), "--methods", ",".join(names)])
        == 0
    )
    assert out.read_text(encoding="utf-8") == capsys.readouterr().out
    rows = rows_of(out.read_text(encoding="utf-8"))
    assert list(rows) == names
    assert {row["Result"] for row in rows.values()} == {"ok"}
    for name, row in rows.items():
        assert bool(row["Old outputs"]) == (name in ("gpm", "trgp", "inflora"))
        assert bool(row["both"]) == ("inflora" not in name)
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_projection_that_is_rounded_fails(monkeypatch, capsys):
    apply = Operator.apply_
    monkeypatch.setattr(Operator, "apply_", lambda *a: (rows := apply(*a)).copy_(rows.bfloat16()))
    assert main(["check", "--device=cpu", "--methods", "gpm,adam-nscl-sd"]) == 1
    rows = rows_of(capsys.readouterr().out)
    assert rows["gpm"]["Result"].startswith("FAILED: float32, TF32, autocast, both")
    assert rows["adam-nscl-sd"]["Result"].startswith("FAILED: float32")


@pytest.mark.parametrize("path", ["of_update", "of_product"])
def test_a_two_sided_step_without_its_output_side_fails(path, monkeypatch):
    factors = getattr(PairTerm, path)
    monkeypatch.setattr(PairTerm, path, lambda *a: [0 * each for each in factors(*a)])
    outcome = guarantee.trial(CASES["gpm-two-sided"], torch.device("cpu"), PRECISIONS["float32"])
    assert outcome.step_error > MOST_PLUGIN_ERROR


def test_an_error_goes_into_the_table_as_text(monkeypatch, capsys):
    def refuse(device):
        raise RuntimeError("no <b>kernel</b> | here\n")

    monkeypatch.setattr(step_plan, "exact_products", refuse)
    assert main(["check", "--device=cpu", "--methods", "sgp"]) == 1
    assert r"RuntimeError: no \<b\>kernel\</b\> \| here" in capsys.readouterr().out


def test_bad_input_is_refused_and_nothing_is_overwritten(tmp_path, capsys):
    (notes := tmp_path / "notes.md").write_text("mine")
    assert main(["check", "--out", str(notes)]) == main(["check", "--methods=gmp"]) == 2
    assert notes.read_text() == "mine"
    assert "gpm" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["trgp-sd", "trgp-two-sided", "adns-sd"])
def test_the_trial_runs_on_another_device(name, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which it lacks
    case, precision = CASES[name], PRECISIONS["float32"]
    with FakeDevice():
        there = guarantee.trial(case, FAKE, precision)
    here = guarantee.trial(case, torch.device("cpu"), precision)
    assert guarantee.relative_difference(there.learned, here.learned) < 1e-3
