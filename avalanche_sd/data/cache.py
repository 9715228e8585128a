"""An on-disk cache of decoded data sets, so that images are not decoded again on every run."""

import hashlib
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from avalanche_sd.data.files import DAMAGE, Wanted, signature
from avalanche_sd.data.images import DataSet, Images
from avalanche_sd.utils import atomic_files

#: The version in each cache file's name. Increment it when decoding changes, to ignore old files.
FORMAT = 2

Decoded = TypeVar("Decoded", bound=DataSet | None)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "avalanche-sd"


def cached(
    name: str, source: Path, wanted: Wanted, decode: Callable[[], Decoded]
) -> DataSet | Decoded:
    """Return the data set from the cache, or call ``decode`` and cache its result.

    A cache file is used only if it is readable and the ``wanted`` files of ``source`` have not
    changed since it was written.
    """
    place = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]
    file, stamp = cache_folder() / f"{name}-v{FORMAT}-{place}.npz", signature(source, wanted)
    with suppress(*DAMAGE, KeyError, ValueError), np.load(file, allow_pickle=False) as stored:
        if stored["stamp"] == stamp:
            train, test = (Images(stored[f"{s}_x"], stored[f"{s}_y"]) for s in ("train", "test"))
            return DataSet(train, test, str(stored["layout"]), stored["names"].tolist())
    data = decode()
    if data is not None:
        _store(file, stamp, data)
    return data


def _store(file: Path, stamp: str, data: DataSet) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_files.writing(file, concurrent=True) as output:  # runs may start side by side
            np.savez(
                output,
                stamp=stamp,
                layout=data.layout,
                names=np.array(data.names, str),
                train_x=data.train.pixels,
                train_y=data.train.labels,
                test_x=data.test.pixels,
                test_y=data.test.labels,
            )
    except OSError as error:
        warnings.warn(
            f"Cannot keep the decoded images in {file.parent}: {error.strerror}. They will be "
            "decoded again next time; set XDG_CACHE_HOME to a folder with room.",
            stacklevel=2,
        )
