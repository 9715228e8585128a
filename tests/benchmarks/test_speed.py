"""The speed benchmark's contestants do the work that it claims. Nothing here is timed."""

import re
from itertools import product

import pytest
import torch

from avalanche_sd.engine.layers import find_layers
from benchmarks.speed.__main__ import VARIANTS, main
from benchmarks.speed.cases import CASES, RECORDS
from benchmarks.speed.contestants import Contest
from tests.support.training import relative_change

CPU = torch.device("cpu")


@pytest.mark.parametrize("method", [name for name in VARIANTS if not name.startswith("adns")])
def test_the_textbook_form_takes_the_same_steps(method):
    contest = Contest(CASES["mlp"]._replace(steps=3), method, CPU)
    ours, changes = contest.ours(), []
    for strategy in (contest.textbook(ours.projector), ours, contest.naive()):
        epoch, weight = contest.epoch_of(strategy), strategy.model.fc1.weight
        strategy.optimizer.param_groups[0]["lr"] *= 3000
        before = weight.detach().clone()
        torch.manual_seed(0)
        epoch()
        changes.append(weight.detach() - before)
    assert relative_change(changes[1], changes[0]) < 1e-3
    assert relative_change(changes[2], changes[0]) > 0.3


@pytest.mark.parametrize("method", ["gpm", "gpm-sd"])
def test_the_bases_are_as_large_as_in_the_recorded_run(method):
    projector = Contest(CASES["alexnet"], method, CPU).ours().projector
    record = RECORDS[f"cifar100-10-short/{method}"]
    for name, spaces in record["layers"].items():
        protected = find_layers(projector.model)[name].size * (1 - spaces["free"])
        assert projector.basis(name).shape[1] == round(protected)


@pytest.mark.parametrize("network", CASES)
def test_every_method_has_sizes_for_every_layer(network):
    case = CASES[network]
    with torch.device("meta"):
        layers = find_layers(case.build(0))
    for method, (name, layer) in product(VARIANTS, layers.items()):
        sizes = case.sizing(method, name, layer.size)
        assert 0 < sizes.historic < layer.size
        assert sizes.stable + sizes.plastic > 0 or not method.endswith("-sd")


@pytest.mark.parametrize("table", ["step", "epoch", "tasks", "rebuild", "covariance"])
def test_the_command_prints_ratios(table, capsys, monkeypatch):
    monkeypatch.setattr("avalanche_sd.experiments.running.machine.keep_freed_memory", lambda: None)
    for name in ("alexnet", "preact-resnet18"):
        monkeypatch.setitem(CASES, name, CASES["mlp"]._replace(steps=2))
    options = "--networks mlp --methods gpm --seconds 0 --rounds 1 --device cpu"
    main(["--tables", table, *options.split(), f"--threads={torch.get_num_threads()}"])
    _, _, heading, _, *rows = capsys.readouterr().out.splitlines()
    assert {row.count("|") for row in rows} == {heading.count("|")}
    assert all(re.search(r"\d\.\d\d \(\S+ to \S+\)", row) for row in rows)
