"""MiniImageNet cut from a full ImageNet, by the lists of Ravi and Larochelle (2017)."""

import csv
import re
from collections import defaultdict
from importlib.metadata import distribution
from pathlib import Path, PurePosixPath

from avalanche_sd.data.decoding import Labelled
from avalanche_sd.data.files import entries
from avalanche_sd.data.miniimagenet.splits import TITLE, WNID
from avalanche_sd.errors import InputError, abridge

# The lists give places, not names, so only a class's size shows that a file is missing.
# These are the sizes of MiniImageNet's classes in the ILSVRC 2012 development kit.
_USUAL_SIZE = 1300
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


def find(source: Path) -> Path | None:
    """ImageNet's training folder, known by far more classes or images than MiniImageNet has."""
    for folder in (source / "train", source):
        classes = [entry for entry in entries(folder) if re.fullmatch(WNID, entry.name)]
        if len(classes) > 200 or (classes and len(_numbered(classes[0])) > 700):
            return folder
    return None


def choose(train: Path) -> Labelled:
    """The listed images. It looks into no other class."""
    places = _places()
    if missing := [wnid for wnid in sorted(places) if not (train / wnid).is_dir()]:
        raise InputError(
            f"{train} lacks {TITLE}'s class {abridge(missing)}. Pass the training set of "
            "ILSVRC 2012, with each class unpacked into a folder."
        )
    chosen: dict[PurePosixPath, str] = {}
    for wnid in sorted(places):
        names, size = _numbered(train / wnid), _OTHER_SIZES.get(wnid, _USUAL_SIZE)
        if len(names) != size:
            raise InputError(
                f"{train / wnid} has {len(names)} images named {wnid}_<number>.JPEG, but ILSVRC "
                f"2012 has {size}. {TITLE} picks images by their place in the class, so it would "
                "get the wrong ones. Get a complete copy of this class."
            )
        chosen |= {PurePosixPath(wnid, names[place - 1]): wnid for place in places[wnid]}
    return chosen


def _numbered(folder: Path) -> list[str]:
    """A class's images, in the order of their numbers."""
    pattern = re.compile(rf"{folder.name}_(\d+)\.jpe?g", re.IGNORECASE)
    matches = filter(None, (pattern.fullmatch(entry.name) for entry in entries(folder)))
    by_number = {int(match[1]): match[0] for match in matches}
    return [by_number[number] for number in sorted(by_number)]


def _places() -> dict[str, list[int]]:
    """Of each class's images, counted from 1."""
    places = defaultdict(list)
    for split in ("train", "val", "test"):
        for name, wnid in list(csv.reader(_bundled_list(split).splitlines()))[1:]:
            places[wnid].append(int(Path(name).stem.removeprefix(wnid)))
    return places


def _bundled_list(split: str) -> str:
    """Read as a file, since this layer does not import Avalanche."""
    file = f"avalanche/benchmarks/datasets/mini_imagenet/csv_files/{split}.csv"
    try:
        return distribution("avalanche-lib").locate_file(file).read_text()
    except (ImportError, OSError) as error:
        raise InputError(
            f"Cutting {TITLE} from ImageNet needs {file}. Install avalanche-lib again."
        ) from error
