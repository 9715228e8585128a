"""Finds out how much more memory this process can allocate, and when it has run out."""

import errno
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: For cgroups v2 and v1: the subfolder, the file with the limit, and the key in ``memory.stat`` of
#: the memory that cannot be reclaimed.
_FILES = [("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")]
#: Torch raises a ``RuntimeError`` with these words on a GPU, and on the CPUs of various systems.
_EXHAUSTED = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc")


def free_memory() -> int:
    """Return the available memory in bytes, within any limits on this process.

    A container or a Slurm job may be allowed far less than its machine has.
    """
    room = [psutil.virtual_memory().available]
    if hasattr(psutil, "RLIMIT_AS"):  # the limit that `ulimit -v` sets
        process = psutil.Process()
        if (limit_in_bytes := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            room.append(limit_in_bytes - process.memory_info().vms)
    with suppress(OSError):  # not Linux
        for line in _MEMBERSHIP.read_text().splitlines():
            group = PurePosixPath(line.split(":", 2)[-1].lstrip("/"))
            for level in (group, *group.parents):
                for version, limit, key in _FILES:
                    folder = _GROUPS / version / level
                    # The file is missing under the other cgroup version, and holds "max" if there
                    # is no limit.
                    with suppress(OSError, ValueError):
                        room.append(int((folder / limit).read_text()) - _used(folder, key))
    return min(room)


def out_of_memory(error: BaseException | None) -> BaseException | None:
    """Return the failed allocation that is this error or caused it, if there is one."""
    if (
        error is None
        or isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or type(error).__name__ == "OutOfMemoryError"  # naming torch's class would import torch
        or (isinstance(error, RuntimeError) and _EXHAUSTED.search(str(error)))
    ):
        return error
    return out_of_memory(error.__cause__)


def _used(group: Path, key: str) -> int:
    file = group / "memory.stat"
    lines = file.read_text().splitlines() if file.exists() else []
    return int(dict(map(str.split, lines)).get(key, 0))
