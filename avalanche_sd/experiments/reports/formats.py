"""Renders tables for the terminal, and as Markdown and CSV.

Names chosen by users are escaped, so that no format interprets them as markup or formulas.
"""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Sequence

from tabulate import tabulate

from avalanche_sd.experiments.reports.latex import latex
from avalanche_sd.experiments.reports.tables import MISSING, Cell, Number, Table, printable

#: In the terminal these columns form a table of their own, so that the rows fit the window.
_NOT_TEST_SCORES = ("Chosen", "Validation", "Old data", "Seconds", "Peak MB", "State MB")
_WITHHELD = "The test scores of those settings are left out here. The report's table.md has them."


def terminal(tables: Sequence[Table]) -> str:
    """Return the tables as plain text. They hide a grid's test scores, lest one tune on them."""
    parts, notes = [], []
    for table in tables:
        parts.append(printable(table.title))
        rows = table.rows()
        scored = [
            row
            for row, in_grid in zip(rows, table.in_grid, strict=True)
            if not (in_grid and row.get("Validation"))
        ]
        others = ["Method", *(each for each in _NOT_TEST_SCORES if each in table.columns)]
        scores = [each for each in table.columns if each not in _NOT_TEST_SCORES]
        shown = [(rows, others), (scored, scores)]
        for own, headings in shown if len(scored) < len(rows) else reversed(shown):
            parts += [_grid(own, headings, "simple", printable)] if own else []
        own_notes = table.notes
        if len(scored) < len(rows):  # it follows the first explanation, which is about the grid
            own_notes.insert(len(table.caveats) + 1, _WITHHELD)
        notes += own_notes
    notes = list(dict.fromkeys(notes))
    # The name of a run stays on one line.
    wrapper = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False)
    return "\n\n".join([*parts, "\n".join(wrapper.fill(printable(note)) for note in notes)])


def escape_markdown(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", printable(text))
    # Keep URLs, addresses and emoji codes from being rendered as such.
    return re.sub(r"(?<=www)\.|:(?=\S)|@", r"\\\g<0>", text)


def markdown(tables: Sequence[Table]) -> str:
    parts = []
    for table in tables:
        parts.append(f"## {escape_markdown(table.title)}")
        if table.columns:
            parts.append(_grid(table.rows(), list(table.columns), "pipe", escape_markdown))
        parts += map(escape_markdown, table.notes)
    return "\n\n".join(parts) + "\n"


def comma_separated(tables: Sequence[Table]) -> str:
    # Prefix a quote to text that a spreadsheet would evaluate as a formula.
    def inert(text: str) -> str:
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(text))

    records = []
    for table in tables:
        for row in table.rows():
            record: dict[str, object] = {"Benchmark": inert(table.title)}
            for heading, cell in row.items():
                if isinstance(cell, Number):
                    record[heading] = round(cell.mean, 4)
                    if cell.deviation is not None:
                        record[f"{heading} std"] = round(cell.deviation, 4)
                else:
                    record[heading] = inert(cell or "")
            record["Note"] = "SD is a reconstruction" if "+SD" in str(record["Method"]) else ""
            records.append(record)
        records += [
            {"Benchmark": inert(table.title), "Method": inert(run), "Seeds": 0, "Note": MISSING}
            for run in table.missing
        ]
    fullest_first = sorted(records, key=len, reverse=True)
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(dict.fromkeys(key for each in fullest_first for key in each))
    )
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


FILES = {"md": markdown, "csv": comma_separated, "tex": latex}


def _grid(
    rows: list[dict[str, Cell]], headings: list[str], style: str, escape: Callable[[str], str]
) -> str:
    headings = [heading for heading in headings if any(row[heading] for row in rows)]
    texts = [[_text(row[heading], escape) for heading in headings] for row in rows]
    sides = [
        "right" if any(isinstance(row[heading], Number) for row in rows) else "left"
        for heading in headings
    ]
    return tabulate(texts, headings, style, colalign=sides, disable_numparse=True)


def _text(cell: Cell, escape: Callable[[str], str]) -> str:
    return str(cell) if isinstance(cell, Number) else escape(cell or "")
