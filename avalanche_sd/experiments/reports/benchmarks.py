"""Reads results files, and sorts them into a table for each benchmark and network."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from avalanche_sd.errors import InputError, suggest
from avalanche_sd.experiments.config.imports import short_name
from avalanche_sd.experiments.config.method_configs import BASELINES, CONTROLS
from avalanche_sd.experiments.reports.groups import Group, settings_of
from avalanche_sd.experiments.reports.labels import label_all
from avalanche_sd.experiments.reports.origin import origin_of
from avalanche_sd.experiments.reports.pairing import pair_all
from avalanche_sd.experiments.reports.result import Result
from avalanche_sd.experiments.running.folder import read_results
from avalanche_sd.methods import METHODS
from avalanche_sd.utils import atomic_files
from avalanche_sd.utils.variant import Variant

_MOVE_IT = "Move it elsewhere, and if it is a run's, run that command again."
_ORDER = [
    *CONTROLS,
    *BASELINES,
    *(str(Variant(name, sd)) for name in METHODS for sd in (False, True)),
]


@dataclass
class Benchmark:
    """The rows of one table. Making it labels them, pairs them with their bases and sorts them."""

    title: str
    groups: list[Group]
    #: The method that the user wants all others paired with.
    base: str | None = None

    def __post_init__(self) -> None:
        label_all(self.groups)
        pair_all(self.groups, self.base)
        self.groups.sort(key=_place)

    def candidates(self) -> dict[str, list[Group]]:
        """Return for each method the groups that differ only by settings that can be tuned."""
        by_method = defaultdict(list)
        for group in self.groups:
            for key in group.search_keys():
                by_method[key].append(group)
        return by_method


def benchmarks_in(files: Iterable[Path], base: str | None = None) -> list[Benchmark]:
    """Return a benchmark for each data set, network and, if there are several, protocol."""
    runs = [_read(file) for file in files]
    protocols: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        protocols[run.title] |= {run.protocol} - {""}
    found: dict[tuple[str, str], dict[str, Group]] = defaultdict(dict)
    for file, result, settings, title, protocol in runs:
        if protocol and len(protocols[title]) > 1:
            title += f", {protocol}"
        groups, key = found[title, result.data_digest], json.dumps(settings, sort_keys=True)
        group = groups.setdefault(key, Group(result.method, settings))
        group.files.append(file)
        if group.by_seed.setdefault(result.seed, result).accuracy_matrix != result.accuracy_matrix:
            group.repeats.append(file)

    check_base(base, {run.result.method for run in runs})
    benchmarks, titles = [], Counter(title for title, _ in found)
    for (title, content), by_key in sorted(found.items()):
        suffix = f" (data {content[:8] or 'unknown'})" if titles[title] > 1 else ""
        benchmarks.append(Benchmark(title + suffix, list(by_key.values()), base))
    return benchmarks


def check_base(base: str | None, methods: set[str]) -> None:
    if base is not None and base not in methods:
        raise InputError(
            f"--base: no run has the method {base!r}. {suggest(base, sorted(methods))}"
        )


class _Run(NamedTuple):
    file: Path
    result: Result
    settings: dict[str, Any]
    title: str
    protocol: str


def _read(file: Path) -> _Run:
    with atomic_files.reading(file, _MOVE_IT):
        result = Result(**read_results(file))
        is_class_incremental = result.scenario == "class-incremental"
        # Elsewhere the section has no effect, so it must not tell runs apart.
        classifier = result.classifier if is_class_incremental else True
        settings = settings_of(result.config | {"classifier": classifier})
        name, model = (short_name(settings[f"{key}.name"]) for key in ("benchmark", "model"))
    tasks, protocol = len(result.accuracy_matrix), origin_of(file).protocol
    if name == "folders" and origin_of(file).entry:  # the user's config has a better name
        name = protocol
    title = f"{name}, {tasks} {'tasks' if tasks > 1 else 'task'}, {model}"
    if is_class_incremental:
        title += ", class-incremental"
    return _Run(file, result, settings, title, protocol)


def _place(group: Group) -> tuple[int, list[str], list[float], str]:
    """Return the key by which the rows of a table are sorted."""
    numbers = [value for value in group.settings.values() if isinstance(value, int | float)]
    return [*_ORDER, group.method].index(group.method), group.extensions, numbers, group.label
