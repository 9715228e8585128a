"""Reads the three pickle formats in which MiniImageNet is distributed.

Each image is given a virtual path, ``<file>/row <number>``, so that it can be treated like a file.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from avalanche_sd.data.decoding import Labelled, Pictures
from avalanche_sd.data.files import read_files
from avalanche_sd.data.miniimagenet.splits import TITLE
from avalanche_sd.data.pickles import load_dict
from avalanche_sd.errors import InputError

Stored = Mapping[str, Any]


def _from_class_dict(stored: Stored) -> dict[int, str]:
    classes = stored["class_dict"].items()
    return {int(row): _text(name) for name, rows in classes for row in rows}


def _from_labels(stored: Stored) -> dict[int, str]:
    labels = np.asarray(stored["labels"], np.int64).ravel().tolist()
    numbers, names = stored.get("catname2label", {}), {}
    # ``labels`` and ``catname2label`` may start at different numbers. If they have equally many
    # classes, they are matched in sorted order, and otherwise by value.
    if len(numbers) == len(set(labels)):
        names = dict(zip(sorted(set(labels)), sorted(numbers, key=numbers.get), strict=True))
    elif set(labels) <= set(numbers.values()):
        names = {number: name for name, number in numbers.items()}
    return {row: _text(names.get(label, label)) for row, label in enumerate(labels)}


def _text(name: object) -> str:
    return name.decode("latin1") if isinstance(name, bytes) else str(name)


class _Family(NamedTuple):
    """One pickle format: the names of its files, and the keys of the dict in each."""

    layout: str
    #: The file name of each split.
    files: dict[str, str]
    images_key: str
    classes_key: str
    #: Returns the class of each row, given the unpickled dict.
    classes: Callable[[Stored], dict[int, str]]


_FAMILIES = (
    _Family(
        "cache-pickles",
        {split: f"mini-imagenet-cache-{split}.pkl" for split in ("train", "val", "test")},
        "image_data",
        "class_dict",
        _from_class_dict,
    ),
    _Family(
        "category-pickles",
        {  # train_phase_val and train_phase_test hold extra images that the benchmark leaves out
            "train": "miniImageNet_category_split_train_phase_train.pickle",
            "val": "miniImageNet_category_split_val.pickle",
            "test": "miniImageNet_category_split_test.pickle",
        },
        "data",
        "labels",
        _from_labels,
    ),
    _Family(
        "pickles", {"train": "train.pkl", "test": "test.pkl"}, "images", "labels", _from_labels
    ),
)
PART = "|".join(re.escape(name) for family in _FAMILIES for name in family.files.values())


class Copy(NamedTuple):
    layout: str
    splits: dict[str, Labelled]
    arrays: dict[PurePosixPath, NDArray[np.uint8]]

    def pictures(self, rows: Iterable[PurePosixPath]) -> Pictures:
        # Each array is popped, so that the pickles' memory is freed before the images are sorted.
        return ((row, Image.fromarray(self.arrays.pop(row))) for row in rows)


def is_part(path: PurePosixPath) -> bool:
    return bool(re.fullmatch(PART, _usual_name(path), re.IGNORECASE))


def load(source: Path, paths: Iterable[PurePosixPath]) -> Copy | None:
    """Load the most complete set of pickles among ``paths``, or return ``None`` if there is none.

    Among equally complete sets, the least deeply nested is chosen.
    """
    copies: dict[tuple[PurePosixPath, int], dict[PurePosixPath, str]] = defaultdict(dict)
    for path in sorted(filter(is_part, paths), key=lambda path: (len(path.parts), path)):
        for index, family in enumerate(_FAMILIES):
            for split, name in family.files.items():
                if name.lower() == _usual_name(path):
                    copies[path.parent, index][path] = split
    if not copies:
        return None
    folder, index = min(
        copies, key=lambda at: len(_FAMILIES[at[1]].files) - len({*copies[at].values()})
    )
    family, files = _FAMILIES[index], copies[folder, index]
    if missing := [name for split, name in family.files.items() if split not in files.values()]:
        raise InputError(f"{source / folder / missing[0]} is missing. Get a complete copy.")

    copy = Copy(family.layout, {}, {})
    for path, content in read_files(source, files):
        arrays, classes = _parse(source / path, content, family)
        rows = [path / f"row {row:06}" for row in range(len(arrays))]
        copy.splits[files[path]] = {rows[row]: name for row, name in classes.items()}
        copy.arrays.update(zip(rows, arrays, strict=True))
    return copy


def _usual_name(path: PurePosixPath) -> str:
    return path.name.lower().replace("validation", "val")  # learn2learn's file says "validation"


def _parse(
    file: Path, content: bytes, family: _Family
) -> tuple[list[NDArray[np.uint8]], dict[int, str]]:
    stored = load_dict(content, str(file))
    try:
        arrays, classes = list(stored[family.images_key]), family.classes(stored)
        if arrays and all(map(_is_image, arrays)) and sorted(classes) == list(range(len(arrays))):
            return arrays, classes
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        pass
    raise InputError(
        f"{file} is no {TITLE} pickle: it needs {family.images_key!r}, uint8 arrays of height x "
        f"width x 3, and {family.classes_key!r}, with a class for each. Get a fresh copy."
    )


def _is_image(array: Any) -> bool:
    return (
        array.dtype == np.uint8
        and array.size
        and array.ndim > 1
        and array.shape[2:] in ((), (3,), (4,))
    )
