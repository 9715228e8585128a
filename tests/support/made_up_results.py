"""Results files whose reports can be worked out by hand."""

import csv
import json
from pathlib import Path

from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.reports import formats
from avalanche_sd.experiments.reports.benchmarks import benchmarks_in
from avalanche_sd.experiments.reports.finding import find_runs
from avalanche_sd.experiments.reports.tables import tables_of


def write(preset, seed, matrix, *overrides, **fields):
    config = Config(**documents.load(preset, [f"seed={seed}", *overrides]))
    spaces = {"S": 9, "I": 2, "R": 7} if "-sd" in preset else {"S": 9}
    results = {
        "format": 1,
        "method": config.method.variant,
        "acc": sum(matrix[-1]) / len(matrix),
        "bwt": matrix[-1][0] - matrix[0][0],
        "accuracy_matrix": matrix,
        "seconds": [10, 20 + 2 * seed],
        "dimensions": [{"_$x^$": spaces} if "gpm" in preset else {}] * 2,
        "stores_old_data": config.method.stores_old_data,
        "data": {"sha256": "abc"},
        "config": config.model_dump(mode="json"),
    }
    file = Path(f"out/{len(list(Path().glob('out/[0-9]*')))}/results.json")
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(results | fields))
    return file


def tables(base=None):
    runs = find_runs(Path("out"))
    return tables_of(benchmarks_in(runs.results, base), runs.missing)


def rows(base=None):
    text = formats.comma_separated(tables(base))
    return {row["Method"]: row for row in csv.DictReader(text.splitlines())}
