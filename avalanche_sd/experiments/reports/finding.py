"""Finds the finished and unfinished runs in a folder, and ignores other tools' files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from avalanche_sd.errors import InputError, abridge
from avalanche_sd.experiments.config import documents


class Runs(NamedTuple):
    #: The results file of each finished run.
    results: Sequence[Path]
    #: For each run that failed or has not finished, the name of its benchmark.
    missing: Mapping[str, str]


def find_runs(folder: Path) -> Runs:
    """Find each ``results.json``, each copy named ``<any>-seed<n>.json``, and runs without one."""
    if not folder.is_dir():
        raise InputError(f"{folder} is no folder. Pass the --out of run or compare.")
    files = {*folder.rglob("results.json"), *folder.rglob("[!.]*-seed[0-9]*.json")}
    results = sorted(filter(_is_ours, files))
    missing = {
        file.parent.relative_to(folder).as_posix(): benchmark
        for file in sorted(folder.rglob("run.yaml"))
        if not file.with_name("results.json").exists() and (benchmark := _benchmark_in(file))
    }
    if not results:
        started = f" These runs failed or have not finished: {abridge(missing)}."
        raise InputError(
            f"{folder} holds no results.json.{started if missing else ''} Let a run finish, or "
            "pass its folder."
        )
    return Runs(results, missing)


def _benchmark_in(file: Path) -> str | None:
    """Return the benchmark of a run's whole config, or ``None`` for any other YAML file."""
    try:
        config = documents.flatten(documents.read(file))
    except InputError:
        return "unknown" if file.with_name(".lock").exists() else None
    is_whole = {"version", "seed", "benchmark.name", "model.name", "method.name"} <= config.keys()
    return str(config["benchmark.name"]) if is_whole else None


def _is_ours(file: Path) -> bool:
    """Return false for another tool's JSON file. One in a run's folder is ours even if damaged."""
    if file.name == "results.json" and file.with_name("run.yaml").exists():
        return True
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        # A truncated file may be ours, so it is reported. A JSON Lines file is not ours.
        return file.read_bytes().startswith(b"{") and "Extra data" not in str(error)
    return isinstance(content, dict) and isinstance(content.get("format"), int)
