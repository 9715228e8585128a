"""Tells from the folders above a run which benchmark and method the user named."""

from pathlib import Path
from typing import NamedTuple

from avalanche_sd.experiments.config.presets import benchmarks
from avalanche_sd.experiments.running.folder import METHOD_MARK


class Origin(NamedTuple):
    #: The benchmark as the user named it, such as ``cifar100-10-short``, or "" if that is unknown.
    protocol: str
    #: The entry of ``compare --methods``, or "". The entries ``trgp`` and ``best`` are one method.
    entry: str


def origin_of(file: Path) -> Origin:
    folders = file.absolute().parents
    for folder in folders:
        if (mark := folder / METHOD_MARK).is_file():
            return Origin(mark.read_text("utf-8", "replace"), folder.name)
    protocols = benchmarks()  # the default folders of run are named after their preset
    return Origin(next((each.name for each in folders if each.name in protocols), ""), "")
