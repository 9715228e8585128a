"""Parsers for the three encodings of CIFAR-100: pickles, binary records and PNG files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from avalanche_sd.data.decoding import Labelled, opened
from avalanche_sd.data.files import Files
from avalanche_sd.data.images import Images
from avalanche_sd.data.pickles import load_dict
from avalanche_sd.errors import InputError

CLASSES = 100
SHAPE = (3, 32, 32)
_RECORD = np.dtype([("coarse", np.uint8), ("fine", np.uint8), ("pixels", np.uint8, SHAPE)])


def from_pickle(file: Path, content: bytes) -> Images:
    stored = load_dict(content, str(file))
    try:
        pixels, labels = np.asarray(stored["data"]), np.asarray(stored["fine_labels"], np.int64)
        fits = pixels.dtype == np.uint8 and pixels.shape == (*labels.shape, np.prod(SHAPE))
        if fits and 0 <= labels.min() <= labels.max() < CLASSES:
            return Images(pixels.reshape(-1, *SHAPE), labels)
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(
        f"{file} is no CIFAR-100 pickle: it needs 'data', uint8 rows of 3072, and as "
        "many 'fine_labels' from 0 to 99. Get the Python version of CIFAR-100."
    )


def from_records(file: Path, content: bytes) -> Images:
    if len(content) % _RECORD.itemsize == 0:
        records = np.frombuffer(content, _RECORD)
        if (records["fine"] < CLASSES).all():
            return Images(records["pixels"], records["fine"].astype(np.int64))
    raise InputError(
        f"{file} is truncated or damaged: it needs records of {_RECORD.itemsize} bytes, each with "
        "a fine label from 0 to 99. Get a fresh copy of CIFAR-100's binary version."
    )


def from_pngs(source: Path, files: Files, labelled: Labelled, names: Sequence[str]) -> Images:
    label_of = {name: label for label, name in enumerate(names)}
    pixels, labels = [], []
    for path, image in opened(source, files):
        if image.size != SHAPE[1:]:
            raise InputError(
                f"{source / path} has {image.width} x {image.height} pixels, but CIFAR-100 has "
                "32 x 32. Get a fresh copy."
            )
        pixels.append(np.asarray(image).transpose(2, 0, 1))
        labels.append(label_of[labelled[path]])
    return Images(np.array(pixels, np.uint8), np.array(labels, np.int64))
