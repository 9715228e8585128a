"""Sorts results by benchmark and network, and within each into groups that differ only by seed."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from avalanche_sd.errors import InputError, suggest
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.imports import short_name
from avalanche_sd.experiments.config.method_configs import BASELINES, CONTROLS
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.reports.origin import origin_of
from avalanche_sd.experiments.reports.result import Result, title_of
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
#: Settings that a label shows whenever they differ from these published values.
_AS_PUBLISHED = {"method.softness": None, "method.decoupling.split": True}


class Choice(NamedTuple):
    """How a group came to stand for its method."""

    #: For each key that varied, "smallest" or "largest" if its value is at an edge of the grid.
    edges: dict[str, str | None]
    candidates: int
    #: The seeds whose validation data decided.
    seeds: list[int]


@dataclass(eq=False)
class Group:
    """The runs that differ only by their seed, which make one row of a table."""

    method: str
    #: The config by dotted key, without the seed.
    settings: dict[str, Any]
    by_seed: dict[int, Result] = field(default_factory=dict)
    label: str = ""
    #: The group that its accuracy is compared with, seed by seed.
    base: "Group | None" = None
    #: The files that repeat one of its seeds with other figures, and so are left out.
    repeats: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    choice: Choice | None = None

    @property
    def results(self) -> list[Result]:
        return list(self.by_seed.values())

    @property
    def has_sd(self) -> bool:
        return Variant.parse(self.method).decoupled

    @property
    def has_validation(self) -> bool:
        return all(result.validation_acc is not None for result in self.results)

    @property
    def extensions(self) -> list[str]:
        return self.settings.get("method.extensions") or []

    @property
    def additions(self) -> list[str]:
        plugins = self.settings.get("plugins") or ()
        return [*self.extensions, *(short_name(plugin["name"]) for plugin in plugins)]

    def search_keys(self) -> list[str]:
        """Return what the groups share among which a choice may be made. There is usually one."""
        fixed = [
            (key, value)
            for key, value in sorted(self.settings.items())
            if key.startswith("benchmark.") or key.endswith(".code") or key == "model.name"
        ]
        plugins = [each.get("code") for each in self.settings.get("plugins") or ()]
        departures = [
            key for key, usual in _AS_PUBLISHED.items() if self.settings.get(key, usual) != usual
        ]
        method = "+".join([self.method, *self.additions, *departures])
        entries = dict.fromkeys(origin_of(file).entry or method for file in self.files)
        return [json.dumps([entry, fixed, plugins]) for entry in entries]

    def describe(self, key: str) -> str:
        value = self.settings[key]
        return f"{_short(key)}={value if isinstance(value, str) else json.dumps(value)}"

    def differences(self, other: "Group") -> set[str]:
        keys = self.settings.keys() | other.settings.keys()
        return {key for key in keys if self.settings.get(key) != other.settings.get(key)}


@dataclass
class Benchmark:
    """The rows of one table. Making it labels them, pairs them with their bases and sorts them."""

    title: str
    groups: list[Group]
    #: The method that the user wants all others paired with.
    base: str | None = None

    def __post_init__(self) -> None:
        for group in self.groups:
            group.label = _label(group, self.groups)
            group.base = _base(group, self.groups, self.base)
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
    benchmarks, titles = [], [title for title, _ in found]
    for (title, content), by_key in sorted(found.items()):
        suffix = f" (data {content[:8] or 'unknown'})" if titles.count(title) > 1 else ""
        benchmarks.append(Benchmark(title + suffix, list(by_key.values()), base))
    return benchmarks


def check_base(base: str | None, methods: set[str]) -> None:
    if base is not None and base not in methods:
        raise InputError(
            f"--base: no run has the method {base!r}. {suggest(base, sorted(methods))}"
        )


def groups_without_results(folders: Iterable[Path]) -> list[Group]:
    """Return the settings of runs that failed or have not finished, where they can be read."""
    groups = []
    for file in (folder / "run.yaml" for folder in folders):
        with suppress(InputError):
            config = Config(**documents.read(file))
            settings = settings_of(config.model_dump(mode="json"))
            groups.append(Group(config.method.variant, settings, files=[file]))
    return groups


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
    title = f"{name}, {tasks} task{'s' * (tasks > 1)}, {model}"
    title += ", class-incremental" * is_class_incremental
    return _Run(file, result, settings, title, protocol)


def settings_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config by dotted key, without the seed. Each extension gets keys of its own."""
    if config["benchmark"].get("scenario") == "task-incremental":
        config = config | {"classifier": True}  # it has no effect, and its defaults have changed
    with suppress(InputError):  # a method that this installation lacks
        config = Config(**config).model_dump(mode="json")  # fills in keys that are newer than it
    if sections := config["method"].get("extensions"):
        by_name = {short_name(section["name"]): section for section in sections}
        config = config | {
            "method": config["method"] | {"extensions": list(by_name)},
            **{f"extension.{name}": section for name, section in by_name.items()},
        }
    return {key: value for key, value in documents.flatten(config).items() if key != "seed"}


def _place(group: Group) -> tuple[int, list[str], list[float], str]:
    """Return the key by which the rows of a table are sorted."""
    numbers = [value for value in group.settings.values() if isinstance(value, int | float)]
    return [*_ORDER, group.method].index(group.method), group.extensions, numbers, group.label


def _label(group: Group, groups: Sequence[Group]) -> str:
    """Return the method's title, with the settings that tell this group from similar ones."""
    peers = [
        other
        for other in groups
        if (other.method, other.extensions) == (group.method, group.extensions)
        if _is_alike(group, other)
    ]
    keys = {key for other in peers for key in group.differences(other)}
    keys |= {
        key
        for other in groups
        if other.method == group.method and _is_alike(group, other)
        for key in group.differences(other)
        if not key.startswith(("method.extensions", "extension."))
    }
    keys |= {
        key for other in groups for key in group.differences(other) if _defines_data_or_model(key)
    }
    keys |= {key for key, usual in _AS_PUBLISHED.items() if group.settings.get(key) != usual}
    title = title_of(group.method)
    if any(other.method != group.method and title_of(other.method) == title for other in groups):
        keys.add("method.name")  # a user's class has the name of a shipped method
    # Values that were chosen have a column of their own, so a label suits every benchmark.
    tuned = group.choice.edges.keys() if group.choice else set()
    details = [
        f"tuned {_short(key)}" if key in tuned else group.describe(key)
        for key in group.settings
        if key in keys and key != "plugins"
    ]
    plugins = group.settings.get("plugins") or ()
    if "plugins" in keys:
        details += [f"{k}={v}" for plugin in plugins for k, v in plugin["arguments"].items()]
        details += [f"code={plugin['code']}" for plugin in plugins if plugin.get("code")]
    title = " + ".join([title, *group.additions])
    return f"{title} ({', '.join(details)})" if details else title


def _short(key: str) -> str:
    section, _, rest = key.partition(".")
    return section if rest == "name" else rest.removeprefix("arguments.") or key


def _base(group: Group, groups: Sequence[Group], chosen: str | None) -> Group | None:
    """Return the most similar group without extensions, or else without SD, or else of Naive."""
    simpler = [group.method] * bool(group.extensions)
    simpler += [Variant.parse(group.method).name] * group.has_sd
    for method in [chosen] if chosen else [*simpler, "naive"]:
        candidates = [
            other
            for other in groups
            if other.method == method and not (other.settings.get("plugins") or other.extensions)
            if other.by_seed.keys() & group.by_seed.keys() and _is_alike(group, other)
        ]
        if candidates and group not in candidates:
            return min(candidates, key=lambda other: len(group.differences(other)))
    return None


def _defines_data_or_model(key: str) -> bool:
    """Return whether a key concerns the data, the network or the classifier, which must match."""
    return key.startswith(("benchmark.", "model.", "classifier")) and key != "model.trained_layers"


def _is_alike(first: Group, second: Group) -> bool:
    return not any(map(_defines_data_or_model, first.differences(second)))
