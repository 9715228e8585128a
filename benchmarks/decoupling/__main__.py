"""Applies every reading to the covariances that ``record`` kept, and writes the dimensions."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.exits import exit_status
from avalanche_sd.experiments.running.folder import read_results
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.methods.gpm import GPMMethod
from benchmarks.decoupling.readings import READINGS, Layer

OUT = Path(__file__).parents[1] / "results" / "readings.json"


def measure(run: Path) -> dict[str, Any]:
    """The run's config, and for each reading R, R̂, I and Î by task, as means over the layers."""
    if not (run / "covariances").is_dir() or not (run / "results.json").is_file():
        raise InputError(f"{run} is no finished run of python -m benchmarks.decoupling.record.")
    results = read_results(run / "results.json")
    settings = results["config"]["method"]
    method = GPMMethod(**{key: settings[key] for key in GPMMethod.model_fields if key in settings})
    by_layer = []
    for name in results["dimensions"][0]:
        files = (run / "covariances" / name / f"{t}.pt" for t in range(len(results["dimensions"])))
        layer = Layer(name, [Covariance(torch.load(f, weights_only=True)) for f in files], method)
        by_layer.append([list(layer.dimensions(reading)) for reading in READINGS])
    means = torch.tensor(by_layer, dtype=torch.float64).mean(0).tolist()
    return {
        "format": 1,
        "config": results["config"],
        "readings": [
            {**reading._asdict(), "dimensions": dimensions}
            for reading, dimensions in zip(READINGS, means, strict=True)
        ],
    }


def write(run: Path) -> None:
    OUT.write_text(json.dumps(measure(run)) + "\n", "utf-8")
    print(OUT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoupling", description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a recorded run")
    folder = parser.parse_args().run
    sys.exit(exit_status(lambda: write(folder)))
