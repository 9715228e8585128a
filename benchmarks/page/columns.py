"""What each column of a table says about a row."""

from collections.abc import Callable, Iterable
from statistics import fmean
from typing import NamedTuple

from avalanche_sd.experiments.reports.groups import Group
from avalanche_sd.experiments.reports.published import published_for
from avalanche_sd.experiments.reports.result import Result
from avalanche_sd.experiments.reports.tables import Number
from benchmarks.page.plan import Row


class Entry(NamedTuple):
    row: Row
    group: Group
    #: That of the first row of the table, or of the pair, with which gains are paired.
    base: Group

    def mean(self, of: Callable[[Result], float | None], style: str = "z.1f") -> str:
        return str(Number.of(map(of, self.group.results), style) or "")

    def gains(self) -> list[float]:
        own, base = self.group.by_seed, self.base.by_seed
        seeds = [seed for seed in own if seed in base and own[seed] is not base[seed]]
        return [own[seed].acc - base[seed].acc for seed in seeds]


def protected(result: Result) -> float:
    """The directions held from the second task on, as a mean over tasks and layers."""
    counts = [
        spaces["I_hat"] + spaces["R_hat"] if "I_hat" in spaces else spaces["S"]
        for layers in result.dimensions[:-1]
        for spaces in layers.values()
    ]
    return fmean(counts or [0])


def _published(entry: Entry) -> str:
    figure = published_for(entry.group)
    return f"{figure.acc:.2f} / {figure.bwt:.1f}" if figure else ""


def _target(entry: Entry) -> str:
    figure, within, results = published_for(entry.group), entry.row.within, entry.group.results
    if not (figure and within and results):
        return ""
    gap = fmean(each.acc for each in results) - figure.acc
    return f"{gap:+z.2f}: {'within' if abs(gap) <= within else '**not** within'} {within:g}"


def _each(values: Iterable[float], style: str) -> str:
    return ", ".join(f"{value:{style}}" for value in values)


def _old_data(entry: Entry) -> str:
    return "stored" if entry.row.config.method.stores_old_data else "no"


COLUMNS: dict[str, Callable[[Entry], str]] = {
    "Method": lambda entry: entry.row.title,
    "Old data": _old_data,
    "Learning rate": lambda entry: f"{entry.row.config.train.lr:g}",
    "Seeds": lambda entry: _each(entry.group.by_seed, "d") or "not run",
    "ACC": lambda entry: entry.mean(lambda result: result.acc),
    "ACC by seed": lambda entry: _each((each.acc for each in entry.group.results), ".1f"),
    "BWT": lambda entry: entry.mean(lambda result: result.bwt),
    "Validation": lambda entry: entry.mean(lambda result: result.validation_acc),
    "Published": _published,
    "Against it": _target,
    "Gain": lambda entry: str(Number.of(entry.gains(), "+z.1f") or ""),
    "Gain by seed": lambda entry: _each(entry.gains(), "+z.1f"),
    "Protected": lambda entry: entry.mean(protected, ".0f"),
    "Epochs": lambda entry: entry.mean(lambda result: fmean(result.epochs), ".0f"),
    "Arguments of `run`": lambda entry: f"`{entry.row.run}`",
}
