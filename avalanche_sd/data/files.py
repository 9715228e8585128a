"""Lists and reads the files in a folder, tar archive or zip archive, without extracting them."""

import hashlib
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from avalanche_sd.errors import InputError

ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
#: The exceptions that decompressors raise on damaged input.
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)

Files = Iterator[tuple[PurePosixPath, bytes]]
OpenFiles = Iterator[tuple[PurePosixPath, IO[bytes]]]
Rule = Callable[[PurePosixPath], bool]
#: Selects files by a predicate or by their paths. Giving the paths avoids walking a folder.
Wanted = Rule | Collection[PurePosixPath]


class Listing(NamedTuple):
    #: The paths of all files, including those that were not read.
    paths: list[PurePosixPath]
    contents: dict[PurePosixPath, bytes]


def list_files(source: Path, read: Rule = lambda _: False) -> Listing:
    """List all files in ``source``, and read those for which ``read`` is true.

    Both happen in one pass, because each pass through a compressed archive is slow.
    """
    paths = set()

    def wanted(path: PurePosixPath) -> bool:
        paths.add(path)
        return read(path)

    contents = dict(read_files(source, wanted))
    return Listing(sorted(paths, key=str), contents)


def read_files(source: Path, wanted: Wanted) -> Files:
    """Yield the relative path and the content of each wanted file."""
    with _explained(source):
        for path, file in open_files(source, wanted):
            yield path, file.read()


def open_files(source: Path, wanted: Wanted) -> OpenFiles:
    """Yield the relative path and a file object for each wanted file.

    A file object is valid only until the next one is requested.
    """

    def keep(path: PurePosixPath) -> bool:
        if any(map(is_litter, path.parts)):  # this also skips archive members containing ".."
            return False
        return wanted(path) if callable(wanted) else path in wanted

    with _explained(source):
        if source.is_dir():
            yield from _from_folder(source, wanted)
        elif source.suffix.lower() == ".zip" or _starts_as_zip(source):
            yield from _from_zip(source, keep)
        else:
            yield from _from_tar(source, keep)


def signature(source: Path, wanted: Wanted) -> str:
    """Hash the names, sizes and modification times of the wanted files, or of the archive.

    The hash changes when a wanted file is added, removed, renamed or modified.
    """
    files = sorted(_find(source, wanted), key=str) if source.is_dir() else [PurePosixPath()]
    digest = hashlib.sha256()
    for file in files:
        digest.update(os.fsencode(f"{file}\0"))
        with suppress(OSError):  # the error is reported when the file is read
            status = (source / file).stat()
            digest.update(f"{status.st_size}\0{status.st_mtime_ns}\0".encode())
    return digest.hexdigest()


def entries(folder: Path) -> list[Path]:
    """List a folder without its hidden and system files. The list is empty if that fails."""
    try:
        return sorted((entry for entry in folder.iterdir() if not is_litter(entry.name)), key=str)
    except OSError:  # it is a file, or a folder that we have no permission to read
        return []


def is_litter(name: str) -> bool:
    """Return whether this names a hidden file, or a folder that the system creates."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


@contextmanager
def _explained(source: Path) -> Iterator[None]:
    """Convert errors from reading ``source`` into an ``InputError`` that suggests a remedy."""
    try:
        yield
    # zipfile raises RuntimeError for encrypted members and for unknown compression.
    except (*DAMAGE, RuntimeError) as error:
        if isinstance(error, OSError) and error.filename:
            raise InputError(
                f"Cannot read {error.filename}: {error.strerror}. Check its permissions and links."
            ) from error
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(
            f"{source} is truncated, damaged, or not a tar or zip archive ({cause}). "
            "Get a fresh copy, or pass the folder that holds the data."
        ) from error


def _starts_as_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _from_folder(root: Path, wanted: Wanted) -> OpenFiles:
    for path in _find(root, wanted):
        with (root / path).open("rb") as file:
            yield path, file


def _find(root: Path, wanted: Wanted) -> Iterator[PurePosixPath]:
    return filter(wanted, _walk(root)) if callable(wanted) else iter(wanted)


def _walk(root: Path) -> Iterator[PurePosixPath]:
    visited = set()
    locked: list[OSError] = []
    for folder, subfolders, names in os.walk(root, onerror=locked.append, followlinks=True):
        here = Path(folder)
        if here.resolve() in visited:  # symbolic links can form a cycle
            subfolders.clear()
            continue
        visited.add(here.resolve())
        subfolders[:] = sorted(name for name in subfolders if not is_litter(name))
        relative = PurePosixPath(*here.relative_to(root).parts)
        yield from (relative / name for name in names if not is_litter(name))
    # Unreadable folders are listed as if they were files, as dangling links are. They cause an
    # error only if a reader tries to open them.
    yield from (PurePosixPath(*Path(error.filename).relative_to(root).parts) for error in locked)


def _from_zip(path: Path, wanted: Rule) -> OpenFiles:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.replace("\\", "/")
            if not member.flag_bits & 0x800:  # macOS writes UTF-8 names without setting this flag
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if not name.endswith("/") and wanted(relative := PurePosixPath(name.lstrip("/"))):
                with archive.open(member) as file:
                    yield relative, file


def _from_tar(path: Path, wanted: Rule) -> OpenFiles:
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name.lstrip("/"))
            if (member.isfile() or member.islnk() or member.issym()) and wanted(name):
                yield name, _open_member(archive, member, path / name)
        # Compressed streams verify their checksum only at the very end.
        while archive.fileobj.read(2**20):
            pass


def _open_member(archive: tarfile.TarFile, member: tarfile.TarInfo, name: Path) -> IO[bytes]:
    """Open a member of a tar archive. A link is followed only to another member."""
    with suppress(KeyError, RecursionError):
        if file := archive.extractfile(member):
            return file
    raise InputError(
        f"{name} is a link to {member.linkname}, which is no file in the archive. "
        "Pack it again with tar --dereference."
    )
