"""The process that trains one run of a comparison."""

import os
import sys
import threading
from pathlib import Path

from avalanche_sd.experiments.exits import exit_status
from avalanche_sd.experiments.running.launch import launch


def train(folder: str, data: str, device: str) -> int:
    """Train the run in ``folder`` and return its exit status. Empty strings select defaults."""
    out, source = Path(folder), Path(data) if data else None
    return exit_status(lambda: launch(str(out / "run.yaml"), [], source, out, device or None))


def main() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    sys.exit(train(*sys.argv[1:]))


def _die_with_parent() -> None:
    """Exit when the parent process ends, which closes the pipe on stdin.

    An orphaned worker would keep its run folder locked.
    """
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
