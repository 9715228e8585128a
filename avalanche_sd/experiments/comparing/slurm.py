"""Runs a comparison as a Slurm job array, through submitit.

A job that is pre-empted or times out is requeued.
"""

import getpass
import hashlib
import shutil
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.comparing import worker
from avalanche_sd.experiments.comparing.job import Job

SECONDS_BETWEEN_POLLS = 10
MOST_TIMEOUTS = 100
#: Slurm's default limit on an array is 1001 jobs.
ARRAY_SIZE = 1000
#: Slurm would give a job with a GPU one core, for all the work that stays on the CPU.
CORES_BESIDE_A_GPU = 4


def runner(
    out: Path, settings: dict[str, Any], devices: Sequence[str], at_once: int | None
) -> Callable[[Sequence[Job]], Iterator[Job]]:
    """Check the Slurm settings without writing files, and return a function that runs jobs."""
    try:
        import submitit
    except ImportError:
        raise InputError("--slurm needs submitit: pip install 'avalanche-sd[slurm]'.") from None
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise InputError("--slurm: this machine has no Slurm commands. Log in to the cluster.")
    folder = out.absolute() / "slurm"
    executor = submitit.SlurmExecutor(_literal(folder), max_num_timeout=MOST_TIMEOUTS)
    defaults = {"job_name": "avalanche-sd", "time": 240, "array_parallelism": at_once or 256}
    if _needs_cores(settings):
        defaults["cpus_per_task"] = CORES_BESIDE_A_GPU
    try:
        executor.update_parameters(**defaults | settings)
    except (ValueError, TypeError) as error:
        raise InputError(f"slurm: {' '.join(str(error).split())}") from error
    return lambda jobs: _run_all(jobs, executor, folder, devices[0] if devices else "")


def _literal(folder: Path) -> Path:
    """Return the folder, or where to put a link to it if Slurm would take its path for a pattern.

    Slurm and submitit replace ``%j`` and the like, and submitit has no way to escape them.
    """
    plain = next(each for each in (folder, *folder.parents) if not set(str(each)) & {"%", "\\"})
    link = plain / f".slurm-{hashlib.sha256(bytes(folder)).hexdigest()[:10]}"
    return folder if plain == folder else link


def _needs_cores(settings: dict[str, Any]) -> bool:
    """Return whether the settings ask for a GPU and say nothing of cores."""
    given = {key: value for key, value in settings.items() if value}
    has_gpu = any("gpus" in key for key in given) or "gpu" in str(given.get("gres"))
    return has_gpu and "cpus" not in str(given)


def _run_all(jobs: Sequence[Job], executor: Any, folder: Path, device: str) -> Iterator[Job]:
    """Submit the jobs, and yield each one once it has left the queue.

    A job that is still queued from an earlier invocation is waited for, not submitted again.
    """
    if not jobs:
        return
    folder.mkdir(exist_ok=True)
    if not executor.folder.exists():
        executor.folder.symlink_to(folder)
    queue = _queue() if any(map(_number_of, jobs)) else set()
    if queue is None:  # the earlier jobs may still run, and must not be submitted twice
        raise InputError("squeue failed, so Slurm may still have these jobs. Try again later.")
    numbers = {job: number for job in jobs if (number := _number_of(job)) in queue}
    new = [job for job in jobs if job not in numbers]
    for start in range(0, len(new), ARRAY_SIZE):
        array = new[start : start + ARRAY_SIZE]
        for job, number in zip(array, _submit(array, executor, device), strict=True):
            _number_file(job).write_text(number)
            numbers[job] = number
    while numbers:
        time.sleep(SECONDS_BETWEEN_POLLS)
        if (now := _queue()) is not None:
            for job in [job for job, number in numbers.items() if number not in now]:
                del numbers[job]
                yield job


class Training:
    """The callable that submitit runs on a node. It trains one run and appends to its log."""

    def __call__(self, arguments: list[str]) -> None:
        file = Path(arguments[0], "log.txt")
        with file.open("a", 1, "utf-8") as log, redirect_stdout(log), redirect_stderr(log):
            try:
                status = worker.train(*arguments)
            except Exception:
                traceback.print_exc()
                raise
        if status in (1, 2):  # so that Slurm records the job as failed
            raise RuntimeError(f"The run failed. See {file}.")

    def checkpoint(self, arguments: list[str]) -> Any:
        """Tell submitit to requeue the same call. The run resumes from its own checkpoints."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, arguments)


def _submit(jobs: Sequence[Job], executor: Any, device: str) -> list[str]:
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    try:
        submitted = executor.map_array(Training(), [job.arguments(device) for job in jobs])
    except (FailedJobError, FailedSubmissionError) as error:
        raise InputError(
            f"Slurm refused the jobs: {' '.join(str(error).split())}. Check the slurm.* settings."
        ) from error
    return [each.job_id for each in submitted]


def _queue() -> set[str] | None:
    """Return the ids of the user's pending and running jobs, or ``None`` if ``squeue`` fails.

    Submitit's own status query is not used, since it calls ``sacct``, which needs an accounting
    server.
    """
    options = ["--all", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    answer = subprocess.run(["squeue", *options], capture_output=True, text=True)
    return None if answer.returncode else set(answer.stdout.split())


def _number_file(job: Job) -> Path:
    return job.folder.path / ".slurm-job"


def _number_of(job: Job) -> str:
    """Return the Slurm id that the job was last submitted under, or an empty string."""
    return _number_file(job).read_text() if _number_file(job).exists() else ""
