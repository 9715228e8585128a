"""Two gloo processes on loopback, started by torchrun, do what one process does."""

import json
import os
import socket
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

from avalanche_sd import InputError
from avalanche_sd.cli import main
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.running.setup import Setup
from tests.support import ROOT, two_ranks
from tests.support.algebra import assert_same_space
from tests.support.processes import ForkingPopen

pytestmark = pytest.mark.slow


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    options = {"cwd": ROOT, "env": environment, "capture_output": True, "text": True}
    with patch("subprocess.Popen", ForkingPopen):
        return subprocess.run(command, timeout=400, **options)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    finished = torchrun(two_ranks.__file__, folder)
    assert finished.returncode == 0, finished.stderr
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.mark.parametrize("method", [*two_ranks.SETTINGS, "penalised", "extended", "two-sided"])
def test_all_ranks_end_with_the_very_same_weights_and_state(method, ranks):
    first, second = (rank[method] for rank in ranks)
    for part in ("weights", "bases"):
        torch.testing.assert_close(first[part], second[part], atol=0, rtol=0)
    for part in ("layers", "scalings", "anchors"):
        torch.testing.assert_close(first["state"][part], second["state"][part], atol=0, rtol=0)
    assert bool(first["state"]["anchors"]) == (method == "penalised")
    if method == "extended":
        own, theirs = (each["state"]["WeightMerging"] for each in (first, second))
        torch.testing.assert_close(own["precision"], theirs["precision"], atol=0, rtol=0)
        assert 0 < own["coefficients"][-1] == theirs["coefficients"][-1] < 1


def test_the_output_gradients_are_those_of_all_ranks(ranks):
    torch.testing.assert_close(ranks[0]["gradients"], two_ranks.output_gradients())


@pytest.mark.parametrize("method", two_ranks.SETTINGS)
@pytest.mark.filterwarnings("ignore:These layers are full")
def test_two_ranks_equal_one(method, ranks):
    alone, together = two_ranks.learn_three_tasks(method), ranks[0][method]
    torch.testing.assert_close(together["weights"], alone["weights"], atol=1e-6, rtol=0)
    assert together["state"]["held"] == alone["state"]["held"]
    assert list(together["bases"]) == ["1", "3", "5"]
    for name, basis in alone["bases"].items():
        assert_same_space(together["bases"][name], basis, atol=1e-5)
    if method == "trgp":
        assert together["state"]["scalings"][2]["1"][1].norm() > 1e-3


def test_what_one_rank_remembers_is_kept_though_running_statistics_differed(ranks):
    assert ranks[1]["moved"] < 1e-4 < 1e-2 < ranks[0]["moved"]


def test_the_ranks_share_the_samples(ranks):
    assert [rank["sample"] for rank in ranks] == [7, 7]


def test_a_failure_reaches_every_rank_and_fsdp_is_refused(ranks):
    for not_finite, empty, sharded in (rank["errors"] for rank in ranks):
        assert not_finite.startswith("NumericalError")
        assert "The input of layer '0' holds NaN" in not_finite
        assert empty.startswith("InputError: No example reached the model")
        assert sharded.startswith("InputError: The model is sharded by FSDP")
    assert "Rank 1" in ranks[0]["errors"][0]


@pytest.mark.parametrize(
    "extensions",
    # With these settings they draw nothing at random, which would differ between the processes.
    ["[]", "{weight-merging: {coefficient: 1/t}, flat-minima: {radius: 0, mixup_weight: 0}}"],
)
def test_the_command_line_under_torchrun_equals_one_process(extensions, tmp_path):
    run = ["run", "digits/trgp-sd", "benchmark.first_tasks=2", "train.epochs=2", "--device=cpu"]
    run += ["model.hidden=[32]", "train.batch_size=128"]
    run.append(f"method.extensions={extensions}")
    run.append("benchmark.validation=0.2")  # which leaves an even number of examples
    finished = torchrun("-m", "avalanche_sd", *run, "--out", tmp_path / "two")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("Results:") == 1
    assert len(list(tmp_path.glob("two/events.*"))) == 1
    assert main([*run, "--out", str(tmp_path / "one")]) == 0

    one, two = (
        json.loads((tmp_path / name / "results.json").read_text()) for name in ("one", "two")
    )
    assert (one["machine"]["processes"], two["machine"]["processes"]) == (1, 2)
    assert two["acc"] == pytest.approx(one["acc"], abs=0.01)
    one, two = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("one", "two"))
    assert two["steps"] == one["steps"]
    torch.testing.assert_close(two["model"], one["model"], atol=1e-5, rtol=0)


def test_a_batch_that_the_processes_cannot_share_is_refused(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert main(["run", "digits/gpm", "train.batch_size=32", "--out", str(tmp_path)]) == 2
    assert "should be a multiple of 3" in capsys.readouterr().err


def test_a_benchmark_whose_loader_cannot_be_split_is_refused(monkeypatch):
    monkeypatch.setattr("avalanche_sd.experiments.running.torchrun.processes", lambda: 2)
    monkeypatch.setattr("avalanche_sd.experiments.running.setup.examples_of", lambda _: None)
    with pytest.raises(InputError, match="every process would train on the same batches"):
        Setup(Config(**documents.load("digits/gpm")), None, torch.device("cpu"))
