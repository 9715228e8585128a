"""Labelled images in memory."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Images(NamedTuple):
    #: The shape is ``[n, channels, height, width]``.
    pixels: NDArray[np.uint8]
    labels: NDArray[np.int64]

    def take(self, rows: NDArray[Any]) -> "Images":
        return Images(self.pixels[rows], self.labels[rows])

    def sorted(self) -> "Images":
        """Sort by label and then by pixels, so that the order does not depend on the layout."""
        keys = [image.tobytes() for image in self.pixels]
        by_pixels = np.array(sorted(range(len(keys)), key=keys.__getitem__))
        return self.take(by_pixels[self.labels[by_pixels].argsort(kind="stable")])


@dataclass(frozen=True)
class DataSet:
    train: Images
    test: Images
    #: The name of the layout in which it was stored on disk, such as ``"parquet"``.
    layout: str
    #: The name of each label's class, if the data has names.
    names: Sequence[str] = ()

    @classmethod
    def of(cls, train: Images, test: Images, layout: str, names: Sequence[str] = ()) -> "DataSet":
        return cls(train.sorted(), test.sorted(), layout, names)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for array in (*self.train, *self.test):
            digest.update(array.tobytes())
        return digest.hexdigest()

    def warn_unless_sized(self, title: str, train: int, test: int) -> None:
        sizes = len(self.train.labels), len(self.test.labels)
        if sizes != (train, test):
            warnings.warn(
                f"This copy of {title} has {sizes[0]} training and {sizes[1]} test images, not "
                f"{train} and {test}. Results will not compare with published ones.",
                stacklevel=2,
            )
