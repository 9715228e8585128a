"""Finds a data set in the folder or archive that the user gives, or else downloads it."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from avalanche_sd.data.cache import cache_folder
from avalanche_sd.data.files import ARCHIVES, DAMAGE, entries
from avalanche_sd.data.images import DataSet
from avalanche_sd.errors import InputError, remedy

Location = str | os.PathLike[str] | None


def data_argument() -> str:
    return remedy(python="data=", command="--data")


@dataclass(frozen=True)
class Source:
    """How one data set is recognised, read and downloaded."""

    title: str
    #: A regular expression for the usual names of the data set's folder or archive.
    name: str
    #: A regular expression for the names of the files and folders directly inside its folder.
    entry: str
    #: A description of those files, for error messages.
    expected: str
    #: Reads a folder or archive. Returns ``None`` if it holds none of the data set's files.
    read: Callable[[Path], DataSet | None]
    download: Callable[[Path], object] | None
    #: The numbers of training and test images in a complete copy.
    sizes: tuple[int, int]

    def load(self, location: Location) -> DataSet:
        path = self._downloaded() if location is None else Path(location).expanduser()
        otherwise = ", or no path, to download it" if self.download else ""
        if not path.exists():
            raise InputError(
                f"{path} does not exist. Pass the folder or archive of {self.title}{otherwise}."
            )
        for candidate in self._candidates(path):
            if (data := self.read(candidate)) is not None:
                data.warn_unless_sized(self.title, *self.sizes)
                return data
        raise InputError(
            f"Found no {self.title} in {path}. Pass the folder or archive that holds "
            f"{self.expected}{otherwise}."
        )

    def _candidates(self, path: Path) -> Iterator[Path]:
        """Yield the folders and archives that may hold the data set, the most likely first.

        The search goes only two levels deep, since an unrelated folder may be as large as ImageNet.
        """
        if not path.is_dir():
            yield path
            return
        children = entries(path)
        if any(re.fullmatch(self.entry, child.name, re.IGNORECASE) for child in children):
            yield path
        for level in (children, [inner for child in children for inner in entries(child)]):
            named = [entry for entry in level if re.search(self.name, entry.name, re.IGNORECASE)]
            yield from (entry for entry in named if entry.is_dir())
            yield from (entry for entry in named if entry.name.lower().endswith(ARCHIVES))
        if re.search(self.name, path.resolve().name, re.IGNORECASE):
            yield path
        if any(entry.suffix == ".parquet" for entry in entries(path / "data")):
            yield path / "data"  # as in a download from Hugging Face

    def _downloaded(self) -> Path:
        if self.download is None:
            raise InputError(
                f"{self.title} has no public download. Pass your copy with {data_argument()}: "
                f"the folder or archive that holds {self.expected}."
            )
        cache = cache_folder()
        try:
            with redirect_stdout(sys.stderr):
                self.download(cache)
        except (*DAMAGE, HTTPException, RuntimeError) as error:
            raise InputError(
                f"Could not download {self.title} into {cache}: {' '.join(str(error).split())}\n"
                "Check the network, move any partial download away, or pass a copy with "
                f"{data_argument()}."
            ) from error
        return cache
