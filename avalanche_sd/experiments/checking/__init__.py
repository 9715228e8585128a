"""The ``check`` command: tests every method on one device, and prints a table for a bug report."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from avalanche_sd.errors import InputError, NumericalError, suggest
from avalanche_sd.experiments.checking import guarantee, step_time
from avalanche_sd.experiments.checking.cases import CASES, Case
from avalanche_sd.experiments.checking.guarantee import Precision
from avalanche_sd.experiments.reports.formats import escape_markdown
from avalanche_sd.experiments.running import machine
from avalanche_sd.plugins.mixed_precision import computes_in
from avalanche_sd.utils import atomic_files

PRECISIONS = {
    "float32": Precision(tf32=False, autocast=False),
    "TF32": Precision(tf32=True, autocast=False),
    "autocast": Precision(tf32=False, autocast=True),
    "both": Precision(tf32=True, autocast=True),
    "bfloat16": Precision(tf32=True, autocast=True, plugin=torch.bfloat16),
    "float16": Precision(tf32=True, autocast=True, plugin=torch.float16),
}
MOST_STEP_ERROR, MOST_DRIFT, MOST_FROM_CPU = 1e-5, 1e-4, 1e-2
#: Under the plugin, the fast path's gradient is exact and the one in the formula is rounded.
MOST_PLUGIN_ERROR = 1e-2
_HEADING = "## avalanche-sd check"
_COLUMNS = ["Method", *PRECISIONS, "Old outputs", "Against CPU", "Step, ms", "× Naive", "Result"]
_LEGEND = (
    "The six precisions give the largest relative error of a constrained step against its formula, "
    "beyond what rounding the weights to float32 explains. The first four are in a plain loop (at "
    f"most {MOST_STEP_ERROR:g}), and the last two in a strategy with MixedPrecision (at most "
    f"{MOST_PLUGIN_ERROR:g}, as the formula's gradient is rounded). "
    "Old outputs is their change under any of those, where the "
    f"method promises none (at most {MOST_DRIFT:g}). Against CPU compares what the last task has "
    f"learned in float32 (at most {MOST_FROM_CPU:g}). Steps are timed on the reduced ResNet-18 "
    "with batches of 32. SD is a reconstruction."
)


def check(device_name: str | None, methods: Sequence[str], out: Path | None) -> None:
    """Print the table and write it to ``out``. Raise ``NumericalError`` if a method has failed."""
    device = machine.choose_device(device_name)
    if unknown := [name for name in methods if name not in CASES]:
        raise InputError(f"--methods: unknown method {unknown[0]!r}. {suggest(unknown[0], CASES)}")
    if out is not None and out.exists() and not _is_own(out):
        raise InputError(f"--out: {out} exists, and is no table of this command. Choose another.")

    machine.make_current(device)
    naive_seconds: dict[type, float] = {}
    rows = []
    for name in methods or CASES:
        print(f"Checking {name}", file=sys.stderr)
        try:
            with warnings.catch_warnings(action="ignore"):
                rows.append([name, *_measure(CASES[name], device, naive_seconds)])
        except Exception as error:  # a bug report needs the other methods too
            reason = escape_markdown(f"{type(error).__name__}: {error}"[:300])
            rows.append([name, *[""] * (len(_COLUMNS) - 2), reason])

    table = tabulate(rows, _COLUMNS, "pipe", disable_numparse=True)
    text = "\n\n".join([_HEADING, escape_markdown(_describe(device)), table, _LEGEND]) + "\n"
    print(text, end="")
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        atomic_files.write(out, text.encode())
    if failed := [row[0] for row in rows if row[-1] != "ok"]:
        raise NumericalError(f"{', '.join(failed)} failed on {device}. Please report this table.")


def _measure(case: Case, device: torch.device, naive_seconds: dict[type, float]) -> list[str]:
    outcomes = {
        name: guarantee.trial(case, device, each)
        for name, each in PRECISIONS.items()
        if each.plugin is None or computes_in(device, each.plugin)
    }
    reference = guarantee.trial(case, torch.device("cpu"), PRECISIONS["float32"])
    drifts = [outcome.drift for outcome in outcomes.values() if outcome.drift is not None]
    errors = {name: outcome.step_error for name, outcome in outcomes.items()}
    figures = {
        name: (error, MOST_PLUGIN_ERROR if PRECISIONS[name].plugin else MOST_STEP_ERROR)
        for name, error in errors.items()
        if error is not None
    }
    if drifts:
        figures["Old outputs"] = float(torch.tensor(drifts).max()), MOST_DRIFT
    from_cpu = guarantee.relative_difference(outcomes["float32"].learned, reference.learned)
    figures["Against CPU"] = from_cpu, MOST_FROM_CPU
    failed = [name for name, (figure, most) in figures.items() if not figure <= most]

    if case.optimizer not in naive_seconds:
        naive_seconds[case.optimizer] = step_time.step_seconds(case, device, projects=False)
    seconds = step_time.step_seconds(case, device, projects=True)
    return [
        *(f"{figures[name][0]:.0e}" if name in figures else "" for name in _COLUMNS[1:-3]),
        f"{1000 * seconds:.1f}",
        f"{seconds / naive_seconds[case.optimizer]:.2f}",
        f"FAILED: {', '.join(failed)}" if failed else "ok",
    ]


def _is_own(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_HEADING.encode())


def _describe(device: torch.device) -> str:
    facts = machine.describe(device)
    versions = facts["versions"] | ({"CUDA": torch.version.cuda} if device.type == "cuda" else {})
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{facts['processor']} ({device}), {facts['threads']} CPU thread(s), {listed}"
