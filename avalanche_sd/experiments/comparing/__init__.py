"""The ``compare`` command, which trains several methods over seeds and a grid, and reports."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from avalanche_sd.errors import InputError, abridge
from avalanche_sd.experiments.comparing import local, slurm
from avalanche_sd.experiments.comparing.job import Job
from avalanche_sd.experiments.comparing.plan import Request, plan
from avalanche_sd.experiments.exits import IncompleteError
from avalanche_sd.experiments.reports import report
from avalanche_sd.experiments.reports.benchmarks import benchmarks_in, check_base
from avalanche_sd.experiments.reports.finding import Runs
from avalanche_sd.experiments.reports.selection import NO_VALIDATION, selected
from avalanche_sd.experiments.running import locks, machine, torchrun
from avalanche_sd.experiments.running.folder import METHOD_MARK, RunFolder, check_is_folder
from avalanche_sd.experiments.running.launch import Digests, finished_results
from avalanche_sd.utils import atomic_files


class Resources(NamedTuple):
    devices: Sequence[str]
    jobs: int | None
    #: The settings of a Slurm job; ``None`` to run on this machine.
    slurm: dict[str, Any] | None


def compare(
    request: Request,
    data: Path | None,
    out: Path | None,
    resources: Resources,
    selects: bool = False,
    base: str | None = None,
) -> None:
    """Train the runs that have not finished, and report on all.

    With ``selects``, the whole grid runs on the first seed, and only its best points on the others.
    """
    if torchrun.processes() > 1:
        raise InputError("compare starts its own processes. Run it without torchrun.")
    protocol = Path(request.benchmark).stem
    out = out or Path("runs", "compare", protocol)
    check_is_folder(out)
    if (out / "run.yaml").exists():
        raise InputError(f"{out} is the folder of a single run. Choose another --out.")
    jobs = [
        Job(name, config, RunFolder(out / name, config), data)
        for name, config in plan(request).items()
    ]
    check_base(base, {job.config.method.variant for job in jobs})
    points = Counter(job.method for job in {job.point: job for job in jobs}.values())
    has_grid = max(points.values()) > 1
    digests: Digests = {}
    pending = {job for job in jobs if not finished_results(job.config, job.folder, data, digests)}
    postponed = dict.fromkeys(
        job
        for job in jobs
        if selects and points[job.method] > 1 and job.config.seed != jobs[0].config.seed
    )
    jobs = [job for job in jobs if job not in postponed]
    run_all = _runner(out, resources)
    locks.check_free(out)
    _check([job for job in jobs if job in pending], selects)

    # Avalanche is slow to import.
    from avalanche_sd.experiments.running.charts import describe_comparison

    def train(stage: Sequence[Job], heading: str) -> None:
        remaining = [job for job in stage if job in pending]
        for job in remaining:
            job.folder.write_config()
        for method in points:
            atomic_files.write(out / method / METHOD_MARK, protocol.encode(errors="replace"))
        done = len(stage) - len(remaining)
        print(f"{heading}: {len(stage)}, with {done} finished.", file=sys.stderr)
        for number, job in enumerate(run_all(remaining), done + 1):
            print(f"[{number}/{len(stage)}] {job.name}: {job.outcome(has_grid)}", file=sys.stderr)

    with locks.locked(out):
        describe_comparison(out, [job.config for job in jobs], has_grid)
        train(jobs, f"Runs in {out}")
        if postponed:
            chosen = _best_points(jobs)
            further = [job for job in postponed if job.point in chosen]
            train(further, "Further seeds, with the chosen settings")
            jobs += further
        runs = _runs_of(jobs)
        has_base = any(
            job.config.method.variant == base for job in jobs if job.name not in runs.missing
        )
        report(out, base=base if has_base else None, runs=runs, selects=selects)
    if runs.missing:
        raise IncompleteError(
            f"{len(runs.missing)} of {len(jobs)} runs failed: {abridge(runs.missing)}. Each "
            "folder's log.txt says why. The same command tries them again."
        )


def _runner(out: Path, resources: Resources) -> Callable[[Sequence[Job]], Iterator[Job]]:
    """Check the resources, and return a function that runs jobs and yields each as it ends."""
    if resources.slurm is not None:
        return slurm.runner(out, resources.slurm, resources.devices, resources.jobs)
    devices = machine.choose_devices(resources.devices)
    return lambda jobs: local.run_all(jobs, devices, resources.jobs)


def _runs_of(jobs: Sequence[Job]) -> Runs:
    failed = {job.name: job.config.benchmark.name for job in jobs if not job.folder.load_results()}
    return Runs([job.folder.results_file for job in jobs if job.name not in failed], failed)


def _best_points(jobs: Sequence[Job]) -> set[str]:
    """Return the points of the grid that a report of these runs chooses."""
    benchmarks = selected(benchmarks_in(_runs_of(jobs).results))
    files = {file for each in benchmarks for group in each.groups for file in group.files}
    return {job.point for job in jobs if job.folder.results_file in files}


def _check(jobs: Sequence[Job], needs_validation: bool) -> None:
    """Build one seed of each config, so that bad input fails now and the data gets cached."""
    if not jobs:
        return
    from avalanche_sd.experiments.running.setup import Setup

    setup = None
    for job in {job.point: job for job in jobs}.values():
        same_data = setup is not None and setup.config.benchmark == job.config.benchmark
        benchmark = setup.benchmark if setup is not None and same_data else None
        try:
            setup = Setup(job.config, job.data, torch.device("cpu"), benchmark, trains=False)
        except InputError as error:
            raise InputError(f"{job.point}: {error}") from error
        if not same_data:
            setup.announce_data()
        if needs_validation and "valid" not in setup.benchmark.streams:
            raise InputError(NO_VALIDATION.format(job.config.benchmark.name))
