"""Data sets of single images: planned first, so that a faulty copy fails before any is decoded."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from avalanche_sd.data.classes import check_counts, class_names
from avalanche_sd.data.files import Files
from avalanche_sd.data.image_file import as_stored, squashed
from avalanche_sd.data.images import DataSet, Images

#: The class of each image.
Labelled = Mapping[PurePosixPath, str]
Pictures = Iterable[tuple[PurePosixPath, Image.Image]]


class Plan(NamedTuple):
    train: Labelled
    test: Labelled
    layout: str

    @property
    def images(self) -> Labelled:
        return {**self.train, **self.test}


def is_photo(path: PurePosixPath) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg", ".png")


def opened(source: Path, files: Files) -> Pictures:
    return ((path, as_stored(content, source / path)) for path, content in files)


def decode(
    source: Path, plan: Plan, pictures: Pictures, title: str, classes: int, side: int
) -> DataSet:
    """A published data set, whose classes are known in number and equal in size."""
    names = class_names(source, plan.images.values(), title, classes)
    for split, labelled in (("train", plan.train), ("test", plan.test)):
        check_counts(source / split, _labels(labelled, names), names)

    def watched() -> Iterator[tuple[PurePosixPath, Image.Image]]:
        all_small = True
        for path, image in pictures:
            all_small &= max(image.size) < side
            yield path, image
        if all_small:
            warnings.warn(
                f"Every image in {source} is smaller than {title}'s {side} x {side}, and was "
                "enlarged. Check that this is the right data set.",
                stacklevel=2,
            )

    return assemble(plan, watched(), names, side)


def assemble(plan: Plan, pictures: Pictures, names: Sequence[str], side: int) -> DataSet:
    """``pictures`` gives the plan's images, in any order."""
    parts = []
    rows: dict[PurePosixPath, NDArray[np.uint8]] = {}
    for labelled in (plan.train, plan.test):
        pixels = np.zeros((len(labelled), 3, side, side), np.uint8)
        parts.append(Images(pixels, _labels(labelled, names)))
        rows |= dict(zip(labelled, pixels, strict=True))
    quiet = not sys.stderr.isatty()
    for path, image in tqdm(pictures, "Decoding images", len(rows), leave=False, disable=quiet):
        rows[path][:] = squashed(image, side)
    return DataSet.of(parts[0], parts[1], plan.layout)


def _labels(labelled: Labelled, names: Sequence[str]) -> NDArray[np.int64]:
    label_of = {name: label for label, name in enumerate(names)}
    return np.array([label_of[name] for name in labelled.values()], np.int64)
