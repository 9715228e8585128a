import gzip
import pickle
import shutil
import sys
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_sd import InputError
from avalanche_sd.data.cifar import CIFAR100
from avalanche_sd.data.digits import load_digits
from avalanche_sd.data.mnist import MNIST
from tests.support.data_copies import (
    cifar_arrays,
    mnist_arrays,
    truncate,
    write_cifar_binary,
    write_cifar_parquet,
    write_cifar_pickles,
    write_cifar_pngs,
    write_mnist,
    write_parquet,
)

pytestmark = pytest.mark.filterwarnings("ignore:This copy of")


def assert_holds(data, arrays):
    for images, (pixels, labels) in zip((data.train, data.test), arrays.values(), strict=True):
        found = zip(map(np.ndarray.tobytes, images.pixels), images.labels, strict=True)
        assert sorted(found) == sorted(zip(map(np.ndarray.tobytes, pixels), labels, strict=True))


def archive(folder, kind):
    path = shutil.make_archive(folder, kind, folder.parent, folder.name)
    shutil.rmtree(folder)
    return Path(path)


def littered(folder):
    for name in (".DS_Store", "train/class_00/._0.png", "train/class_00/Thumbs.db"):
        (folder / name).write_bytes(b"litter")
    shutil.copytree(folder / "test", folder / "__MACOSX" / "test")
    return folder


def resaved_with_alpha(folder):
    for path in list(folder.rglob("*.png")):
        Image.open(path).convert("RGBA").save(path.with_suffix(".PNG"))
        path.unlink()
    return folder


CIFAR_COPIES = {
    "pickles": write_cifar_pickles,
    "pickles with byte keys": lambda path: write_cifar_pickles(path, key=str.encode),
    "pickles in protocol 5": lambda path: write_cifar_pickles(path, protocol=5),
    "pickles in a tar.gz": lambda path: archive(write_cifar_pickles(path), "gztar"),
    "binary": write_cifar_binary,
    "binary in a tar.gz": lambda path: archive(write_cifar_binary(path), "gztar"),
    "binary beside pickles": lambda path: write_cifar_binary(write_cifar_pickles(path)),
    "parquet": write_cifar_parquet,
    "parquet in a zip": lambda path: archive(write_cifar_parquet(path), "zip"),
    "parquet in a tar.gz": lambda path: archive(write_cifar_parquet(path), "gztar"),
    "png": write_cifar_pngs,
    "png in a zip": lambda path: archive(write_cifar_pngs(path), "zip"),
    "png in the folder above": lambda path: write_cifar_pngs(path).parent,
    "png in a tar in the folder above": lambda path: archive(write_cifar_pngs(path), "tar").parent,
    "png with numbered classes": lambda path: write_cifar_pngs(path, [*map(str, range(100))]),
    "png with litter": lambda path: littered(write_cifar_pngs(path)),
    "png with alpha": lambda path: resaved_with_alpha(write_cifar_pngs(path)),
}


@pytest.mark.parametrize("name", CIFAR_COPIES)
def test_every_copy_of_cifar_gives_the_same_data_and_is_not_written_to(name, tmp_path):
    path = CIFAR_COPIES[name](tmp_path / "mes données" / "cifar-100")
    files = sorted(tmp_path.rglob("*"))
    data = CIFAR100.load(path)
    assert sorted(tmp_path.rglob("*")) == files
    assert_holds(data, cifar_arrays())
    assert data.fingerprint() == CIFAR100.load(write_cifar_pickles(tmp_path / "b")).fingerprint()


def gzipped(folder, suffix):
    for path in list(folder.iterdir()):
        content = gzip.compress(path.read_bytes())
        path.unlink()
        Path(f"{path}{suffix}").write_bytes(content)
    return folder


def dotted(folder):
    for path in list(folder.iterdir()):
        path.rename(folder / path.name.replace("-idx", ".idx"))
    return folder


def beside_fashion(folder):
    fashion = write_mnist(folder.parents[1] / "FashionMNIST" / "raw")
    truncate(fashion / "train-images-idx3-ubyte")
    return folder.parents[1]


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: folder,
        lambda folder: folder.parent,
        lambda folder: gzipped(folder, ".gz"),
        lambda folder: gzipped(folder, ""),
        lambda folder: archive(folder, "zip"),
        dotted,
        beside_fashion,
    ],
)
def test_every_copy_of_mnist_gives_the_same_data(save, tmp_path):
    assert_holds(MNIST.load(save(write_mnist(tmp_path / "MNIST" / "raw"))), mnist_arrays())


SHARD = "cifar100/test-00000-of-00001.parquet"


def first_png(folder):
    return min((folder / "train" / "class_07").iterdir())


@pytest.mark.parametrize(
    ("source", "write", "spoil", "message"),
    [
        (CIFAR100, write_cifar_pickles, lambda at: truncate(at / "train"), "train is truncated"),
        (CIFAR100, write_cifar_pickles, lambda at: (at / "test").unlink(), "test is missing"),
        (CIFAR100, write_cifar_pickles, shutil.rmtree, "does not exist"),
        (CIFAR100, write_mnist, lambda at: None, "Found no CIFAR-100"),
        (
            CIFAR100,
            write_cifar_pickles,
            lambda at: (at / "test").write_bytes(pickle.dumps({"labels": []})),
            "no CIFAR-100 pickle",
        ),
        (CIFAR100, write_cifar_binary, lambda at: (at / "test.bin").unlink(), "test is missing"),
        (CIFAR100, write_cifar_binary, lambda at: (at / "test.bin").write_text(""), "or empty"),
        (CIFAR100, write_cifar_binary, lambda at: truncate(at / "test.bin"), "has 0"),
        (
            CIFAR100,
            write_cifar_binary,
            lambda at: (at / "test.bin").write_text("?"),
            "bin is trunc",
        ),
        (CIFAR100, write_cifar_parquet, lambda at: truncate(at / SHARD), "parquet is truncated"),
        (CIFAR100, write_cifar_parquet, lambda at: (at / SHARD).unlink(), "test is missing"),
        (
            CIFAR100,
            write_cifar_parquet,
            lambda at: write_parquet(at / SHARD, text=["a"]),
            "has the columns text",
        ),
        (CIFAR100, write_cifar_pngs, lambda at: truncate(first_png(at)), "png is truncated"),
        (CIFAR100, write_cifar_pngs, lambda at: first_png(at).unlink(), "class_07 has 2"),
        (CIFAR100, write_cifar_pngs, lambda at: shutil.rmtree(at / "test/class_07"), "07 has 0"),
        (
            CIFAR100,
            write_cifar_pngs,
            lambda at: Image.new("RGB", (8, 8)).save(first_png(at)),
            "has 8 x 8 pixels",
        ),
        (MNIST, write_mnist, lambda at: truncate(at / "t10k-images-idx3-ubyte"), "is truncated"),
        (MNIST, write_mnist, lambda at: (at / "t10k-labels-idx1-ubyte").unlink(), "is missing"),
        (
            MNIST,
            write_mnist,
            lambda at: truncate(gzipped(at, ".gz") / "train-images-idx3-ubyte.gz"),
            r"gz is truncated",
        ),
        (
            MNIST,
            write_mnist,
            lambda at: (at / "t10k-labels-idx1-ubyte").write_text("<html>Not found</html>"),
            "does not start as",
        ),
    ],
)
def test_a_damaged_copy_is_named(source, write, spoil, message, tmp_path):
    spoil(write(tmp_path / "data"))
    with pytest.raises(InputError, match=message):
        source.load(tmp_path / "data")


@pytest.mark.parametrize("kind", ["gztar", "tar", "zip"])
def test_a_truncated_archive_is_named(kind, tmp_path):
    path = archive(write_cifar_pickles(tmp_path / "cifar100"), kind)
    truncate(path)
    with pytest.raises(InputError, match=f"{path.name} is truncated"):
        CIFAR100.load(path)


def test_a_pickle_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = write_cifar_pickles(tmp_path / "data")
    (folder / "train").write_bytes(pickle.dumps({"data": Touch()}))
    with pytest.raises(InputError, match="could run code"):
        CIFAR100.load(folder)
    assert not (tmp_path / "ran").exists()


def test_parquet_without_pyarrow_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "train-00000-of-00001.parquet").touch()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"avalanche-sd\[parquet\]"):
        CIFAR100.load(tmp_path)


def test_a_partial_copy_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="60 training and 20 test images, not 60000 and 10000"):
        MNIST.load(write_mnist(tmp_path / "mnist"))


@pytest.mark.parametrize(
    ("source", "name", "write", "arrays"),
    [
        (
            CIFAR100,
            "CIFAR100",
            lambda at: write_cifar_pickles(at / "cifar-100-python"),
            cifar_arrays,
        ),
        (MNIST, "MNIST", lambda at: write_mnist(at / "MNIST" / "raw"), mnist_arrays),
    ],
)
def test_without_a_path_torchvision_downloads(source, name, write, arrays, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(f"torchvision.datasets.{name}", lambda root, train, download: write(root))
    assert_holds(source.load(None), arrays())
    assert [path.name for path in tmp_path.iterdir()] == ["avalanche-sd"]


@pytest.mark.parametrize("source", [CIFAR100, MNIST])
def test_a_failed_download_names_the_remedy(source, tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise URLError("no route")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("torchvision.datasets.utils.download_url", offline)
    with pytest.raises(InputError, match=r"(?s)Could not download.*no route.*data="):
        source.load(None)


def test_digits_are_split_within_each_class():
    data = load_digits()
    assert len(data.train.labels) + len(data.test.labels) == 1797
    shares = np.bincount(data.test.labels) / np.bincount(data.train.labels)
    assert shares == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(
    ("source", "mean", "deviation"),
    [(CIFAR100, [0.5071, 0.4865, 0.4409], [0.2673, 0.2564, 0.2762]), (MNIST, [0.1307], [0.3081])],
)
def test_real_data_has_its_published_statistics(source, mean, deviation, real_data):
    data = source.load(real_data)
    assert (len(data.train.labels), len(data.test.labels)) == source.sizes
    channels, values = data.train.pixels.swapaxes(0, 1), np.arange(256) / 255
    counts = [torch.from_numpy(each.flatten()).bincount(minlength=256).numpy() for each in channels]
    means = [np.average(values, weights=each) for each in counts]
    assert means == pytest.approx(mean, abs=1e-4)
    deviations = [np.cov(values, fweights=each) ** 0.5 for each in counts]
    assert deviations == pytest.approx(deviation, abs=1e-4)
