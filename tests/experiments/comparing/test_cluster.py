"""Stand-ins for what only a cluster has: Slurm, GPUs, and file systems without ``flock``."""

import errno
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from avalanche_sd import InputError, load_run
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


class Cluster:
    """Job 7 is in a hidden partition. Each query ends in the next of ``states``."""

    def __init__(self, monkeypatch, *states):
        self.states, self.submitted = list(states), []
        monkeypatch.setattr(slurm, "subprocess", SimpleNamespace(run=self.squeue))
        monkeypatch.setattr(slurm, "SECONDS_BETWEEN_POLLS", 0)
        config = Config(**documents.load("digits/gpm"))
        self.job = Job("gpm", config, RunFolder(Path("out"), config), None)
        self.job.folder.write_config()
        Path("out/.slurm-job").write_text("7")

    def squeue(self, command, **_):
        state = self.states.pop(0)
        listed = "7\n" * (state == "running" and "--all" in command)
        return subprocess.CompletedProcess(command, int(state == "no answer"), listed)

    def map_array(self, function, arguments):
        self.submitted += arguments
        return [SimpleNamespace(job_id="8")]

    def compare(self):
        return list(slurm.run_all([self.job], self, []))


def test_a_job_in_a_hidden_partition_is_waited_for_through_a_failed_query(monkeypatch):
    cluster = Cluster(monkeypatch, "running", "running", "no answer", "running", "ended")
    assert cluster.compare() == [cluster.job]
    assert (cluster.states, cluster.submitted) == ([], [])


def test_a_job_is_submitted_again_only_once_it_is_known_to_have_ended(monkeypatch):
    cluster = Cluster(monkeypatch, "no answer", "ended", "ended")
    with pytest.raises(InputError, match="squeue failed"):
        cluster.compare()
    assert not cluster.submitted
    cluster.compare()
    assert len(cluster.submitted) == 1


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


@pytest.mark.parametrize(
    ("device", "chosen", "expected"), [("cuda", None, "8"), ("cpu", None, "1"), ("cuda", "3", "3")]
)
def test_runs_on_gpus_share_the_cores(device, chosen, expected, monkeypatch):
    threads = []

    def start(command, env, **_):
        threads.append(env["OMP_NUM_THREADS"])
        return SimpleProcess()

    class SimpleProcess:
        returncode = 0
        poll = communicate = lambda self: 0

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(subprocess, "Popen", start)
    list(local.run_all([Cluster(monkeypatch).job] * 3, [torch.device(device)], 2))
    assert threads == [expected] * 3


@pytest.mark.parametrize(
    ("settings", "cores"),
    [
        ({}, None),
        ({"gpus_per_node": 1}, 4),
        ({"gres": "gpu:a100:1"}, 4),
        ({"gpus_per_node": 1, "cpus_per_task": 2}, 2),
        ({"gpus_per_task": 1, "cpus_per_gpu": 6}, None),
    ],
)
def test_a_slurm_job_with_a_gpu_gets_several_cores(settings, cores, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert slurm.executor(Path("out"), settings, None).parameters.get("cpus_per_task") == cores
