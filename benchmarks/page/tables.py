"""The Markdown of the tables, and what each column says about a row."""

from collections.abc import Callable, Iterable
from statistics import fmean
from typing import NamedTuple

from avalanche_sd.experiments.reports.groups import Group
from avalanche_sd.experiments.reports.published import published_for
from avalanche_sd.experiments.reports.result import Result
from avalanche_sd.experiments.reports.tables import Number
from benchmarks.page.plan import Plan, Row, Table

Figure = Callable[[Result], float | None]


class Entry(NamedTuple):
    row: Row
    group: Group
    #: The runs of the control that gains are over, by seed.
    control: dict[int, Result]

    def mean(self, figure: Figure, style: str = "z.1f") -> str:
        return str(Number.of(map(figure, self.group.results), style) or "")

    def each(self, figure: Figure) -> str:
        """Return the figure of each seed, unless there is only one."""
        results = self.group.results
        return ", ".join(f"{figure(each):.1f}" for each in results) if len(results) > 1 else ""

    def gains(self) -> str:
        paired = [each for each in self.group.results if each.seed in self.control]
        return ", ".join(f"{each.acc - self.control[each.seed].acc:+z.1f}" for each in paired)


def blocks(plan: Plan) -> dict[str, str]:
    """Return the text of each block of the pages, by the name in its opening comment."""
    tables = {name: _markdown(table, plan) for name, table in plan.tables.items()}
    return tables | {"hardware": _hardware(plan.results())}


def _markdown(table: Table, plan: Plan) -> str:
    lines = [f"| {' | '.join(table.columns)} |", "|---" * len(table.columns) + "|"]
    control: dict[int, Result] = {}
    for row in table.rows:
        entry = Entry(row, plan.group(row), {} if row.control else control)
        lines.append(f"| {' | '.join(COLUMNS[name](entry) for name in table.columns)} |")
        if row.control:
            control = entry.group.by_seed
    return "\n".join(lines)


def _hardware(results: Iterable[Result]) -> str:
    machines = {
        "{processor} ({device}) with torch {versions[torch]}".format(**each.machine)
        for each in results
    }
    return f"The runs are from these machines: {'; '.join(sorted(machines))}."


def _protected(result: Result) -> float:
    """Return the directions held from the second task on, as a mean over tasks and layers."""
    counts = [
        spaces["I_hat"] + spaces["R_hat"] if "I_hat" in spaces else spaces["S"]
        for layers in result.dimensions[:-1]
        for spaces in layers.values()
    ]
    return fmean(counts or [0])


def _published(entry: Entry) -> str:
    figure = published_for(entry.group)
    return f"{figure.acc:.2f} / {figure.bwt:.1f}" if figure else ""


# The records without `last_acc` and `average_acc` have tasks of one size, where the means over
# tasks and over examples are the same.
def _last(result: Result) -> float:
    return result.last_acc or result.acc


def _average(result: Result) -> float:
    return result.average_acc or result.incremental_accuracy


COLUMNS: dict[str, Callable[[Entry], str]] = {
    "Method": lambda entry: entry.row.title,
    "Arguments": lambda entry: f"`{entry.row.run}`",
    "Old data": lambda entry: "stored" if entry.row.config.method.stores_old_data else "no",
    "Seeds": lambda entry: ", ".join(map(str, entry.group.by_seed)) or "not run",
    "Validation": lambda entry: entry.mean(lambda result: result.validation_acc),
    "ACC": lambda entry: entry.mean(lambda result: result.acc),
    "ACC by seed": lambda entry: entry.each(lambda result: result.acc),
    "BWT": lambda entry: entry.mean(lambda result: result.bwt),
    "Last": lambda entry: entry.mean(_last),
    "Last by seed": lambda entry: entry.each(_last),
    "Average": lambda entry: entry.mean(_average),
    "Published": _published,
    "Protected": lambda entry: entry.mean(_protected, ".0f"),
    "Gain by seed": Entry.gains,
}
