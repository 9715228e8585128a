"""``python -m benchmarks.decoupling.record FOLDER CONFIG ...``

The same as ``avalanche-sd run CONFIG --out FOLDER ...`` for GPM, with or without SD, but it also
keeps each task's covariances.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import torch

from avalanche_sd import cli
from avalanche_sd.engine.method import Memory, Position
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.methods.gpm import GPMMethod


def record(folder: Path, arguments: Sequence[str]) -> int:
    remember = GPMMethod.remember

    # A plugin could do this, but a run with a plugin of one's own does not resume.
    def keeping(method: GPMMethod, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        path = folder / "covariances" / at.layer / f"{at.task}.pt"
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(covariance.without_rows().matrix, path)
        return remember(method, memory, covariance, at)

    with patch.object(GPMMethod, "remember", keeping):
        return cli.main(["run", *arguments, "--out", str(folder)])


if __name__ == "__main__":
    sys.exit(record(Path(sys.argv[1]), sys.argv[2:]))
