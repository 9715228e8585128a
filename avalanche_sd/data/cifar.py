"""CIFAR-100 (Krizhevsky 2009): its Python or binary version, parquet, or folders of PNG files."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from avalanche_sd.data import parquet
from avalanche_sd.data.cifar_formats import CLASSES, SHAPE, from_pickle, from_pngs, from_records
from avalanche_sd.data.classes import check_counts, class_names
from avalanche_sd.data.decoding import Labelled
from avalanche_sd.data.files import list_files
from avalanche_sd.data.images import DataSet, Images
from avalanche_sd.data.locate import Source
from avalanche_sd.errors import InputError

__all__ = ["CIFAR100", "CLASSES", "SHAPE"]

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
        return _from_files(source, contents)
    if splits := parquet.read_labels(source, paths):
        return _from_parquet(source, splits)
    return None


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
        labelled = {path: path.parent.name for files in splits for path in files}
        names = class_names(source / root, labelled.values(), "CIFAR-100", CLASSES)
        images = [from_pngs(source, iter(files.items()), labelled, names) for files in splits]
    else:
        names = [str(label) for label in range(CLASSES)]
        parse = from_records if layout == "binary" else from_pickle
        images = [parse(source / path, files[path]) for files in splits for path in files]
    return _whole(source / root, images, names, layout)


def _from_parquet(source: Path, splits: Mapping[str, Labelled]) -> DataSet:
    _check_splits(source, splits)
    found = (name for split in SPLITS for name in splits[split].values())
    names = class_names(source, found, "CIFAR-100", CLASSES)
    images = [
        from_pngs(source, parquet.read_images(source, splits[split]), splits[split], names)
        for split in SPLITS
    ]
    return _whole(source, images, names, "parquet")


def _check_splits(where: Path, found: Collection[str]) -> None:
    if missing := [split for split in SPLITS if split not in found]:
        raise InputError(f"{where / missing[0]} is missing or empty. Get a complete copy.")


def _whole(where: Path, parts: list[Images], names: list[str], layout: str) -> DataSet:
    """Check the class sizes of the training and test splits, and combine them into a data set."""
    for split, images in zip(SPLITS, parts, strict=True):
        check_counts(where / split, images.labels, names)
    return DataSet.of(parts[0], parts[1], layout, _NAMES.split() if names[0].isdecimal() else names)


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
