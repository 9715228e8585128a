"""Chooses each method's settings by ACC on validation data. Nothing here reads a test score."""

from statistics import fmean
from typing import Any

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.reports.groups import Benchmark, Choice, Group

NO_VALIDATION = (
    "--select validation needs validation data, but {} has none. Hold some training data out with "
    "benchmark.validation=0.1, or give a benchmark of your own a stream named 'valid'."
)


def selected(benchmark: Benchmark) -> Benchmark:
    """Return the benchmark with one group for each method. A tie goes to the first of them."""
    if not any(group.has_validation for group in benchmark.groups):
        raise InputError(NO_VALIDATION.format(benchmark.title))
    winners = [_best_of(candidates) for candidates in benchmark.candidates()]
    return Benchmark(benchmark.title, list(dict.fromkeys(winners)), benchmark.base)


def _best_of(candidates: list[Group]) -> Group:
    if len(candidates) == 1:
        return candidates[0]
    for group in candidates:
        if not group.has_validation:
            raise InputError(NO_VALIDATION.format(f"the run {group.files[0].parent}"))
    # Seeds differ in their data, so only those that every candidate has are comparable.
    seeds = sorted(set.intersection(*(set(group.by_seed) for group in candidates)))
    if not seeds:
        labels = "; ".join(group.label for group in candidates)
        raise InputError(f"These settings share no seed: {labels}. Run them all with one seed.")
    best = max(
        candidates, key=lambda group: fmean(group.by_seed[s].validation_acc or 0 for s in seeds)
    )
    tried = {
        key: [group.settings[key] for group in candidates if key in group.settings]
        for key in best.settings
    }
    edges = {
        key: _edge(best.settings[key], values)
        for key, values in tried.items()
        if any(value != values[0] for value in values)
    }
    best.choice = Choice(edges, len(candidates), seeds)
    return best


def _edge(value: Any, values: list[Any]) -> str | None:
    """Return at which end of the numbers that were tried a value lies, if at either."""
    numbers = {each for each in values if type(each) in (int, float)}
    if type(value) not in (int, float) or len(numbers) < 2:
        return None
    return {min(numbers): "smallest", max(numbers): "largest"}.get(value)
