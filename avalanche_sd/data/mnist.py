"""MNIST (LeCun, Cortes and Burges), as IDX files, gzipped or not."""

import gzip
import math
import re
import struct
from collections import defaultdict
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from avalanche_sd.data.files import DAMAGE, read_files
from avalanche_sd.data.images import DataSet, Images
from avalanche_sd.data.locate import Source
from avalanche_sd.errors import InputError

CLASSES = 10
SHAPE = (1, 28, 28)
PARTS = ("train-images", "train-labels", "t10k-images", "t10k-labels")
_FILE = re.compile(rf"({'|'.join(PARTS)})[-.]idx[13]-ubyte(\.gz)?", re.IGNORECASE)
# Fashion-MNIST, KMNIST and others reuse the file names, so only the folder tells them apart.
_LOOKALIKE = r"(fashion|kuzushiji|not)[-_ ]?mnist|\b[ekq]mnist"

File = tuple[Path, bytes]


def _read(source: Path) -> DataSet | None:
    copies: dict[PurePosixPath, dict[str, File]] = defaultdict(dict)
    for path, content in sorted(read_files(source, _belongs)):
        # Some archives wrap each file in a folder of the same name.
        folder = path.parent.parent if _FILE.fullmatch(path.parent.name) else path.parent
        prefix = next(prefix for prefix in PARTS if path.name.lower().startswith(prefix))
        copies[folder].setdefault(prefix, (source / path, content))
    if not copies:
        return None
    root = min(copies, key=lambda root: (-len(copies[root]), len(root.parts), root))
    for prefix in PARTS:
        if prefix not in copies[root]:
            name = f"{prefix}-idx{3 if prefix.endswith('images') else 1}-ubyte"
            raise InputError(f"{source / root / name} is missing. Get all four files of MNIST.")
    files = [copies[root][prefix] for prefix in PARTS]
    return DataSet.of(_images(*files[:2]), _images(*files[2:]), "idx")


def _belongs(path: PurePosixPath) -> bool:
    return bool(_FILE.fullmatch(path.name)) and not re.search(_LOOKALIKE, str(path).lower())


def _images(image_file: File, label_file: File) -> Images:
    pixels, labels = _parse(*image_file, SHAPE[1:]), _parse(*label_file, ())
    if not 0 < len(pixels) == len(labels) or labels.max() >= CLASSES:
        raise InputError(
            f"{label_file[0]} does not hold a digit for each of the {len(pixels)} images of "
            f"{image_file[0].name}. Get a fresh copy of both."
        )
    return Images(pixels.reshape(-1, *SHAPE), labels.astype(np.int64))


def _parse(path: Path, content: bytes, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    header = struct.Struct(f">4s{1 + len(shape)}I")
    try:
        # Detect gzip by content, because browsers may decompress a file and keep its .gz suffix.
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        magic, count, *stored_shape = header.unpack_from(content)
    except (*DAMAGE, struct.error) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Get a fresh copy.") from error
    if magic != bytes([0, 0, 8, 1 + len(shape)]) or tuple(stored_shape) != shape:
        raise InputError(f"{path} does not start as that file of MNIST does. Get a fresh copy.")
    size = header.size + count * math.prod(shape)
    if len(content) != size:
        raise InputError(
            f"{path} is truncated or damaged: it has {len(content)} bytes, but its header "
            f"promises {size}. Get a fresh copy."
        )
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(count, *shape)


def _download(cache: Path) -> None:
    from torchvision import datasets  # slow to import

    datasets.MNIST(cache, train=False, download=True)  # fetches all four files


MNIST = Source(
    title="MNIST",
    name=rf"^(?!.*({_LOOKALIKE})).*mnist",
    entry=_FILE.pattern,
    expected="train-images-idx3-ubyte and the three other IDX files",
    read=_read,
    download=_download,
    sizes=(60_000, 10_000),
)
