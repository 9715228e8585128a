"""MiniImageNet and TinyImageNet: their layouts, their cache and their streams."""

import pickle
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from avalanche.training import Naive
from PIL import Image
from torchvision.transforms import ToTensor

from avalanche_sd import InputError
from avalanche_sd.data import decoding
from avalanche_sd.data.miniimagenet import MINIIMAGENET
from avalanche_sd.data.tinyimagenet import TINYIMAGENET
from avalanche_sd.models import MLP
from avalanche_sd.streams import SplitMiniImageNet, split_miniimagenet, split_tinyimagenet
from tests.support.data_copies import (
    WNIDS,
    assert_split,
    photo,
    truncate,
    write_mini_csv,
    write_photos,
    write_tiny,
)
from tests.support.training import build

pytestmark = pytest.mark.filterwarnings("ignore:This copy of")
ALL = [(label, index) for label in range(100) for index in range(6)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/avalanche-sd"


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return write_mini_csv(tmp_path_factory.mktemp("data") / "miniimagenet")


@pytest.fixture
def mini(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "données" / "mini-imagenet")


def test_csvs_that_divide_classes_are_pooled_and_cut_by_file_name(mini):
    assert_split(MINIIMAGENET.load(mini))
    assert_split(MINIIMAGENET.load(mini.parent))


def test_csvs_that_divide_images_keep_their_split(mini):
    for file in mini.glob("*.csv"):
        file.unlink()
    (mini / "split").mkdir()
    for split, places in (("train", (0, 1, 3, 4, 5)), ("test", (2,))):
        rows = [f"{WNIDS[c]}{i:08}.jpg,{WNIDS[c]}" for c, i in ALL if i in places]
        (mini / f"split/{split}.csv").write_text("\n".join(["filename,label", *rows]))
    assert_split(MINIIMAGENET.load(mini), train=(0, 1, 3, 4, 5), test=(2,))


@pytest.mark.parametrize(
    "folder_of",
    [
        lambda label, index: ".",
        lambda label, index: "train" if label < 64 else "val" if label < 80 else "test",
        lambda label, index: "train" if index < 5 else "val",
        lambda label, index: "train" if index < 4 else "val" if index < 5 else "test",
        lambda label, index: "processed_images/" + ("train" if index < 5 else "test"),
    ],
)
def test_class_folders_of_every_kind_give_one_result(folder_of, tmp_path):
    root = tmp_path / "copy"
    write_photos({(c, i): root / folder_of(c, i) / WNIDS[c] / f"{i}.JPEG" for c, i in ALL}, size=90)
    write_photos({(0, 0): root / "docs/logo.png", (0, 1): root / ".thumbnails/a/b.jpg"})
    assert_split(MINIIMAGENET.load(root))


def write_pickles(folder):
    for split, places in (("train", range(5)), ("test", (5,))):
        keys = [(c, i) for c, i in ALL if i in places]
        stored = {"images": [np.array(photo(*k)) for k in keys], "labels": [c for c, _ in keys]}
        (folder / f"{split}.pkl").write_bytes(pickle.dumps(stored))


def test_the_pair_of_pickles(tmp_path):
    write_pickles(tmp_path)
    assert_split(MINIIMAGENET.load(tmp_path))
    (tmp_path / "test.pkl").write_bytes(pickle.dumps({"images": print}))
    with pytest.raises(InputError, match=r"test\.pkl.*could run code"):
        MINIIMAGENET.load(tmp_path)
    (tmp_path / "test.pkl").unlink()
    with pytest.raises(InputError, match=r"test\.pkl is missing"):
        MINIIMAGENET.load(tmp_path)


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_archives(pristine, kind, tmp_path):
    archive = shutil.make_archive(tmp_path / "miniimagenet", kind, pristine.parent)
    assert_split(MINIIMAGENET.load(archive))


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"\N{BYTE ORDER MARK}{text}".encode("utf-16-be"),
        lambda text: text.replace("filename", "numéro").encode("cp1252"),
        lambda text: f"sep=;\n{text.replace(',', ';')};\n\n".encode(),
        lambda text: text.replace("filename,label", "File Name, Class").encode(),
        lambda text: text.partition("\n")[2].encode(),
        lambda text: "\n".join(
            '{},"{}","{}"'.format(row, *reversed(line.split(",")))
            for row, line in enumerate(text.splitlines())
        ).encode(),
    ],
)
def test_a_csv_means_the_same_however_it_was_saved(resave, mini):
    for file in mini.glob("*.csv"):
        file.write_bytes(resave(file.read_text()))
    assert_split(MINIIMAGENET.load(mini))


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_csv_finds_a_name_with_accents_however_they_are_stored(on_disk, in_table, mini):
    old, table = f"{WNIDS[3]}00000005.jpg", mini / "val.csv"
    new = old.replace(".", " été.")
    (mini / "images" / old).rename(mini / "images" / unicodedata.normalize(on_disk, new))
    text = table.read_text().replace(old, unicodedata.normalize(in_table, f"données\\{new}"))
    table.write_text(text, "utf-8")
    assert_split(MINIIMAGENET.load(mini))


@pytest.mark.parametrize("mode", ["L", "CMYK"])
def test_greyscale_and_cmyk_jpegs_load(mode, mini):
    file = mini / f"images/{WNIDS[3]}00000005.jpg"
    Image.new("RGB", (200, 120), (90, 90, 90)).convert(mode).save(file, "JPEG")
    assert np.abs(MINIIMAGENET.load(mini).test.pixels[3].astype(int) - 90).max() <= 2


IMAGE = f"images/{WNIDS[3]}00000002.jpg"


def drop_last_row(file):
    file.write_text("\n".join(file.read_text().splitlines()[:-1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / IMAGE).unlink(), r"val\.csv names '.*02\.jpg' at line 23"),
        (lambda root: truncate(root / IMAGE), r"02\.jpg is truncated"),
        (lambda root: (root / "val.csv").unlink(), "has 84 classes"),
        (lambda root: (root / "val.csv").write_text(""), r"val\.csv names no image"),
        (lambda root: drop_last_row(root / "val.csv"), f"{WNIDS[15]} has 5"),
        (lambda root: shutil.copy(root / "test.csv", root / "val.csv"), "share some classes"),
        (lambda root: shutil.rmtree(root / "images"), "Found no MiniImageNet"),
    ],
)
def test_a_faulty_copy_is_named(damage, message, mini):
    MINIIMAGENET.load(mini)  # so the cache must notice too
    damage(mini)
    with pytest.raises(InputError, match=message):
        MINIIMAGENET.load(mini)


def test_without_a_path_it_asks_for_one():
    with pytest.raises(InputError, match=r"no public download.*data="):
        split_miniimagenet()


def test_images_are_decoded_once_unless_the_cache_is_damaged(mini, cache, monkeypatch):
    decoded, open_image = [], decoding.as_stored
    monkeypatch.setattr(decoding, "as_stored", lambda *a: decoded.append(1) or open_image(*a))
    files = sorted(mini.rglob("*"))
    for expected in (600, 600):
        assert_split(MINIIMAGENET.load(mini))
        assert len(decoded) == expected
    (file,) = cache.iterdir()
    truncate(file)
    assert_split(MINIIMAGENET.load(mini))
    assert (len(decoded), sorted(mini.rglob("*"))) == (1200, files)


def test_a_cache_that_cannot_be_written_only_warns(mini, cache):
    cache.parent.write_text("a file in the way")
    with pytest.warns(UserWarning, match="XDG_CACHE_HOME"):
        assert_split(MINIIMAGENET.load(mini))


def test_tinyimagenet_as_shipped_rearranged_and_downloaded(tmp_path, cache, monkeypatch):
    root = write_tiny(tmp_path / "source/tiny-imagenet-200")
    expected = {"train": (0, 1), "test": (2,), "classes": 200, "side": 64}
    assert_split(TINYIMAGENET.load(root), **expected)

    def download(url, folder, name, md5):
        shutil.make_archive(folder / name.removesuffix(".zip"), "zip", root.parent)

    monkeypatch.setattr("torchvision.datasets.utils.download_url", download)
    benchmark = split_tinyimagenet()
    assert [len(experience.dataset) for experience in benchmark.test_stream] == [8] * 25

    for label in range(200):
        (root / "val" / WNIDS[label]).mkdir()
        shutil.move(root / f"val/images/val_{199 - label}.JPEG", root / "val" / WNIDS[label])
    assert_split(TINYIMAGENET.load(root), **expected)


def classes_of(experience):
    """The original class of each of the task's labels, read from the red channel."""
    found = {
        y: round(float(x[0, 0, 0]) * 58.395 + 123.675) for x, y, _ in experience.dataset.eval()
    }
    return [found[label] for label in sorted(found)]


def test_the_seed_or_the_given_order_decides_the_tasks(pristine):
    stream = split_miniimagenet(data=pristine, seed=37).test_stream
    expected = np.random.RandomState(37).permutation(100).reshape(20, 5).tolist()
    assert [classes_of(experience) for experience in stream] == expected
    stream = split_miniimagenet(2, data=pristine, class_order=[9, 3, 50, 7]).test_stream
    assert [classes_of(experience) for experience in stream] == [[9, 3], [50, 7]]


@pytest.mark.parametrize("order", [[1, 1, 2, 3], [1, 2, 3, 100], [1, 2, 3]])
def test_a_bad_order_is_refused_before_any_data_is_read(order):
    with pytest.raises(InputError, match=r"each once|evenly"):
        split_miniimagenet(2, data="nowhere", class_order=order)


def test_the_stream_in_avalanches_style_takes_its_arguments(pristine):
    benchmark = SplitMiniImageNet(
        20,
        dataset_root=pristine,
        return_task_id=True,
        fixed_class_order=list(reversed(range(100))),
        class_ids_from_zero_in_each_exp=True,
        train_transform=lambda image: ToTensor()(image.resize((4, 4))),
    )
    train, test = benchmark.train_stream[1], benchmark.test_stream[1]
    assert (len(train.dataset), train.task_label) == (25, 1)
    assert sorted(classes_of(test)) == [90, 91, 92, 93, 94]
    model = MLP(48, 5)
    before = model.fc1.weight.detach().clone()
    build(Naive, model).train(train)
    assert not torch.equal(model.fc1.weight, before)

    orders = [SplitMiniImageNet(seed=s, dataset_root=pristine).classes_order for s in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]


def test_the_real_tenth_works_like_the_full_set(real_data):
    if not list(real_data.glob("miniimagenet-tenth*")):
        pytest.skip("the data folder has no miniimagenet-tenth")
    benchmark = split_miniimagenet(data=real_data, validation=0)
    assert [len(benchmark.streams[name][19].dataset) for name in ("train", "test")] == [250, 50]
    images = torch.stack([x for each in benchmark.train_stream for x, _, _ in each.dataset])
    assert images.mean((0, 2, 3)).abs().max() < 0.1
    assert (images.std((0, 2, 3)) - 1.2).abs().max() < 0.25
