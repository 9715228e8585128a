"""The ``report`` command, which turns results files into tables and figures."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.reports import formats
from avalanche_sd.experiments.reports.groups import benchmarks_in, find_results
from avalanche_sd.experiments.reports.tables import table_of
from avalanche_sd.utils import atomic_files


def report(
    folder: Path, out: Path | None = None, base: str | None = None, files: Sequence[Path] = ()
) -> None:
    """Print the tables, and write them with the figures to ``out``.

    It reports on ``files`` if given, or else on all results under ``folder``. ``out`` defaults to
    ``folder/report``.
    """
    benchmarks = benchmarks_in(files or find_results(folder), base)
    tables, out = [table_of(benchmark) for benchmark in benchmarks], out or folder / "report"
    print(f"\n{formats.terminal(tables)}\n", flush=True)
    from avalanche_sd.experiments.reports.figures import figures_of  # slow to import

    try:
        out.mkdir(parents=True, exist_ok=True)
        for suffix, render in formats.FILES.items():
            atomic_files.write(out / f"table.{suffix}", render(tables).encode(errors="replace"))
        for number, benchmark in enumerate(benchmarks, 1):
            for name, figure in figures_of(benchmark):
                stem = name if len(benchmarks) == 1 else f"{number}-{name}"
                for suffix in ("png", "pdf"):
                    figure.savefig(out / f"{stem}.{suffix}", dpi=130)
    except OSError as error:
        raise InputError(
            f"Cannot write the report to {out}: {error.strerror}. Pass another --out to report."
        ) from error
    print(f"Tables and figures: {out}")
    if next(folder.rglob("events.out.tfevents.*"), None):
        print(f"Charts: tensorboard --logdir={shlex.quote(str(folder))}")
