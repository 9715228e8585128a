"""A benchmark's figures. Each shows means over seeds."""

import textwrap
from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from avalanche_sd.experiments.reports.benchmarks import Benchmark
from avalanche_sd.experiments.reports.groups import Group
from avalanche_sd.experiments.reports.tables import printable

#: A figure with more curves or panels cannot be read, so only the best by validation are drawn.
MOST_GROUPS = 20
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a user's name is no formula
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
    "font.size": 9,
}
_SPACES = {"S": "Historic space S̄", "I": "Stability space I", "R": "Plasticity space R"}
_OVERLAPS = {
    "largest_cosine": "Largest principal cosine",
    "median_cosine": "Median principal cosine",
    "energy": "Share of energy in S̄",
}


def figures_of(benchmark: Benchmark) -> Iterator[tuple[str, Figure]]:
    def score(group: Group) -> float:
        return float(np.mean([each.validation_acc or 0 for each in group.results]))

    best = sorted(benchmark.groups, key=score, reverse=True)[:MOST_GROUPS]
    groups = [group for group in benchmark.groups if group in best]
    title = printable(benchmark.title)
    if len(groups) < len(benchmark.groups):
        title += f"; {len(groups)} of {len(benchmark.groups)} settings"
    if any(group.has_sd for group in groups):
        title += ". SD is a reconstruction"
    drawers = {"accuracy": _curves, "matrix": _matrices, "stability": _trade_off, "spaces": _spaces}
    with mpl.rc_context(_STYLE):
        for name, draw in {**drawers, "overlap": _overlaps}.items():
            if (figure := draw(groups)) is not None:
                figure.suptitle(title)
                yield name, figure


def _curves(groups: Sequence[Group]) -> Figure:
    figure, axes = _single("Tasks trained", "Mean accuracy on the tasks so far, %")
    handles = []
    for number, group in enumerate(groups):
        curves, look = np.array([each.curve for each in group.results]), _look(number)
        tasks, mean, spread = np.arange(1, curves.shape[1] + 1), curves.mean(0), _spread(curves)
        axes.fill_between(tasks, mean - spread, mean + spread, color=look["color"], alpha=0.2, lw=0)
        handles += axes.plot(tasks, mean, markersize=4, **look)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(axes, handles, [group.label for group in groups])
    return figure


def _trade_off(groups: Sequence[Group]) -> Figure:
    figure, axes = _single("Plasticity: learning accuracy, %", "Stability: BWT, %")
    axes.axhline(0, color="grey", linewidth=0.8)
    handles = []
    for number, group in enumerate(groups):
        points = np.array([(each.learning_accuracy, each.bwt) for each in group.results])
        (x, y), (across, up) = points.mean(0), _spread(points)
        handles.append(axes.errorbar(x, y, up, across, ls="none", capsize=2, **_look(number))[0])
    _legend(axes, handles, [group.label for group in groups])
    return figure


def _matrices(groups: Sequence[Group]) -> Figure:
    tasks = len(groups[0].results[0].accuracy_matrix)
    columns = 4 if len(groups) > 9 else min(len(groups), 3)
    rows = ceil(len(groups) / columns)
    figure = Figure((2.7 * columns + 1.6, 2.7 * rows + 0.4))
    matrices = np.full((len(groups), tasks, tasks), np.nan)
    for matrix, group in zip(matrices, groups, strict=True):
        for row in range(tasks):
            matrix[row, : row + 1] = np.mean([r.accuracy_matrix[row] for r in group.results], 0)
    low, high, edge = np.nanmin(matrices), np.nanmax(matrices), tasks + 0.5
    for number, (matrix, group) in enumerate(zip(matrices, groups, strict=True), 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="Task tested", ylabel="After task")
        image = axes.imshow(matrix, vmin=low, vmax=high, extent=(0.5, edge, edge, 0.5))
        axes.set_title(_wrapped(group.label), fontsize="medium")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=figure.axes, label="Accuracy, %", shrink=0.8, aspect=20 * rows)
    return figure


def _spaces(groups: Sequence[Group]) -> Figure | None:
    groups = [g for g in groups if all(r.dimensions and r.dimensions[-1] for r in g.results)]
    if not groups:
        return None
    # Each method with SD fills a row, and the others share the rest.
    groups.sort(key=lambda group: not group.has_sd)
    panels = [(g, space) for g in groups for space in _SPACES if space == "S" or g.has_sd]
    return _by_layer(panels, "dimensions", _SPACES, "Directions")


def _overlaps(groups: Sequence[Group]) -> Figure | None:
    groups = [group for group in groups if all(any(each.overlaps) for each in group.results)]
    if not groups:
        return None
    panels = [(group, key) for group in groups for key in _OVERLAPS]
    figure = _by_layer(panels, "overlaps", _OVERLAPS, "Overlap with earlier tasks")
    figure.axes[0].set_ylim(top=1.05)
    return figure


def _by_layer(
    panels: Sequence[tuple[Group, str]], field: str, titles: dict[str, str], up: str
) -> Figure:
    """Draw a curve for each layer. A panel names a group, and a key in its results' ``field``."""
    columns, rows = min(3, len(panels)), ceil(len(panels) / 3)
    figure = Figure((2.7 * columns + 2, 2.3 * rows + 0.5))
    records = [getattr(group.results[0], field) for group, _ in panels]
    layers = list({layer: 0 for record in records for task in record[::-1] for layer in task})
    colours = mpl.colormaps["viridis"](np.linspace(0, 0.9, len(layers)))
    for number, (group, key) in enumerate(panels):
        first = figure.axes[0] if number else None
        axes = figure.add_subplot(rows, columns, number + 1, sharey=first, xlabel="Tasks trained")
        for layer, colour in zip(layers, colours, strict=True):
            values = [
                [task.get(layer, {}).get(key, np.nan) for task in getattr(result, field)]
                for result in group.results
            ]
            axes.plot(range(1, len(values[0]) + 1), np.mean(values, 0), ".-", color=colour)
        axes.set_title(f"{_wrapped(group.label)}\n{titles[key]}", fontsize="medium")
        axes.set_ylabel("" if number % columns else up)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_ylim(bottom=0)
    every = ceil(len(layers) / 8)  # list at most 8 layers; the colours follow their order
    _legend(figure.axes[columns - 1], list(axes.lines)[::every], layers[::every])
    return figure


def _single(across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure((7.5, 4.2))
    axes = figure.add_subplot(xlabel=across, ylabel=up)
    axes.grid(alpha=0.25)
    return figure, axes


def _look(number: int) -> dict[str, Any]:
    return {"color": f"C{number % 10}", "marker": "osD^vPX"[number % 7]}


def _spread(values: Any) -> Any:
    return values.std(0, ddof=1) if len(values) > 1 else np.zeros(values.shape[1:])


def _legend(axes: Axes, handles: list[Any], labels: list[str]) -> None:
    # With a space in front, a name that starts with an underscore is not hidden.
    names = [f" {_wrapped(label)}" for label in labels]
    axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1.01, 1), fontsize="small")


def _wrapped(label: str) -> str:
    return textwrap.fill(printable(label), 36, max_lines=3)
