"""Writes files atomically, and loads checkpoints without running code from them."""

import io
import os
import pickle
import re
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from avalanche_sd.errors import InputError
from avalanche_sd.utils.free_memory import out_of_memory


class DamagedError(InputError):
    """A file is corrupt. A caller may catch this to fall back to an earlier checkpoint."""


@contextmanager
def writing(
    path: Path, previous: Path | None = None, *, concurrent: bool = False
) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces ``path`` if the block finishes without an error.

    Args:
        previous: Where to move the file that is replaced.
        concurrent: Give the temporary file a unique name, so that several processes can write
            ``path`` at once. By default the name is fixed, so that the next write reuses a file
            left behind by a killed process.
    """
    unique = f".{uuid.uuid4().hex}" if concurrent else ""
    partial = path.with_name(f".{path.name}{unique}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if previous is not None and path.exists():
            path.replace(previous)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, content: bytes, previous: Path | None = None) -> None:
    """Write ``content`` atomically. If ``previous`` is given, the old file is moved there."""
    with writing(path, previous) as file:
        file.write(content)


def save(path: Path, state: dict[str, Any], format: int, previous: Path | None = None) -> None:
    """Write ``state`` atomically with its format version, unless ``load`` could not open it."""
    content = io.BytesIO()
    try:
        # Loading refuses NumPy's scalars, which settings such as a learning rate often are.
        torch.save(_without_numpy({"format": format, **state}), content)
        content.seek(0)
        torch.load(content, "meta", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        kind = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{path} was not written, as it could not be loaded without running code: it would "
            f"hold {kind[1] if kind else error}. Have the state_dict() of the model, the optimizer "
            "and each plugin return only tensors and plain data."
        ) from error
    write(path, content.getvalue(), previous)


def load(path: Path, format: int, remedy: str) -> dict[str, Any]:
    """Load a file that ``save`` wrote onto the CPU, verifying its checksums and format version.

    Only a broken archive raises ``DamagedError``. Any other file may be someone else's.
    """
    may_be_ours = False
    try:
        with reading(path, remedy):
            with path.open("rb") as file:  # a crash can leave a file empty, or full of zeros
                may_be_ours = b"PK\x03\x04".startswith(file.read(4).rstrip(b"\0"))
            with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
            may_be_ours = False
            return check_format(path, torch.load(path, "cpu", weights_only=True), format)
    except DamagedError as error:
        if may_be_ours:
            raise
        raise InputError(str(error)) from error.__cause__


@contextmanager
def reading(path: Path, remedy: str) -> Iterator[None]:
    """Convert errors from reading ``path`` into ``InputError``.

    A corrupt file raises ``DamagedError``, whose message ends with ``remedy``.
    """
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:  # a damaged file can raise nearly anything
        if out_of_memory(error):
            raise
        raise DamagedError(
            f"{path} is damaged, or holds more than tensors and plain data. {remedy}"
        ) from error


def check_format(path: Path, stored: dict[str, Any], known: int) -> dict[str, Any]:
    if stored["format"] != known:
        raise InputError(
            f"{path} has format {stored['format']!r}, but this release reads format {known}. "
            "Upgrade avalanche-sd."
        )
    return stored


def _without_numpy(value: Any) -> Any:
    if isinstance(value, dict):
        plain = copy(value)  # a module's state has its versions in an attribute
        plain.clear()
        plain.update({_without_numpy(key): _without_numpy(item) for key, item in value.items()})
        return plain
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.item() if isinstance(value, np.generic) else value
