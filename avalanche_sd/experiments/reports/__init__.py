"""The ``report`` command, which turns results files into tables and figures."""

import io
import shlex
from pathlib import Path

from avalanche_sd.experiments.reports import formats
from avalanche_sd.experiments.reports.benchmarks import benchmarks_in
from avalanche_sd.experiments.reports.finding import Runs, find_runs
from avalanche_sd.experiments.reports.groups import groups_without_results
from avalanche_sd.experiments.reports.selection import selected
from avalanche_sd.experiments.reports.tables import tables_of
from avalanche_sd.experiments.reports.writing import replace_report


def report(
    folder: Path,
    out: Path | None = None,
    base: str | None = None,
    runs: Runs | None = None,
    selects: bool = False,
) -> None:
    """Print the tables, and write them with the figures to ``out``.

    It reports on ``runs`` if given, or else on all runs under ``folder``. ``out`` defaults to
    ``folder/report``. With ``selects``, each method shows only at its best settings on validation
    data.
    """
    runs, out = runs or find_runs(folder), out or folder / "report"
    benchmarks = benchmarks_in(runs.results, base)
    if selects:
        failed = groups_without_results(folder / name for name in runs.missing)
        benchmarks = list(selected(benchmarks, failed))
    tables = tables_of(benchmarks, runs.missing)
    print(f"\n{formats.terminal(tables)}\n", flush=True)
    from avalanche_sd.experiments.reports.figures import figures_of  # slow to import

    files = {
        f"table.{suffix}": render(tables).encode(errors="replace")
        for suffix, render in formats.FILES.items()
    }
    for number, benchmark in enumerate(benchmarks, 1):
        for name, figure in figures_of(benchmark):
            stem = name if len(benchmarks) == 1 else f"{number}-{name}"
            for suffix in ("png", "pdf"):
                figure.savefig(content := io.BytesIO(), format=suffix, dpi=130)
                files[f"{stem}.{suffix}"] = content.getvalue()
    replace_report(out, files)
    print(f"Tables and figures: {out}")
    if next(folder.rglob("events.out.tfevents.*"), None):
        print(f"Charts: tensorboard --logdir={shlex.quote(str(folder))}")
