"""Reads a user's own images from a folder or archive that has a subfolder for each class."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from avalanche_sd.data.cache import cached
from avalanche_sd.data.classes import composed, in_label_order
from avalanche_sd.data.decoding import Labelled, Plan, assemble
from avalanche_sd.data.files import list_files, open_files, read_files
from avalanche_sd.data.image_file import as_shown
from avalanche_sd.data.images import DataSet
from avalanche_sd.data.locate import Location, data_argument
from avalanche_sd.errors import InputError, abridge, setting
from avalanche_sd.utils.free_memory import free_memory
from avalanche_sd.utils.text import byte_size

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"}
_SUFFIXES |= {".ppm", ".pgm"}
#: Images that cannot be decoded. A class would lose them, so they are refused.
_UNREADABLE = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".j2k", ".jpe", ".tga", ".pbm", ".pnm"}
_UNREADABLE |= {".dcm", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
#: A folder of such files beside the class folders holds notes or annotations, and is no class.
_DOCUMENTS = {".txt", ".md", ".csv", ".json", ".xml", ".yaml", ".yml", ".pdf", ".py", ".ipynb"}
_TRAIN = ("train", "training")
_HELD_OUT = ("test", "testing", "val", "valid", "validation")
_EXPECTED = "<class>/*, or train/<class>/* beside test/ or val/"
#: The most copies of the pixels that are in memory while they are sorted and split into tasks.
_COPIES = 3

#: Maps a folder's name to the paths of the images under it.
Groups = dict[str, list[PurePosixPath]]


@dataclass(frozen=True)
class ImageFolders:
    """A data set of class folders. ``find`` checks its layout, and ``load`` decodes its images."""

    source: Path
    plan: Plan
    #: The class names, in label order.
    classes: list[str]

    @classmethod
    def find(cls, location: Location) -> "ImageFolders":
        if location is None:
            raise InputError(
                f"Pass your images with {data_argument()}: a folder or archive with {_EXPECTED}."
            )
        if not (source := Path(location).expanduser()).exists():
            raise InputError(f"{source} does not exist. Pass a folder or archive with {_EXPECTED}.")
        paths = list_files(source).paths
        images = [path for path in paths if path.suffix.lower() in _SUFFIXES]
        depth = _wrappers(images)
        others = set(paths) - set(images)
        _check_no_folder_is_unreadable(source, others, depth)
        plan = _plan(source, _by_folder(images, depth), depth)
        _check_nothing_vanishes(source, others, plan, depth)
        return cls(source, plan, in_label_order(plan.train.values()))

    def load(self, size: int) -> DataSet:
        images = self.plan.images
        need, free = _COPIES * len(images) * 3 * size**2, free_memory()
        if need > free:
            raise InputError(
                f"The {len(images):,} images in {self.source} need {byte_size(need)} of memory at "
                f"{size} x {size}, but {byte_size(free)} is free. Use fewer images, or lower "
                f"{setting('benchmark.size')} to {int(size * (free / need) ** 0.5)} or less."
            )
        files = read_files(self.source, images)
        pictures = ((path, as_shown(content, self.source / path)) for path, content in files)
        return cached(
            f"folders-{size}",
            self.source,
            images,
            lambda: assemble(self.plan, pictures, self.classes, size),
        )


def _by_folder(images: Iterable[PurePosixPath], depth: int) -> Groups:
    """Group the images by their folder at ``depth``, ignoring those that are not in one."""
    groups = defaultdict(list)
    for path in images:
        if len(path.parts) > depth + 1:
            groups[composed(path.parts[depth])].append(path)
    return dict(groups)


def _wrappers(images: list[PurePosixPath]) -> int:
    """Count the leading folders that all images share, such as an archive's top folder."""
    depth = 0
    while len(_by_folder(images, depth)) == 1:
        depth += 1
    return depth


def _check_no_folder_is_unreadable(source: Path, others: set[PurePosixPath], depth: int) -> None:
    """Refuse a dangling link or an unreadable folder that stands where a class or split could."""
    in_place_of_folders = {
        path
        for path in others
        if len(path.parts) <= depth + 1 or path.parent.name.lower() in (*_TRAIN, *_HELD_OUT)
    }
    if in_place_of_folders:
        list(open_files(source, in_place_of_folders))  # raises if one cannot be opened


def _check_nothing_vanishes(
    source: Path, others: set[PurePosixPath], plan: Plan, depth: int
) -> None:
    """Refuse a class folder with no image that can be read, or with some that cannot."""
    if plan.layout == "split-folders":
        splits = {path.parts[depth] for path in (*plan.train, *plan.test)}
        depth += 1
        others = {path for path in others if splits.intersection(path.parts[:depth])}
    candidates = (path for path in others if path.suffix.lower() not in _DOCUMENTS)
    for name, files in sorted(_by_folder(candidates, depth).items()):
        if name not in plan.train.values() and len(files) > 1:
            kinds = sorted({path.suffix.lower() or "no extension" for path in files})
            raise InputError(
                f"In {source}, the folder {name} holds no image that can be read, only "
                f"{abridge(kinds)}. Convert them to JPEG or PNG, or move the folder away if it is "
                "no class."
            )
    converted = {path.with_suffix("") for path in plan.images}
    lost = [
        str(path)
        for path in others
        if path.suffix.lower() in _UNREADABLE and len(path.parts) > depth + 1
        if path.with_suffix("") not in converted
    ]
    if lost:
        raise InputError(
            f"In {source}, {abridge(sorted(lost))} cannot be read. Put a JPEG or PNG of the same "
            "name beside each, or move them away."
        )


def _plan(source: Path, folders: Groups, depth: int) -> Plan:
    """Use the training and test folders if there are both, and otherwise split each class."""
    splits = {name.lower(): _by_folder(images, depth + 1) for name, images in folders.items()}
    train = next((splits[name] for name in _TRAIN if splits.get(name)), None)
    held_out = [name for name in _HELD_OUT if name in splits]
    if not held_out or not splits.keys() & _TRAIN:  # a lone "train" folder may be a class
        return _every_sixth(source, _checked(source, folders, depth))

    train = _checked(source, train or {}, depth + 1)
    # If the test images have no class folders, as in competitions, test on the validation images.
    name = next((name for name in held_out if splits[name].keys() & train.keys()), held_out[0])
    if odd := sorted(train.keys() ^ splits[name].keys()):
        raise InputError(
            f"In {source}, only one of train and {name} has images of {abridge(odd)}. Give both "
            "the same class folders, or pass the train folder alone."
        )
    return Plan(_labelled(train), _labelled(splits[name]), "split-folders")


def _checked(source: Path, classes: Groups, depth: int) -> Groups:
    if len(classes) < 2:
        raise InputError(
            f"Found fewer than two classes in {source}. Pass a folder or archive with "
            f"{_EXPECTED}, holding JPEG, PNG, BMP, WebP or TIFF files."
        )
    for name, images in classes.items():
        # Unzipping often puts a folder inside another of its own name.
        is_doubled = _by_folder(images, depth + 1).keys() == {name}
        inner = _by_folder(images, depth + 1 + is_doubled)
        if len(inner) > 1 and sum(map(len, inner.values())) == len(images):
            raise InputError(
                f"In {source}, {name} holds only folders ({abridge(inner)}), so it is unclear "
                f"which are the classes. Arrange the images as {_EXPECTED}."
            )
    return classes


def _every_sixth(source: Path, classes: Groups) -> Plan:
    """Hold out every sixth image of each class for testing, or the last if it has under six."""
    if few := sorted(name for name, images in classes.items() if len(images) < 2):
        raise InputError(
            f"In {source}, class {abridge(few)} has one image, but needs one to train and one to "
            "test. Add images, or move the folder away."
        )
    test: dict[PurePosixPath, str] = {}
    for name, images in classes.items():
        ordered = sorted(images, key=lambda path: composed(str(path)))
        test |= dict.fromkeys(ordered[5::6] or ordered[-1:], name)
    train = {path: name for path, name in _labelled(classes).items() if path not in test}
    return Plan(train, test, "folders")


def _labelled(classes: Groups) -> Labelled:
    return {path: name for name, images in classes.items() for path in images}
