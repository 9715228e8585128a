"""How much memory this process can still take."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: Under each version of cgroups: the folder, the limit, and what cannot be reclaimed.
_FILES = [("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")]


def free_memory() -> int:
    """In bytes. A container or a Slurm job may be allowed far less than its machine has."""
    room = [psutil.virtual_memory().available]
    with suppress(OSError):  # not Linux
        for line in _MEMBERSHIP.read_text().splitlines():
            group = PurePosixPath(line.split(":", 2)[-1].lstrip("/"))
            for level in (group, *group.parents):
                for version, limit, key in _FILES:
                    folder = _GROUPS / version / level
                    with suppress(OSError, ValueError):  # the other version, or "max"
                        room.append(int((folder / limit).read_text()) - _used(folder, key))
    return min(room)


def _used(group: Path, key: str) -> int:
    file = group / "memory.stat"
    lines = file.read_text().splitlines() if file.exists() else []
    return int(dict(map(str.split, lines)).get(key, 0))
