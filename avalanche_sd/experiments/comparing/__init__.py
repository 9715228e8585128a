"""The ``compare`` command: plans the runs, checks them all, trains those that remain, reports."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from avalanche_sd.errors import InputError, abridge
from avalanche_sd.experiments.comparing import local, slurm
from avalanche_sd.experiments.comparing.job import Job
from avalanche_sd.experiments.comparing.plan import Request, plan
from avalanche_sd.experiments.exits import IncompleteError
from avalanche_sd.experiments.reports import report
from avalanche_sd.experiments.reports.finding import Runs
from avalanche_sd.experiments.running import locks, machine, torchrun
from avalanche_sd.experiments.running.folder import RunFolder, check_is_folder
from avalanche_sd.experiments.running.launch import finished_results


class Resources(NamedTuple):
    devices: Sequence[str]
    jobs: int | None
    #: The settings of a Slurm job; ``None`` to run on this machine.
    slurm: dict[str, Any] | None


def compare(request: Request, data: Path | None, out: Path | None, resources: Resources) -> None:
    if torchrun.processes() > 1:
        raise InputError("compare starts its own processes. Run it without torchrun.")
    out = out or Path("runs", "compare", Path(request.benchmark).stem)
    check_is_folder(out)
    if (out / "run.yaml").exists():
        raise InputError(f"{out} is the folder of a single run. Choose another --out.")
    jobs = [
        Job(name, config, RunFolder(out / name, config), data)
        for name, config in plan(request).items()
    ]
    digests: dict[str, tuple[str, str]] = {}
    pending = [job for job in jobs if not finished_results(job.config, job.folder, data, digests)]
    if resources.slurm is None:
        devices = machine.choose_devices(resources.devices)
        outcomes = local.run_all(pending, devices, resources.jobs)
    else:
        executor = slurm.executor(out, resources.slurm, resources.jobs)
        outcomes = slurm.run_all(pending, executor, resources.devices)
    locks.check_free(out)
    _check(pending)

    from avalanche_sd.experiments.running.charts import (
        describe_comparison,  # Avalanche is slow to import
    )

    with locks.locked(out):
        describe_comparison(out, [job.config for job in jobs])
        for job in pending:
            job.folder.write_config()
        done = len(jobs) - len(pending)
        print(f"Runs in {out}: {len(jobs)}, with {done} finished.", file=sys.stderr)
        for number, job in enumerate(outcomes, done + 1):
            print(f"[{number}/{len(jobs)}] {job.name}: {job.outcome()}", file=sys.stderr)
        failed = {
            job.name: job.config.benchmark.name
            for job in jobs
            if not job.folder.results_file.exists()
        }
        finished = [job.folder.results_file for job in jobs if job.name not in failed]
        report(out, runs=Runs(finished, failed))
    if failed:
        raise IncompleteError(
            f"{len(failed)} of {len(jobs)} runs failed: {abridge(failed)}. Each folder's log.txt "
            "says why. The same command tries them again."
        )


def _check(jobs: Sequence[Job]) -> None:
    """Build one seed of each config, so that bad input fails now and the data gets cached."""
    if not jobs:
        return
    from avalanche_sd.experiments.running.setup import Setup

    setup = None
    for job in {str(Path(job.name).parent): job for job in jobs}.values():
        same_data = setup is not None and setup.config.benchmark == job.config.benchmark
        benchmark = setup.benchmark if setup is not None and same_data else None
        try:
            setup = Setup(job.config, job.data, torch.device("cpu"), benchmark, trains=False)
        except InputError as error:
            raise InputError(f"{job.name}: {error}") from error
