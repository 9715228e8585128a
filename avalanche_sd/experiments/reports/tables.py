"""Builds each benchmark's table, independently of the format in which it is written."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from avalanche_sd.experiments.config.imports import short_name
from avalanche_sd.experiments.reports.benchmarks import Benchmark
from avalanche_sd.experiments.reports.groups import Group
from avalanche_sd.experiments.reports.published import published_for
from avalanche_sd.experiments.titles import RECONSTRUCTION, classifier_title


class Number(NamedTuple):
    mean: float
    #: The sample's standard deviation; ``None`` for a single value.
    deviation: float | None = None
    style: str = "z.1f"

    @classmethod
    def of(cls, values: Iterable[float | None], style: str = "z.1f") -> "Number | None":
        """Summarise the seeds, or return ``None`` if one of them did not measure this figure."""
        values = list(values)
        known = [value for value in values if value is not None]
        if not known or known != values:
            return None
        return cls(fmean(known), stdev(known) if len(known) > 1 else None, style)

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:{self.style.lstrip('+')}}"
        return f"{self.mean:{self.style}}{spread}"


Cell = str | Number | None


class Table(NamedTuple):
    title: str
    #: The cells of each column, by its heading. A column without any value is left out.
    columns: dict[str, list[Cell]]
    #: What the columns mean, and where their figures come from.
    explanations: list[str]
    #: The notes that every format prints, including LaTeX.
    caveats: list[str]
    #: The runs that failed or have not finished. A caveat names them too.
    missing: Sequence[str] = ()
    #: For each row, whether it is one of several settings of a method.
    in_grid: Sequence[bool] = ()

    @property
    def notes(self) -> list[str]:
        return [*self.caveats, *self.explanations]

    def rows(self) -> list[dict[str, Cell]]:
        rows = zip(*self.columns.values(), strict=True)
        return [dict(zip(self.columns, row, strict=True)) for row in rows]


def printable(text: str) -> str:
    """Replace control characters and other unprintable characters by spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


_UNITS = "Percent on test data, as the mean and, with several seeds, ± the standard deviation."
_MEANINGS = {
    "Validation": "the first score on held-out training data, by which to choose settings.",
    "Last": "final accuracy on all test examples.",
    "Average": "that after each task, on the tasks so far, averaged.",
    "ACC": "final accuracy, mean over tasks.",
    "BWT": "its change since each task was learned.",
    "FWT": "accuracy on each task just before it is trained, less that of the untrained model.",
    "Learning": "accuracy on each task right after it.",
    "Incremental": "ACC after each task, averaged.",
    "Gain": "ACC less that of the base, paired by seed.",
}
_GRID = (
    "Some methods ran with several settings. Choose among them by Validation, never by a test "
    "score: --select validation does that."
)
_BLIND_GRID = (
    "Some methods ran with several settings, but without validation data. Do not choose among "
    "them by these test scores: run them with benchmark.validation=0.1 and --select validation."
)

MISSING = "Failed or not finished"


def tables_of(benchmarks: Sequence[Benchmark], missing: Mapping[str, str]) -> list[Table]:
    """Return a table for each benchmark. ``missing`` has the benchmark of each run without results.

    The runs of a benchmark that has no results at all get a table without rows.
    """
    by_name = defaultdict(list)
    for run, name in missing.items():
        by_name[name].append(run)
    tables = [(each.groups[0].settings["benchmark.name"], _table_of(each)) for each in benchmarks]
    for name in sorted(by_name.keys() - dict(tables).keys()):
        tables.append((name, Table(f"{short_name(name)}, no finished run", {}, [], [])))
    return [_naming(by_name[name], table) for name, table in tables]


def _naming(missing: list[str], table: Table) -> Table:
    notes = [f"{MISSING}, and so left out: {', '.join(missing)}."] if missing else []
    return table._replace(caveats=[*notes, *table.caveats], missing=missing)


def _table_of(benchmark: Benchmark) -> Table:
    rows = [_row(group) for group in benchmark.groups]
    columns = {heading: [row[heading] for row in rows] for heading in rows[0]}
    filled = {heading: cells for heading, cells in columns.items() if any(cells)}
    searches = benchmark.candidates().values()
    in_grid = {group for each in searches if len(each) > 1 for group in each}
    meanings = [f"{heading}: {text}" for heading, text in _MEANINGS.items() if heading in filled]
    explanations = [" ".join([_UNITS, *meanings]), *_on_choices(benchmark.groups)]
    explanations += [
        f"Warning for {group.label}: {warning}"
        for group in benchmark.groups
        for warning in next((each.warnings for each in group.results if each.warnings), [])
    ]
    if in_grid:
        can_choose = all(group.has_validation for group in in_grid)
        explanations.insert(0, _GRID if can_choose else _BLIND_GRID)
    explanations += [
        f"Published {group.label}: {figure.source}."
        for group in benchmark.groups
        if (figure := published_for(group))
    ]
    caveats = [RECONSTRUCTION] if any(group.has_sd for group in benchmark.groups) else []
    caveats += [
        f"{file} repeats a seed of {group.label} with other figures, and is left out."
        for group in benchmark.groups
        for file in group.repeats
    ]
    marks = [group in in_grid for group in benchmark.groups]
    return Table(benchmark.title, filled, explanations, caveats, in_grid=marks)


def _row(group: Group) -> dict[str, Cell]:
    results, figure, base = group.results, published_for(group), group.base
    others = base.by_seed if base else {}
    gains = [each.acc - others[each.seed].acc for each in results if each.seed in others]
    base_label = base.label if base else ""
    if 0 < len(gains) < len(results):
        base_label += f", {len(gains)} of the seeds"
    has_classifier = results[0].classifier or results[0].scenario == "class-incremental"
    titles = dict.fromkeys(classifier_title(each.classifier, each.predicts_by) for each in results)
    return {
        "Method": group.label,
        "Classifier": " or ".join(titles) if has_classifier else "",
        "Chosen": _chosen(group),
        "Seeds": Number(len(results), style=".0f"),
        "Validation": Number.of(each.validation_acc for each in results),
        "Old data": {True: "stored", False: "no", None: "unknown"}[results[0].stores_old_data],
        "Last": Number.of(each.last_acc for each in results) if has_classifier else None,
        "Average": Number.of(each.average_acc for each in results) if has_classifier else None,
        "ACC": Number.of(each.acc for each in results),
        "BWT": Number.of(each.bwt for each in results),
        "FWT": Number.of(each.fwt for each in results),
        "Published ACC": figure and Number(figure.acc, style=".2f"),
        "Published BWT": figure and Number(figure.bwt),
        "Learning": Number.of(each.learning_accuracy for each in results),
        "Incremental": Number.of(each.incremental_accuracy for each in results),
        "Gain": Number.of(gains, "+z.1f"),
        "Base": base_label,
        "Seconds": Number.of((sum(each.seconds) for each in results), ".0f"),
        "Peak MB": _megabytes((each.peak_memory_bytes for each in results), ".0f"),
        "State MB": _megabytes((each.state_bytes for each in results), ".2f"),
    }


def _chosen(group: Group) -> str:
    edges = group.choice.edges if group.choice else {}
    return ", ".join(
        group.describe(key) + (f" (the {edge} tried)" if edge else "")
        for key, edge in edges.items()
    )


def _on_choices(groups: Sequence[Group]) -> list[str]:
    """Return the notes that say how settings were chosen, and which lie at an edge of the grid."""
    choices = {group.label: group.choice for group in groups if group.choice}
    ways = [
        f"{label}, among {choice.candidates} with seed {', '.join(map(str, choice.seeds))}"
        for label, choice in choices.items()
    ]
    if not ways:
        return []
    notes = [f"Chosen: the settings with the best validation ACC. {'; '.join(ways)}."]
    if at_edge := [label for label, choice in choices.items() if any(choice.edges.values())]:
        notes.append(
            f"At the edge of the grid: {'; '.join(at_edge)}. A better value may lie beyond it, so "
            "widen the grid."
        )
    return notes


def _megabytes(counts: Iterable[int | None], style: str) -> Number | None:
    known = [count for count in counts if count is not None]
    return Number(fmean(known) / 1e6, style=style) if known else None
