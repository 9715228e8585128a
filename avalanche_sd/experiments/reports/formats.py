"""Renders tables for the terminal, and as Markdown, LaTeX and CSV.

Names chosen by users are escaped, so that no format interprets them as markup or formulas.
"""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Sequence

from tabulate import tabulate

from avalanche_sd.experiments.reports.tables import MISSING, Cell, Number, Table

#: In the terminal these columns form a second table, so that the rows fit the window.
_COSTS = ("Old data", "Validation", "Seconds", "Peak MB", "State MB")
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # In braces, since a preceding \\ would read these as its arguments.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def printable(text: str) -> str:
    """Replace control characters and other unprintable characters by spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def terminal(tables: Sequence[Table]) -> str:
    parts = []
    for table in tables:
        scores = [heading for heading in table.columns if heading not in _COSTS]
        costs = ["Method", *(heading for heading in table.columns if heading in _COSTS)]
        parts.append(printable(table.title))
        if table.columns:
            parts += [_grid(table, headings, "simple", printable) for headings in (scores, costs)]
    notes = dict.fromkeys(note for table in tables for note in table.notes)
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
            parts.append(_grid(table, list(table.columns), "pipe", escape_markdown))
        parts += map(escape_markdown, table.notes)
    return "\n\n".join(parts) + "\n"


def latex(tables: Sequence[Table]) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in printable(text))

    def number(text: str) -> str:
        return f"${text.replace('±', chr(92) + 'pm')}$"

    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for table in tables:
        rows = [
            " & ".join(_text(cell, escape, number) for cell in row) + r" \\"
            for row in zip(*table.columns.values(), strict=True)
        ]
        sides = "".join(_side(cells)[0] for cells in table.columns.values())
        caption = escape(" ".join([f"{table.title}.", *table.notes]))
        lines += [r"\begin{table*}", r"\centering", rf"\caption{{{caption}}}"]
        if rows:
            lines += [r"\resizebox{\linewidth}{!}{%", rf"\begin{{tabular}}{{{sides}}}", r"\toprule"]
            lines += [" & ".join(table.columns) + r" \\", r"\midrule", *rows, r"\bottomrule"]
            lines.append(r"\end{tabular}}")
        lines.append(r"\end{table*}")
    return "\n".join(lines) + "\n"


def comma_separated(tables: Sequence[Table]) -> str:
    # Prefix a quote to text that a spreadsheet would evaluate as a formula.
    def inert(text: str) -> str:
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(text))

    records = []
    for table in tables:
        for row in zip(*table.columns.values(), strict=True):
            record: dict[str, object] = {"Benchmark": inert(table.title)}
            for heading, cell in zip(table.columns, row, strict=True):
                if isinstance(cell, Number):
                    record[heading] = round(cell.mean, 4)
                    if cell.deviation is not None:
                        record[f"{heading} std"] = round(cell.deviation, 4)
                else:
                    record[heading] = inert(cell or "")
            record["Note"] = "SD is a reconstruction" * ("+SD" in str(record["Method"]))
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


def _grid(table: Table, headings: list[str], style: str, escape: Callable[[str], str]) -> str:
    columns = [table.columns[heading] for heading in headings]
    rows = [[_text(cell, escape) for cell in row] for row in zip(*columns, strict=True)]
    return tabulate(
        rows, headings, style, colalign=list(map(_side, columns)), disable_numparse=True
    )


def _text(cell: Cell, escape: Callable[[str], str], number: Callable[[str], str] = str) -> str:
    return number(str(cell)) if isinstance(cell, Number) else escape(cell or "")


def _side(cells: list[Cell]) -> str:
    return "right" if any(isinstance(cell, Number) for cell in cells) else "left"
