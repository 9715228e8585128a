"""One LaTeX table for a paper: a row for each method, and two scores for each benchmark."""

from collections import Counter
from collections.abc import Sequence

from avalanche_sd.experiments.reports.tables import Cell, Number, Table, printable

_SCORES, _CLASS_INCREMENTAL = ("ACC", "BWT"), ("Last", "Average")
#: With more benchmarks, the table spans both columns of a two-column page.
_MOST_IN_A_COLUMN = 2
_CAPTION = (
    r"Final accuracy (ACC) and backward transfer (BWT) on test data, in percent, as mean $\pm$ "
    "standard deviation over seeds."
)
_ESCAPES = {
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


def latex(tables: Sequence[Table]) -> str:
    filled = [table for table in tables if table.columns]
    kind = "table" if len(filled) <= _MOST_IN_A_COLUMN else "table*"
    caption = f"{_CAPTION} The best is in bold." if any(map(_has_bold, filled)) else _CAPTION
    if _CLASS_INCREMENTAL in map(_scores, filled):
        caption += (
            " Last is the final accuracy on all classes, and Average its mean over the tasks."
        )
    lines = [r"% Needs \usepackage{booktabs,graphicx}", rf"\begin{{{kind}}}", r"\centering"]
    lines += [
        rf"\caption{{{caption}}}",
        r"\label{tab:results}",
        *(_tabular(filled) if filled else ()),
    ]
    notes = [_escape(note) for table in tables for note in _notes(table, len(tables) > 1)]
    lines += [r"\par\smallskip", r"\parbox{\linewidth}{\scriptsize\raggedright"]
    lines += [rf"{note}\par" for note in dict.fromkeys(notes)]
    return "\n".join([*lines, "}", rf"\end{{{kind}}}"]) + "\n"


def _tabular(tables: Sequence[Table]) -> list[str]:
    cells = [_cells_by_method(table) for table in tables]
    rows = [
        [_escape(method), *(cell for own in cells for cell in own.get((method, count), ["--"] * 2))]
        for method, count in dict.fromkeys(key for own in cells for key in own)
    ]
    titles = [rf"\multicolumn{{2}}{{c}}{{{_stacked(table.title)}}}" for table in tables]
    rules = [rf"\cmidrule(lr){{{2 * n + 2}-{2 * n + 3}}}" for n in range(len(tables))]
    return [
        r"\smallskip\small\setlength{\tabcolsep}{4pt}",
        # Shrink a table that is too wide, and never enlarge one.
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'rr' * len(tables)}}}",
        r"\toprule",
        _line(["", *titles]),
        " ".join(rules),
        _line(["Method", *(heading for table in tables for heading in _scores(table))]),
        r"\midrule",
        *map(_line, rows),
        r"\bottomrule",
        r"\end{tabular}}",
    ]


def _cells_by_method(table: Table) -> dict[tuple[str, int], list[str]]:
    """Return each row's scores, by its label and by how often that label has occurred."""
    scores = [_numbers(table.columns[heading], _has_bold(table)) for heading in _scores(table)]
    seen: Counter[str] = Counter()
    cells = {}
    for method, *pair in zip(map(str, table.columns["Method"]), *scores, strict=True):
        seen[method] += 1
        cells[method, seen[method]] = pair
    return cells


def _scores(table: Table) -> tuple[str, str]:
    return _CLASS_INCREMENTAL if all(table.columns.get("Last", [None])) else _SCORES


def _numbers(column: Sequence[Cell], marks_best: bool) -> list[str]:
    numbers = [cell for cell in column if isinstance(cell, Number)]
    best = max(round(number.mean, 1) for number in numbers)
    return [
        (r"{\boldmath$%s$}" if marks_best and round(number.mean, 1) == best else "$%s$")
        % str(number).replace("±", r"\pm")
        for number in numbers
    ]


def _has_bold(table: Table) -> bool:
    """Return whether to mark the best score. In a grid that would invite tuning on test data."""
    return len(table.columns["Method"]) > 1 and not any(table.in_grid)


def _notes(table: Table, names_benchmark: bool) -> list[str]:
    """Return the notes under the table, on seeds, stored examples and chosen settings."""
    facts = []
    if table.columns:
        rows = table.rows()
        counts = Counter(str(row["Seeds"]) for row in rows)
        usual = counts.most_common(1)[0][0]
        others = [f"{row['Method']}: {row['Seeds']}" for row in rows if str(row["Seeds"]) != usual]
        facts.append(f"Number of seeds: {usual}" + (f" ({'; '.join(others)})." if others else "."))
        if storing := [str(row["Method"]) for row in rows if row["Old data"] == "stored"]:
            facts.append(f"With stored examples: {', '.join(storing)}.")
        if chosen := [f"{row['Method']}, {row['Chosen']}" for row in rows if row.get("Chosen")]:
            facts.append(f"Chosen on validation data: {'; '.join(chosen)}.")
    if names_benchmark or not table.columns:
        facts.insert(0, f"{table.title}.")
    return [" ".join(facts), *table.caveats]


def _stacked(title: str) -> str:
    """Set the benchmark's name above the rest of its title, which keeps its columns narrow."""
    name, *rest = title.split(", ")
    lines = r"\\".join(map(_escape, [name, ", ".join(rest[:2]), *rest[2:]]))
    return rf"\shortstack{{{lines}}}"


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _escape(text: str) -> str:
    return "".join(_ESCAPES.get(character, character) for character in printable(text))
