"""Decodes a data set whose images are stored individually.

A reader first makes a ``Plan``, which gives the split and class of each image. An incomplete copy
can then be refused before any time is spent on decoding.
"""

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

#: Maps the path of each image to the name of its class.
Labelled = Mapping[PurePosixPath, str]
Pictures = Iterable[tuple[PurePosixPath, Image.Image]]


class Plan(NamedTuple):
    """The training and test images with their classes, and the name of the layout on disk."""

    train: Labelled
    test: Labelled
    layout: str

    @property
    def images(self) -> Labelled:
        return {**self.train, **self.test}


def is_photo(path: PurePosixPath) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg", ".png")


def opened(source: Path, files: Files) -> Pictures:
    """Lazily decode each file into an RGB image."""
    return ((path, as_stored(content, source / path)) for path, content in files)


def decode(
    source: Path, plan: Plan, pictures: Pictures, title: str, classes: int, side: int
) -> DataSet:
    """Decode a published data set, after checking its number of classes and their equal sizes.

    Warns if every image is smaller than ``side``, which suggests that it is the wrong data set.
    """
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
    """Resize the images to ``side`` x ``side``, and collect them into a data set.

    ``pictures`` must yield every image of the plan, and may do so in any order.
    """
    splits = []
    rows: dict[PurePosixPath, NDArray[np.uint8]] = {}
    for labelled in (plan.train, plan.test):
        pixels = np.zeros((len(labelled), 3, side, side), np.uint8)
        splits.append(Images(pixels, _labels(labelled, names)))
        rows |= dict(zip(labelled, pixels, strict=True))
    quiet = not sys.stderr.isatty()
    for path, image in tqdm(pictures, "Decoding images", len(rows), leave=False, disable=quiet):
        rows[path][:] = squashed(image, side)
    return DataSet.of(splits[0], splits[1], plan.layout, names)


def _labels(labelled: Labelled, names: Sequence[str]) -> NDArray[np.int64]:
    label_of = {name: label for label, name in enumerate(names)}
    return np.array([label_of[name] for name in labelled.values()], np.int64)
