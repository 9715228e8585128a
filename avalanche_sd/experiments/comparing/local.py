"""Runs on this machine's cores or GPUs, each in a process of its own."""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence

import torch

from avalanche_sd.experiments.comparing.job import Job
from avalanche_sd.utils.free_memory import free_memory

#: By default, only as many runs start at once as can have this much memory each.
BYTES_PER_RUN = 3e9


def run_all(
    jobs: Sequence[Job], devices: Sequence[torch.device], at_once: int | None
) -> Iterator[Job]:
    """Run the jobs, and yield each one when it has finished or failed."""
    at_once = min(len(jobs), at_once or _default_count(devices))
    waiting, free = deque(jobs), deque(devices[n % len(devices)] for n in range(at_once))
    running: dict[subprocess.Popen[bytes], tuple[Job, torch.device]] = {}
    try:
        while waiting or running:
            while waiting and free:
                slot = waiting.popleft(), free.popleft()
                running[_start(*slot, _threads(slot[1], at_once))] = slot
            time.sleep(0.05)
            for process in [each for each in running if each.poll() is not None]:
                job, device = running.pop(process)
                process.communicate()
                if process.returncode < 0:
                    with job.folder.log_file.open("a") as log:
                        print(f"Killed by signal {-process.returncode}. Out of memory?", file=log)
                free.append(device)
                yield job
    finally:
        for process in running:
            process.kill()
            process.communicate()


def _start(job: Job, device: torch.device, threads: int) -> subprocess.Popen[bytes]:
    # With -m, Python would warn in each log that the package has imported the worker already.
    program = f"from {__package__}.worker import main; main()"
    command = [sys.executable, "-P", "-c", program, *job.arguments(str(device))]
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONIOENCODING": "utf-8"}
    with job.folder.log_file.open("ab") as log:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
        )


def _threads(device: torch.device, at_once: int) -> int:
    """Return a run's CPU threads. Runs on GPUs share the cores, for the work that stays there."""
    # On the CPU rounding depends on the number of threads, and results should not depend on --jobs.
    return 1 if device.type == "cpu" else max(1, _cores() // at_once)


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def _default_count(devices: Sequence[torch.device]) -> int:
    if devices[0].type != "cpu":
        return len(devices)
    threads = os.environ.get("OMP_NUM_THREADS", "")
    by_cores = _cores() // max(1, int(threads) if threads.isdecimal() else 1)
    return max(1, min(by_cores, int(free_memory() // BYTES_PER_RUN)))
