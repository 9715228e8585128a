"""Miniature data sets of random pixels, written in the layouts of the real ones."""

import io
import pickle
import struct

import numpy as np
import pytest
from PIL import Image

CIFAR_CLASSES = [f"class_{label:02}" for label in range(100)]


def cifar_arrays(per_class=(3, 1)):
    random = np.random.default_rng(0)
    return {
        split: (
            random.integers(256, size=(100 * count, 3, 32, 32), dtype=np.uint8),
            random.permutation(np.arange(100).repeat(count)),
        )
        for split, count in zip(("train", "test"), per_class, strict=True)
    }


def write_cifar_pickles(folder, per_class=(3, 1), protocol=2, key=str):
    folder.mkdir(parents=True)
    for split, (pixels, labels) in cifar_arrays(per_class).items():
        stored = {key("data"): pixels.reshape(-1, 3072), key("fine_labels"): labels.tolist()}
        (folder / split).write_bytes(pickle.dumps(stored, protocol))
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": CIFAR_CLASSES}))
    return folder


def write_cifar_pngs(folder, names=CIFAR_CLASSES):
    for split, (pixels, labels) in cifar_arrays().items():
        for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            path = folder / split / names[label] / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(path)
    return folder


def write_cifar_binary(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for split, arrays in cifar_arrays().items():
        records = [bytes([y // 5, y]) + x.tobytes() for x, y in zip(*arrays, strict=True)]
        (folder / f"{split}.bin").write_bytes(b"".join(records))
    return folder


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_parquet(file, **columns):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    file.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(arrow.table(columns), file, row_group_size=70)


def write_cifar_parquet(folder):
    for split, (pixels, labels) in cifar_arrays().items():
        images = [Image.fromarray(image.transpose(1, 2, 0)) for image in pixels]
        write_parquet(
            folder / f"cifar100/{split}-00000-of-00001.parquet",
            img=[{"bytes": encoded(image), "path": None} for image in images],
            coarse_label=labels // 5,
            fine_label=labels,
        )
    return folder


def mnist_arrays():
    random = np.random.default_rng(0)
    return {
        split: (random.integers(256, size=(count, 28, 28), dtype=np.uint8), np.arange(count) % 10)
        for split, count in (("train", 60), ("t10k", 20))
    }


def write_mnist(folder):
    folder.mkdir(parents=True)
    for split, arrays in mnist_arrays().items():
        for kind, array in zip(("images", "labels"), arrays, strict=True):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            path = folder / f"{split}-{kind}-idx{array.ndim}-ubyte"
            path.write_bytes(header + array.astype(np.uint8).tobytes())
    return folder


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


WNIDS = [f"n{1000 + 7 * label:08}" for label in range(200)]


def photo(label, index, size=84):
    """A flat colour that tells its class and its place in the class."""
    return Image.new("RGB", (size, size), (label, 20 * index, 128))


def assert_split(data, train=range(5), test=(5,), classes=100, side=84):
    """That ``data`` holds the photos at these places in each class."""
    for images, places in ((data.train, train), (data.test, test)):
        assert images.pixels.shape[1:] == (3, side, side)
        found = [(int(y), *x[:2, 0, 0].tolist()) for x, y in zip(*images, strict=True)]
        assert found == [(c, c, 20 * index) for c in range(classes) for index in places]


def write_photos(paths, size=84):
    """``paths`` maps a class and a place to a file. PNG content keeps the colours exact."""
    for (label, index), path in paths.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(label, index, size).save(path, "PNG")


def write_mini_csv(folder):
    """Six images a class, in CSVs that divide the classes and list the images backwards."""
    names = {(c, i): f"{WNIDS[c]}{i:08}.jpg" for c in range(100) for i in range(6)}
    write_photos({key: folder / "images" / name for key, name in names.items()})
    for split, classes in (("train", range(36, 100)), ("val", range(16)), ("test", range(16, 36))):
        rows = [f"{names[c, i]},{WNIDS[c]}" for c in classes for i in reversed(range(6))]
        (folder / f"{split}.csv").write_text("\n".join(["filename,label", *rows, ""]))
    return folder


def write_tiny(folder):
    """As in tiny-imagenet-200.zip, with two training images a class."""
    train = folder / "train"
    paths = {(c, i): train / WNIDS[c] / f"images/{c}_{i}.JPEG" for c in range(200) for i in (0, 1)}
    paths |= {(c, 2): folder / f"val/images/val_{199 - c}.JPEG" for c in range(200)}
    write_photos(paths | {(0, 9): folder / "test/images/test_0.JPEG"}, size=64)
    rows = [f"val_{199 - c}.JPEG\t{WNIDS[c]}\t0\t0\t63\t63\n" for c in range(200)]
    (folder / "val/val_annotations.txt").write_text("".join(rows))
    (folder / "wnids.txt").write_text("\n".join(reversed(WNIDS)))
    return folder
