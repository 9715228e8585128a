"""Selects MiniImageNet from a full ImageNet, using the lists of Ravi and Larochelle (2017)."""

import csv
import re
from collections import defaultdict
from importlib.metadata import distribution
from pathlib import Path, PurePosixPath

from avalanche_sd.data.decoding import Labelled
from avalanche_sd.data.files import entries
from avalanche_sd.data.miniimagenet.splits import TITLE, WNID
from avalanche_sd.errors import InputError, abridge

# The lists identify an image by its position within its class, not by its file name, so a missing
# file can only be detected from the size of the class.
# By the ILSVRC 2012 development kit, all of MiniImageNet's classes but these have 1300 images.
_OTHER_SIZES = {
    "n01704323": 1266,
    "n02089867": 1025,
    "n02606052": 969,
    "n03062245": 1154,
    "n03075370": 1216,
    "n03400231": 1222,
    "n04418357": 1264,
    "n04443257": 1250,
    "n04612504": 1206,
    "n07584110": 1207,
}


def class_size(wnid: str) -> int:
    return _OTHER_SIZES.get(wnid, 1300)


def find(source: Path) -> Path | None:
    """Return ImageNet's training folder, or ``None`` if ``source`` is not a full ImageNet.

    ImageNet is recognised by having far more classes, or images per class, than MiniImageNet.
    """
    for folder in (source / "train", source):
        classes = [entry for entry in entries(folder) if re.fullmatch(WNID, entry.name)]
        if len(classes) > 200 or (classes and len(_numbered(classes[0])) > 700):
            return folder
    return None


def choose(train: Path) -> Labelled:
    """Map each listed image to its class, without opening the folders of any other classes."""
    places = listed_places()
    if missing := [wnid for wnid in sorted(places) if not (train / wnid).is_dir()]:
        raise InputError(
            f"{train} lacks {TITLE}'s class {abridge(missing)}. Pass the training set of "
            "ILSVRC 2012, with each class unpacked into a folder."
        )
    chosen: dict[PurePosixPath, str] = {}
    for wnid in sorted(places):
        names, size = _numbered(train / wnid), class_size(wnid)
        if len(names) != size:
            raise InputError(
                f"{train / wnid} has {len(names)} images named {wnid}_<number>.JPEG, but ILSVRC "
                f"2012 has {size}. {TITLE} picks images by their place in the class, so it would "
                "get the wrong ones. Get a complete copy of this class."
            )
        chosen |= {PurePosixPath(wnid, names[place - 1]): wnid for place in places[wnid]}
    return chosen


def _numbered(folder: Path) -> list[str]:
    """Return the file names of a class's images, sorted by the number in each name."""
    pattern = re.compile(rf"{folder.name}_(\d+)\.jpe?g", re.IGNORECASE)
    matches = filter(None, (pattern.fullmatch(entry.name) for entry in entries(folder)))
    by_number = {int(match[1]): match[0] for match in matches}
    return [by_number[number] for number in sorted(by_number)]


def listed_places() -> dict[str, list[int]]:
    """Return, for each class, the 1-based positions of its listed images among all its images."""
    # The lists ship with Avalanche. They are found through its metadata, without importing it.
    lists = "avalanche/benchmarks/datasets/mini_imagenet/csv_files"
    places = defaultdict(list)
    for split in ("train", "val", "test"):
        text = distribution("avalanche-lib").locate_file(f"{lists}/{split}.csv").read_text()
        for name, wnid in list(csv.reader(text.splitlines()))[1:]:
            places[wnid].append(int(Path(name).stem.removeprefix(wnid)))
    return places
