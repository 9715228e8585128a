"""The Markdown that each block of the pages holds."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.decoupling.readings import Reading
from benchmarks.decoupling.supplement import SPACES, TABLE_1, distance
from benchmarks.page.columns import COLUMNS, Entry
from benchmarks.page.plan import Plan, Table


def blocks(plan: Plan) -> dict[str, str]:
    record = json.loads((plan.folder / "readings.json").read_text("utf-8"))
    readings = {_reading(each): each["dimensions"] for each in record["readings"]}
    return {
        **{name: _results(table, plan) for name, table in plan.tables.items()},
        "hardware": _hardware(plan),
        "readings": _readings(readings),
        "dimensions": _dimensions(readings[Reading()]),
    }


def _results(table: Table, plan: Plan) -> str:
    groups = [plan.group(row) for row in table.rows]
    entries = [
        Entry(row, groups[number], groups[number - number % 2 if table.pairs else 0])
        for number, row in enumerate(table.rows)
    ]
    return _grid(
        table.columns, ([COLUMNS[name](each) for name in table.columns] for each in entries)
    )


def _hardware(plan: Plan) -> str:
    machines = {
        "{processor} ({device}), {threads} thread{s}, torch {versions[torch]}".format(
            **result.machine, s="s" * (result.machine["threads"] > 1)
        )
        for result in plan.results()
    }
    return f"Measured on: {'; '.join(sorted(machines))}."


def _reading(stored: dict[str, Any]) -> Reading:
    return Reading(**{key: value for key, value in stored.items() if key != "dimensions"})


def _readings(readings: dict[Reading, list[list[float]]]) -> str:
    headings = [
        "`min_cosine`",
        "`accumulate`",
        "Other change",
        "I after tasks 2, 5, 10",
        "Distance",
    ]
    rows = [
        [
            f"{reading.min_cosine:g}",
            "yes" if reading.accumulate else "no",
            _change(reading),
            ", ".join(f"{dimensions[task - 2][2]:.0f}" for task in (2, 5, 10)),
            f"{distance(dimensions):.1f}",
        ]
        for reading, dimensions in sorted(readings.items(), key=lambda item: distance(item[1]))
    ]
    return _grid(headings, rows)


def _change(reading: Reading) -> str:
    changes = {
        "`S_t` meets each earlier task": reading.pairwise,
        "TRGP's `S_t`": reading.task_space == "trgp",
        "ε of the whole covariance": reading.epsilon_of == "whole",
    }
    return "; ".join(text for text, applies in changes.items() if applies)


def _dimensions(dimensions: list[list[float]]) -> str:
    rows = [
        [str(task), *(f"{ours:.0f} ({theirs})" for ours, theirs in zip(*pair, strict=True))]
        for task, pair in enumerate(zip(dimensions, TABLE_1, strict=True), start=2)
    ]
    return _grid(["After task", *SPACES], rows)


def _grid(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])
