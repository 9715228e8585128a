"""Detects the layout of a copy of MiniImageNet (Vinyals et al. 2016), and reads it."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from avalanche_sd.data import parquet
from avalanche_sd.data.cache import cached
from avalanche_sd.data.decoding import Plan, decode, is_photo, opened
from avalanche_sd.data.files import Files, list_files, read_files
from avalanche_sd.data.images import DataSet
from avalanche_sd.data.locate import Source
from avalanche_sd.data.miniimagenet import imagenet, pickled
from avalanche_sd.data.miniimagenet.splits import (
    CLASSES,
    SIDE,
    TITLE,
    WNID,
    divide,
    with_common_names,
)
from avalanche_sd.data.tables import Album

__all__ = ["CLASSES", "MINIIMAGENET", "SIDE", "TITLE"]

#: Maps the split names that copies use to ours. The benchmark leaves out the images of "extra".
_SPLITS = {"train": "train", "train_train": "train", "test": "test"}
_SPLITS |= dict.fromkeys(["val", "valid", "validation"], "val")
_SPLITS |= dict.fromkeys(["train_val", "train_test"], "extra")


def _read(source: Path) -> DataSet | None:
    def wanted(path: PurePosixPath) -> bool:
        return any(is_a(path) for is_a in (is_photo, _is_table, pickled.is_part, parquet.is_shard))

    if train := imagenet.find(source):  # checked first, since listing ImageNet takes minutes
        plan = Plan(*divide(train, {"all": imagenet.choose(train)}), "imagenet")
        return cached("miniimagenet", train, plan.images, lambda: _from_files(train, plan))
    return cached("miniimagenet", source, wanted, lambda: _decode(source))


def _decode(source: Path) -> DataSet | None:
    paths, tables = list_files(source, _is_table)
    photos = list(filter(is_photo, paths))
    if photos and tables:
        album = Album(photos)
        listed = {
            split: album.labelled(source / path, tables[path])
            for split, path in _beside_each_other(tables).items()
        }
        return _from_files(source, Plan(*divide(source, listed), "csv"))
    if copy := pickled.load(source, paths):
        plan = Plan(*divide(source, with_common_names(copy.splits)), copy.layout)
        return decode(source, plan, copy.pictures(plan.images), TITLE, CLASSES, SIDE)
    if rows := parquet.read_labels(source, paths):
        plan = Plan(*divide(source, with_common_names(rows)), "parquet")
        return _from_files(source, plan, parquet.read_images)
    if folders := _by_folder(photos):
        return _from_files(source, Plan(*divide(source, folders), "folders"))
    return None


def _from_files(source: Path, plan: Plan, read: Callable[..., Files] = read_files) -> DataSet:
    return decode(source, plan, opened(source, read(source, plan.images)), TITLE, CLASSES, SIDE)


def _is_table(path: PurePosixPath) -> bool:
    return path.stem.lower() in _SPLITS and path.suffix.lower() == ".csv"


def _beside_each_other(tables: Mapping[PurePosixPath, bytes]) -> dict[str, PurePosixPath]:
    """Return the CSV file of each split, from the folder that has the most splits.

    Among folders with equally many, the least deeply nested is chosen.
    """
    folders: dict[PurePosixPath, dict[str, PurePosixPath]] = defaultdict(dict)
    for path in sorted(tables, key=lambda path: (len(path.parts), path)):
        folders[path.parent][_SPLITS[path.stem.lower()]] = path
    return max(folders.values(), key=len)


def _by_folder(photos: list[PurePosixPath]) -> dict[str, dict[PurePosixPath, str]]:
    """Label images by their class folders, and group them by split (``"all"`` if there are none).

    Only the copy with the most images is used, so that unrelated images, such as an illustration
    for a README, are ignored.
    """
    copies: dict[PurePosixPath, dict[str, dict[PurePosixPath, str]]] = {}
    by_wnid = [path for path in photos if re.fullmatch(WNID, path.parent.name)]
    for path in sorted(path for path in by_wnid or photos if path.parent.name):
        above = path.parent.parent
        split = _SPLITS.get(above.name.lower())
        if path.parent.name.lower() not in _SPLITS:
            splits = copies.setdefault(above.parent if split else above, {})
            splits.setdefault(split or "all", {})[path] = path.parent.name
    best = max(copies.values(), key=lambda splits: sum(map(len, splits.values())), default={})
    named = {split: labelled for split, labelled in best.items() if split != "all"}
    return named or best


MINIIMAGENET = Source(
    title=TITLE,
    name=r"mini[-_ ]?imagenet",
    entry="|".join(
        [r"(processed_)?images|train(_train|\.csv)?", WNID, pickled.PART, parquet.SHARD]
    ),
    expected="images/ with its CSVs, class folders, pickles, parquet files, or ImageNet's train/",
    read=_read,
    download=None,
    sizes=(50_000, 10_000),
)
