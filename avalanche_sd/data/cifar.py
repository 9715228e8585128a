"""CIFAR-100 (Krizhevsky 2009): its Python or binary version, parquet, or folders of PNG files."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from avalanche_sd.data import parquet
from avalanche_sd.data.classes import check_counts
from avalanche_sd.data.decoding import Pictures, Plan, decode, opened
from avalanche_sd.data.files import Files, list_files
from avalanche_sd.data.images import DataSet, Images
from avalanche_sd.data.locate import Source
from avalanche_sd.data.pickles import load_dict
from avalanche_sd.errors import InputError

CLASSES = 100
SHAPE = (3, 32, 32)
_RECORD = np.dtype([("coarse", np.uint8), ("fine", np.uint8), ("pixels", np.uint8, SHAPE)])
SPLITS = ("train", "test")
_LAYOUTS = {"": "pickles", ".bin": "binary", ".png": "png"}
#: The classes in label order, for the layouts that store only numbers.
_NAMES = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly
    camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile
    cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp
    lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom
    oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
    possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake
    spider squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor
    train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""

Contents = dict[PurePosixPath, bytes]


def _read(source: Path) -> DataSet | None:
    paths, contents = list_files(source, lambda path: _home(path) is not None)
    if contents:
        data = _from_files(source, contents)
    elif splits := parquet.read_labels(source, paths):
        _check_splits(source, splits)
        plan = Plan(splits["train"], splits["test"], "parquet")
        data = _from_pngs(source, plan, parquet.read_images(source, plan.images))
    else:
        return None
    return replace(data, names=_NAMES.split()) if data.names[0].isdecimal() else data


def _home(path: PurePosixPath) -> PurePosixPath | None:
    """Return the split's file or folder that ``path`` belongs to, or ``None`` if there is none."""
    if path.suffix.lower() != ".png":
        return path if path.name.removesuffix(".bin") in SPLITS else None
    # Some copies have a folder for the superclass as well.
    return next((above for above in path.parents[1:3] if above.name.lower() in SPLITS), None)


def _from_files(source: Path, contents: Contents) -> DataSet:
    # A folder may hold several copies, so files are grouped by folder and format. The copy with
    # the most splits is used, and among those the least deeply nested.
    copies: dict[tuple[PurePosixPath, str], dict[str, Contents]] = defaultdict(dict)
    for path, content in contents.items():
        if home := _home(path):
            copy = copies[home.parent, _LAYOUTS[path.suffix.lower()]]
            copy.setdefault(home.stem.lower(), {})[path] = content
    root, layout = min(copies, key=lambda key: (-len(copies[key]), len(key[0].parts), key))
    _check_splits(source / root, copies[root, layout])

    splits = [copies[root, layout][split] for split in SPLITS]
    if layout == "png":
        train, test = ({path: path.parent.name for path in files} for files in splits)
        return _from_pngs(source, Plan(train, test, layout), iter((splits[0] | splits[1]).items()))
    parse = _from_records if layout == "binary" else _from_pickle
    images = [parse(source / path, files[path]) for files in splits for path in files]
    names = [str(label) for label in range(CLASSES)]
    for split, own in zip(SPLITS, images, strict=True):
        check_counts(source / root / split, own.labels, names)
    return DataSet.of(images[0], images[1], layout, names)


def _from_pickle(file: Path, content: bytes) -> Images:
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


def _from_records(file: Path, content: bytes) -> Images:
    if len(content) % _RECORD.itemsize == 0:
        records = np.frombuffer(content, _RECORD)
        if (records["fine"] < CLASSES).all():
            return Images(records["pixels"], records["fine"].astype(np.int64))
    raise InputError(
        f"{file} is truncated or damaged: it needs records of {_RECORD.itemsize} bytes, each with "
        "a fine label from 0 to 99. Get a fresh copy of CIFAR-100's binary version."
    )


def _from_pngs(source: Path, plan: Plan, files: Files) -> DataSet:
    def checked() -> Pictures:
        for path, image in opened(source, files):
            if image.size != SHAPE[1:]:
                raise InputError(
                    f"{source / path} has {image.width} x {image.height} pixels, but CIFAR-100 has "
                    "32 x 32. Get a fresh copy."
                )
            yield path, image

    return decode(source, plan, checked(), "CIFAR-100", CLASSES, SHAPE[-1])


def _check_splits(where: Path, found: Collection[str]) -> None:
    if missing := [split for split in SPLITS if split not in found]:
        raise InputError(f"{where / missing[0]} is missing or empty. Get a complete copy.")


def _download(cache: Path) -> None:
    from torchvision import datasets  # slow to import

    datasets.CIFAR100(cache, train=False, download=True)  # one archive holds both splits


CIFAR100 = Source(
    title="CIFAR-100",
    name=r"cifar[-_ ]?100",
    entry=rf"(train|test)(\.bin)?|{parquet.SHARD}",
    expected="'train' and 'test', as pickles, .bin or parquet files, or class folders of PNG files",
    read=_read,
    download=_download,
    sizes=(50_000, 10_000),
)
