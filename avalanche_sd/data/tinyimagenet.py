"""TinyImageNet (Stanford CS231n). Its ``test`` has no labels, so ``val`` is the test set."""

from pathlib import Path, PurePosixPath

from avalanche_sd.data.cache import cached
from avalanche_sd.data.decoding import Plan, decode, is_photo, opened
from avalanche_sd.data.files import list_files, read_files
from avalanche_sd.data.images import DataSet
from avalanche_sd.data.locate import Source
from avalanche_sd.data.tables import Album
from avalanche_sd.errors import InputError

TITLE, CLASSES, SIDE = "TinyImageNet", 200, 64
_URL = "http://cs231n.stanford.edu/tiny-imagenet-200.zip"
_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"


def _read(source: Path) -> DataSet | None:
    def wanted(path: PurePosixPath) -> bool:
        return is_photo(path) or _is_annotations(path)

    return cached("tinyimagenet", source, wanted, lambda: _decode(source))


def _is_annotations(path: PurePosixPath) -> bool:
    return path.name.lower() == "val_annotations.txt"


def _decode(source: Path) -> DataSet | None:
    paths, annotations = list_files(source, _is_annotations)
    photos = list(filter(is_photo, paths))
    train, test = _in_class_folders(photos, "train"), _in_class_folders(photos, "val")
    if not train:
        return None
    layout = "folders" if test else "original"
    if not test:
        if not annotations:
            raise InputError(
                f"{source} has neither val/val_annotations.txt nor class folders in val/. "
                "Get a complete copy."
            )
        path = min(annotations)
        test = Album(set(photos) - train.keys()).labelled(source / path, annotations[path])
    plan = Plan(train, test, layout)
    pictures = opened(source, read_files(source, plan.images))
    return decode(source, plan, pictures, TITLE, CLASSES, SIDE)


def _in_class_folders(photos: list[PurePosixPath], split: str) -> dict[PurePosixPath, str]:
    """Map each image in ``<split>/<class>/`` or ``<split>/<class>/images/`` to its class."""
    folders = {
        p: p.parent.parent if p.parent.name.lower() == "images" else p.parent for p in photos
    }
    return {p: folder.name for p, folder in folders.items() if folder.parent.name.lower() == split}


def _download(cache: Path) -> None:
    from torchvision.datasets import utils  # slow to import

    utils.download_url(_URL, cache, "tiny-imagenet-200.zip", _MD5)


TINYIMAGENET = Source(
    title=TITLE,
    name=r"tiny[-_ ]?imagenet",
    entry=r"train|wnids\.txt",
    expected="train/ and val/, as in tiny-imagenet-200.zip",
    read=_read,
    download=_download,
    sizes=(100_000, 10_000),
)
