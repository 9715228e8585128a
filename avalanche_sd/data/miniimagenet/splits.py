"""Converts a copy's splits to the benchmark's: 500 training and 100 test images of each class."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from avalanche_sd.data.classes import check_counts, class_names, composed
from avalanche_sd.data.decoding import Labelled
from avalanche_sd.errors import InputError, abridge

TITLE, CLASSES, SIDE = "MiniImageNet", 100, 84
#: A WordNet id, by which ImageNet names a class.
WNID = r"n\d{8}"


def with_common_names(splits: Mapping[str, Labelled]) -> dict[str, Labelled]:
    """Rename the classes so that each has one name that is unique across the splits.

    Some copies number the classes from 0 in each split, so those numbers get an offset per split.
    If the images' file names contain the WordNet ids of all classes, the ids become the names,
    which restores the usual class order.
    """
    disjoint = sum(len(set(labelled.values())) for labelled in splits.values()) == CLASSES

    def distinct(split: str, name: str) -> str:
        if disjoint and name.isdecimal():
            return str(1000 * ("train", "val", "test").index(split) + int(name))
        return name

    named = {s: {path: distinct(s, name) for path, name in splits[s].items()} for s in splits}
    wnids = {
        name: match[0]
        for labelled in named.values()
        for path, name in labelled.items()
        if (match := re.match(WNID, path.name))
    }
    if len(set(wnids.values())) != CLASSES:
        wnids = {}
    return {s: {path: wnids.get(name, name) for path, name in named[s].items()} for s in named}


def divide(source: Path, splits: Mapping[str, Labelled]) -> tuple[Labelled, Labelled]:
    """Return the benchmark's training and test images, given a copy's own splits.

    In some copies, train, val and test hold different classes, as in few-shot learning. These are
    merged, and each class is then split by file name. In other copies, every split holds all the
    classes, and the copy's own assignment of images is used.
    """
    splits = {split: labelled for split, labelled in splits.items() if split != "extra"}
    class_sets = [set(labelled.values()) for labelled in splits.values()]
    classes = set().union(*class_sets)
    if sum(map(len, class_sets)) == len(classes):
        return _by_file_name(source, {p: c for split in splits.values() for p, c in split.items()})

    for split, own in zip(splits, class_sets, strict=True):
        if own != classes:
            raise InputError(
                f"In {source}, the splits share some classes, but {split} lacks "
                f"{abridge(sorted(classes - own))}. Get a complete copy."
            )
    train, val, test = (splits.get(split, {}) for split in ("train", "val", "test"))
    if twice := sorted(path.name for path in train.keys() & (val.keys() | test.keys())):
        raise InputError(f"In {source}, {abridge(twice)} are in two splits. Get a fresh copy.")
    for held_out in (test, val):
        if len(train) == 5 * len(held_out):
            return train, held_out
    return ({**train, **val}, test) if test else (train, val)


def _by_file_name(source: Path, labelled: Labelled) -> tuple[Labelled, Labelled]:
    """Sort each class by file name, and split it into five sixths for training and the rest."""
    names = class_names(source, labelled.values(), TITLE, CLASSES)
    by_class = defaultdict(list)
    for path in sorted(labelled, key=_in_numeric_order):
        by_class[labelled[path]].append(path)
    check_counts(source, np.arange(CLASSES).repeat([len(by_class[n]) for n in names]), names)
    end = len(by_class[names[0]]) * 5 // 6
    return (
        {path: name for name in names for path in by_class[name][:end]},
        {path: name for name in names for path in by_class[name][end:]},
    )


def _in_numeric_order(path: PurePosixPath) -> str:
    """Return a sort key that compares the numbers in a file name by value.

    ImageNet does not zero-pad its numbers, and the usual lists are in numeric order.
    """
    return re.sub(r"\d+", lambda number: number[0].zfill(20), composed(path.name))
