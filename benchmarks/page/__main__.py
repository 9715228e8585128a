"""Replaces what stands between ``<!-- name -->`` and ``<!-- end -->`` in the pages."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from avalanche_sd.experiments.exits import exit_status
from benchmarks.page.plan import Plan
from benchmarks.page.tables import blocks

PAGES = ["docs/results.md", "README.md"]
BLOCK = re.compile(r"(<!-- ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def rebuild(root: Path, runs: Sequence[Path] = ()) -> None:
    plan = Plan(root / "benchmarks")
    for folder in runs:
        for copy in plan.collect(folder):
            print(copy)
    plan.check()
    texts = blocks(plan)
    for page in (root / name for name in PAGES):
        text = page.read_text("utf-8")
        page.write_text(BLOCK.sub(lambda m: f"{m[1]}{texts[m[2]]}\n{m[3]}", text), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="folders of finished runs to add")
    folders = parser.parse_args().runs
    sys.exit(exit_status(lambda: rebuild(Path(__file__).parents[2], folders)))
