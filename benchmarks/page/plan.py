"""The rows of ``tables.yaml``, and the result files that belong to each."""

import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from avalanche_sd.errors import InputError, abridge
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.config.user_methods import resolve_config
from avalanche_sd.experiments.reports.groups import Group, settings_of
from avalanche_sd.experiments.reports.result import Result
from avalanche_sd.experiments.running.folder import read_results
from avalanche_sd.experiments.titles import title_of
from avalanche_sd.utils.settings import Settings


class Row(Settings):
    #: The arguments of ``avalanche-sd run``, without the seed, as typed in a shell.
    run: str
    label: str = ""
    #: Whether the gains of the rows below are over this one.
    control: bool = False

    @cached_property
    def config(self) -> Config:
        preset, *overrides = shlex.split(self.run)
        return resolve_config(documents.load(preset, overrides))

    @cached_property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.config.model_dump(mode="json"))

    @property
    def title(self) -> str:
        return self.label or title_of(self.config.method.variant)

    @property
    def stem(self) -> str:
        """How its files begin: the preset, and the overrides without their sections."""
        unquoted = " ".join(shlex.split(self.run))
        return re.sub(r" ([\w-]+\.)*(?=\w+=)", ",", re.sub(r"=\S+:", "=", unquoted))


class Table(Settings):
    columns: tuple[str, ...]
    rows: tuple[Row, ...]


class Plan:
    def __init__(self, benchmarks: Path) -> None:
        self.folder = benchmarks / "results"
        document = documents.read(benchmarks / "tables.yaml")
        self.tables = {name: Table(**table) for name, table in document.items()}
        self._rows = [row for table in self.tables.values() for row in table.rows]

    def group(self, row: Row) -> Group:
        """All seeds of the row's config, whatever their files are called."""
        results = [result for _, result, settings in self._stored if settings == row.settings]
        by_seed = {each.seed: each for each in sorted(results, key=lambda each: each.seed)}
        return Group(row.config.method.variant, row.settings, by_seed)

    def results(self) -> list[Result]:
        return [result for _, result, _ in self._stored]

    def check(self) -> None:
        """No run goes unreported, and none stands for a preset that has changed since."""
        if strays := [str(file) for file, _, settings in self._stored if not self._row(settings)]:
            raise InputError(
                f"No row of tables.yaml has the config of {abridge(strays)}. Add a row, or run "
                "the row's command again and delete the file."
            )

    def collect(self, runs: Path) -> Iterator[Path]:
        """Copy in the finished runs that a row asks for."""
        for file, result, settings in _read(runs.rglob("results.json")):
            if row := self._row(settings):
                copy = self.folder / f"{row.stem}-seed{result.seed}.json"
                copy.parent.mkdir(parents=True, exist_ok=True)
                yield shutil.copyfile(file, copy)

    def _row(self, settings: dict[str, Any]) -> Row | None:
        return next((row for row in self._rows if row.settings == settings), None)

    @cached_property
    def _stored(self) -> list[tuple[Path, Result, dict[str, Any]]]:
        return list(_read(self.folder.rglob("*-seed*.json")))


def _read(files: Iterable[Path]) -> Iterator[tuple[Path, Result, dict[str, Any]]]:
    for file in sorted(files):
        result = Result(**read_results(file))
        yield file, result, settings_of(result.config)
