"""Keeps a second process out of a folder, without letting a dead one block it."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from avalanche_sd.errors import InputError

#: A lease that its holder has not renewed for this long is taken over.
LEASE_SECONDS = 60.0
#: How ``flock`` fails on a file system without it, such as some Lustre and NFS mounts.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, which ends with the process, even if that is killed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = _system_lock(folder) or _lease(folder)
    except Timeout:
        raise InputError(
            f"Another process is using {folder}. Wait for it, stop it, or choose another --out."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from error
    try:
        yield
    finally:
        lock.release()


def check_free(folder: Path) -> None:
    """Raise ``InputError`` if another process is using the folder. An unused one is not touched."""
    if (folder / ".lock").exists():
        with locked(folder):
            pass


def _system_lock(folder: Path) -> BaseFileLock | None:
    """Take the operating system's lock, or return ``None`` if the file system has none."""
    # The fallback is a marker file, which would block other nodes for good after a kill.
    lock = FileLock(folder / ".lock", timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno in _NO_FLOCK:
            return None
        raise
    return lock


def _lease(folder: Path) -> BaseFileLock:
    """Take a lease that a thread renews. Only waiting shows whether its holder is still alive."""

    def stop(_: object) -> None:
        # The process was suspended for so long that another took over, so it must write no more.
        message = f"lost the lock on {folder}. Run the same command to resume."
        print(f"avalanche-sd: error: {message}", file=sys.stderr, flush=True)
        os._exit(1)

    lease = SoftFileLease(folder / ".lease", lease_duration=LEASE_SECONDS, on_compromise=stop)
    with suppress(Timeout):
        lease.acquire(timeout=0.1)
        return lease
    print(f"Waiting to see whether another process still uses {folder}.", file=sys.stderr)
    lease.acquire(timeout=1.5 * LEASE_SECONDS)
    return lease
