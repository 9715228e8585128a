"""Where a run came from, as the folders above it tell. Its config has only the final settings."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from avalanche_sd.experiments.config.presets import presets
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
    # The default folders of run, and those of earlier releases, are named after their preset.
    return Origin(next((each.name for each in folders if each.name in _protocols()), ""), "")


@cache
def _protocols() -> set[str]:
    return {name.partition("/")[0] for name in presets()}
