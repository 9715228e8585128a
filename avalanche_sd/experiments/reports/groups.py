"""Groups of runs that differ only by their seed. Each is one row of a table."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.imports import short_name
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.reports.origin import origin_of
from avalanche_sd.experiments.reports.result import Result
from avalanche_sd.utils.variant import Variant

#: Settings that a label shows whenever they differ from these published values.
AS_PUBLISHED = {
    "method.softness": None,
    "method.two_sided": False,
    "method.lwf.alpha": None,
    "method.decoupling.split": True,
}


class Choice(NamedTuple):
    """How ``--select validation`` chose a group among the settings of its method."""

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

    @cached_property
    def data_and_model(self) -> str:
        """The settings that two groups must share to be compared with each other."""
        items = (item for item in self.settings.items() if defines_data_or_model(item[0]))
        return repr(sorted(item for item in items if item[1] is not None))

    def search_keys(self) -> list[str]:
        """Return this group's search keys.

        Groups with the same key compete in ``--select validation``.
        """
        fixed = [
            (key, value)
            for key, value in sorted(self.settings.items())
            if key.startswith("benchmark.") or key.endswith(".code") or key == "model.name"
        ]
        plugins = [each.get("code") for each in self.settings.get("plugins") or ()]
        departures = [
            key for key, usual in AS_PUBLISHED.items() if self.settings.get(key, usual) != usual
        ]
        method = "+".join([self.method, *self.additions, *departures])
        entries = dict.fromkeys(origin_of(file).entry or method for file in self.files)
        return [json.dumps([entry, fixed, plugins]) for entry in entries]

    def describe(self, key: str) -> str:
        value = self.settings[key]
        return f"{short_key(key)}={value if isinstance(value, str) else json.dumps(value)}"

    def differences(self, other: "Group") -> set[str]:
        keys = self.settings.keys() | other.settings.keys()
        return {key for key in keys if self.settings.get(key) != other.settings.get(key)}


def groups_without_results(folders: Iterable[Path]) -> list[Group]:
    """Return the settings of runs that failed or have not finished, where they can be read."""
    groups = []
    for file in (folder / "run.yaml" for folder in folders):
        with suppress(InputError):
            config = Config(**documents.read(file))
            settings = settings_of(config.model_dump(mode="json"))
            groups.append(Group(config.method.variant, settings, files=[file]))
    return groups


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


def short_key(key: str) -> str:
    section, _, rest = key.partition(".")
    return section if rest == "name" else rest.removeprefix("arguments.") or key


def defines_data_or_model(key: str) -> bool:
    """Return whether a key concerns the data, the network or the classifier, which must match."""
    return key.startswith(("benchmark.", "model.", "classifier")) and key != "model.trained_layers"
