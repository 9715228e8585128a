"""Stand-ins for what only a cluster has: Slurm, GPUs, and file systems without ``flock``."""

import errno
import os
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from avalanche_sd import InputError, load_run
from avalanche_sd.cli import main
from avalanche_sd.experiments.comparing import local, slurm
from avalanche_sd.experiments.comparing.job import Job
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.running import locks, torchrun
from avalanche_sd.experiments.running.folder import RunFolder
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("empty_folder")

#: A job on another node, which takes the lock and is then killed.
DEAD_JOB = """
import errno, fcntl, os, pathlib, socket
def flock(*_): raise OSError(errno.ENOSYS, "")
socket.gethostname = lambda: "another-node"
from avalanche_sd.experiments.running import locks
fcntl.flock, locks.LEASE_SECONDS = flock, 0.6
with locks.locked(pathlib.Path("out")):
    os._exit(9)
"""


def remove_flock(monkeypatch, number=errno.ENOSYS):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)


def test_without_flock_a_dead_jobs_lock_is_taken_over(monkeypatch, capsys):
    remove_flock(monkeypatch)
    assert subprocess.run([sys.executable, "-c", DEAD_JOB]).returncode == 9
    with locks.locked(Path("out")):
        assert "Waiting to see" in capsys.readouterr().err


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_live_jobs_lock_holds(number, monkeypatch):
    remove_flock(monkeypatch, number)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    monkeypatch.setattr(os, "_exit", lambda status: None)  # a failure must not end the tests
    with locks.locked(Path("out")):
        second = locks.locked(Path("out"))
        with pytest.raises(InputError, match="Another process is using out"):
            second.__enter__()
    with locks.locked(Path("out")):
        pass


#: Slurm's commands. The one job is in a hidden partition, and each query takes the next state.
COMMANDS = {
    "srun": "",
    "sbatch": 'cat "$1" >> submitted.sh; echo Submitted batch job 7',
    "squeue": """read state < states; tail -n +2 states > rest; mv rest states
        case "$state $*" in running*--all*) echo 7;; silent*) exit 1;; esac""",
}


@pytest.fixture
def on_slurm(monkeypatch, blank_figures):
    """Compare one run on a Slurm that never starts it. Return the status and all job scripts."""
    Path("bin").mkdir()
    for name, script in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o700)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    monkeypatch.setattr(slurm, "SECONDS_BETWEEN_POLLS", 0)

    def compare(*words, states="ended"):
        Path("states").write_text(states.replace(" ", "\n") + "\n")
        status = main(["compare", "digits", "--methods=naive", "--seeds=0", "--slurm", *words])
        assert not Path("states").read_text()
        return status, Path("submitted.sh").read_text()

    return compare


def test_a_job_is_submitted_again_only_once_it_is_known_to_have_ended(on_slurm, capsys):
    _, script = on_slurm()
    assert on_slurm(states="running running silent running ended") == (1, script)
    assert on_slurm(states="silent") == (2, script)
    assert "squeue failed" in capsys.readouterr().err
    assert on_slurm(states="ended ended") == (1, script * 2)


@pytest.mark.parametrize("out", ["plain", "runs/50%j_%a/100%", "back\\slash"])
def test_slurm_takes_no_part_of_out_for_a_pattern(out, on_slurm):
    _, script = on_slurm(f"--out={out}")
    logs = re.findall(r"#SBATCH --(?:output|error)=(.*)", script)
    (folder,) = {Path(log).parent for log in logs}
    assert not set(str(folder)) & {"%", "\\"}
    assert folder.resolve() == Path(out, "slurm").resolve()
    assert Path(out, "slurm", "7_submitted.pkl").is_file()


@pytest.mark.parametrize(
    ("settings", "cores"),
    [
        ("", []),
        ("gpus_per_node=1", ["4"]),
        ("gres=gpu:a100:1", ["4"]),
        ("gpus_per_node=1 cpus_per_task=2", ["2"]),
        ("gpus_per_task=1 cpus_per_gpu=6", []),
    ],
)
def test_a_slurm_job_with_a_gpu_gets_several_cores(settings, cores, on_slurm):
    _, script = on_slurm(*(f"slurm.{each}" for each in settings.split()))
    assert re.findall(r"--cpus-per-task=(\d+)", script) == cores


def test_nccl_waits_for_hours_while_the_first_rank_decodes(monkeypatch):
    groups = {}
    for key, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(key, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(
        torch.distributed, "init_process_group", lambda b, **k: groups.update({b: k})
    )
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    with torchrun.joined(torch.device("cuda")) as device:
        assert device == torch.device("cuda", 1)
    assert groups["nccl"]["timeout"] >= timedelta(hours=2)


def test_loading_a_run_leaves_the_generators_of_gpus_alone(monkeypatch):
    seeds = []
    for name in ("manual_seed", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, seeds.append)
    load_run(ROOT / "tests/stored/format-1/run")
    assert not seeds
    torch.manual_seed(5)  # the stand-in does see a call that reaches the GPUs
    assert seeds == [5]


@pytest.fixture
def workers(monkeypatch):
    """Run four jobs in stand-in processes, of which the first is slow. Return these in order."""
    started = []

    class Process:
        returncode = None

        def __init__(self, command, env, **_):
            self.device, self.threads = command[-1], env["OMP_NUM_THREADS"]
            self.beside = [each.device for each in started if each.returncode is None]
            started.append(self)

        def poll(self):
            self.returncode = None if self is started[0] and len(started) < 4 else 0
            return self.returncode

        communicate = poll

    def run(devices, at_once):
        config = Config(**documents.load("digits/gpm"))
        job = Job("gpm", config, RunFolder(Path("out"), config), None)
        job.folder.write_config()
        monkeypatch.setattr(subprocess, "Popen", Process)
        assert len(list(local.run_all([job] * 4, list(map(torch.device, devices)), at_once))) == 4
        return started

    return run


def test_each_gpu_gets_one_run_at_a_time(workers):
    found = [(each.device, each.beside) for each in workers(["cuda:0", "cuda:1"], None)]
    assert found == [("cuda:0", []), *[("cuda:1", ["cuda:0"])] * 3]


@pytest.mark.parametrize(
    ("device", "chosen", "expected"), [("cuda", None, "8"), ("cpu", None, "1"), ("cuda", "3", "3")]
)
def test_runs_on_gpus_share_the_cores(device, chosen, expected, workers, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert {each.threads for each in workers([device], 2)} == {expected}
