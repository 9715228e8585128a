"""Chooses each method's settings by ACC on validation data. Nothing here reads a test score."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.reports.benchmarks import Benchmark
from avalanche_sd.experiments.reports.groups import Choice, Group
from avalanche_sd.experiments.reports.origin import origin_of

NO_VALIDATION = (
    "--select validation needs validation data, but {} has none. Hold some training data out with "
    "benchmark.validation=0.1, or give a benchmark of your own a stream named 'valid'."
)


def selected(benchmarks: Sequence[Benchmark], failed: Sequence[Group] = ()) -> Iterator[Benchmark]:
    """Yield each benchmark with one group for each method. A tie goes to the first of them.

    The settings in ``failed`` have no results. They cannot be chosen, but were tried.
    """
    failures = defaultdict(list)
    for group in failed:
        for key in group.search_keys():
            failures[key, origin_of(group.files[0]).protocol].append(group)
    for benchmark in benchmarks:
        if not any(group.has_validation for group in benchmark.groups):
            raise InputError(NO_VALIDATION.format(benchmark.title))
        protocols = {origin_of(file).protocol for group in benchmark.groups for file in group.files}
        winners = []
        for key, candidates in benchmark.candidates().items():
            best, seeds = _best_of(candidates)
            groups = candidates + [group for each in protocols for group in failures[key, each]]
            tried = list({repr(sorted(g.settings.items())): g.settings for g in groups}.values())
            if len(tried) > 1:
                best.choice = Choice(_edges(best.settings, tried), len(tried), seeds)
            winners.append(best)
        yield Benchmark(benchmark.title, list(dict.fromkeys(winners)), benchmark.base)


def _best_of(candidates: list[Group]) -> tuple[Group, list[int]]:
    """Return the best group, and the seeds that decided."""
    for group in candidates:
        if len(candidates) > 1 and not group.has_validation:
            raise InputError(NO_VALIDATION.format(f"the run {group.files[0].parent}"))
    # Seeds differ in their data, so only those that every candidate has are comparable.
    seeds = sorted(set.intersection(*(set(group.by_seed) for group in candidates)))
    if not seeds:
        labels = "; ".join(group.label for group in candidates)
        raise InputError(f"These settings share no seed: {labels}. Run them all with one seed.")

    def score(group: Group) -> float:
        return fmean(group.by_seed[seed].validation_acc or 0 for seed in seeds)

    return max(candidates, key=score), seeds


def _edges(chosen: dict[str, Any], tried: list[dict[str, Any]]) -> dict[str, str | None]:
    by_key = {key: [each[key] for each in tried if key in each] for key in chosen}
    return {
        key: _edge(chosen[key], values)
        for key, values in by_key.items()
        if any(value != chosen[key] for value in values)
    }


def _edge(value: Any, values: list[Any]) -> str | None:
    """Return at which end of the numbers that were tried a value lies, if at either."""
    numbers = {each for each in values if type(each) in (int, float)}
    if type(value) not in (int, float) or len(numbers) < 2:
        return None
    return {min(numbers): "smallest", max(numbers): "largest"}.get(value)
