"""MiniImageNet as few-shot pickles, as parquet, and cut from a full ImageNet."""

import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from avalanche.benchmarks.datasets.mini_imagenet.mini_imagenet_data import MINI_IMAGENET_WNIDS

from avalanche_sd import InputError
from avalanche_sd.data import parquet
from avalanche_sd.data.miniimagenet import MINIIMAGENET, imagenet
from tests.support.data_copies import WNIDS, assert_split, encoded, photo, write_parquet

pytestmark = pytest.mark.filterwarnings("ignore:This copy of")
#: Not in the order of the labels, as in the real lists.
DISJOINT = {"train": range(36, 100), "val": range(16), "test": range(16, 36)}
#: ImageNet's numbers for the six images of a class, which sort otherwise as text.
NUMBERS = (8, 9, 10, 11, 99, 100)


@pytest.fixture(autouse=True)
def _cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def pngs():
    return {(c, i): encoded(photo(c, i)) for c in range(100) for i in range(6)}


def stacked(keys):
    return np.stack([photo(*key) for key in keys])


def write_cache_pickles(folder, key=str):
    for split, classes in DISJOINT.items():
        rows = {key(WNIDS[c]): list(range(6 * n, 6 * n + 6)) for n, c in enumerate(classes)}
        images = stacked((c, i) for c in classes for i in range(6))
        stored = {key("image_data"): images, key("class_dict"): rows}
        (folder / f"mini-imagenet-cache-{split}.pkl").write_bytes(pickle.dumps(stored))


def test_cache_pickles_as_learn2learn_and_python_2_leave_them(tmp_path):
    write_cache_pickles(tmp_path, key=str.encode)
    (tmp_path / "mini-imagenet-cache-val.pkl").rename(
        tmp_path / "mini-imagenet-cache-validation.pkl"
    )
    (tmp_path / "mini-imagenet-bookkeeping-train.pkl").write_bytes(b"unrelated")
    assert_split(data := MINIIMAGENET.load(tmp_path))
    assert data.layout == "cache-pickles"


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (None, "is missing"),
        ({"image_data": print}, "was not loaded.*could run code"),
        ({"image_data": np.zeros((1, 84, 84, 3)), "class_dict": {"a": [0]}}, "is no MiniImageNet"),
        ({"image_data": stacked([(0, 0)]), "class_dict": {"a": [1]}}, "is no MiniImageNet"),
    ],
)
def test_a_faulty_pickle_is_named(stored, message, tmp_path):
    write_cache_pickles(tmp_path)
    (file := tmp_path / "mini-imagenet-cache-val.pkl").unlink()
    if stored:
        file.write_bytes(pickle.dumps(stored))
    with pytest.raises(InputError, match=f"{file.name} {message}"):
        MINIIMAGENET.load(tmp_path)


@pytest.mark.parametrize("names_from_zero", [False, True])
def test_category_split_pickles_leave_out_the_extra_images(names_from_zero, tmp_path):
    files = {"train": "train_phase_train", "val": "val", "test": "test"}
    for (split, classes), offset in zip(DISJOINT.items(), (0, 64, 80), strict=True):
        number = {c: n for n, c in enumerate(reversed(classes))}
        keys = [(c, i) for i in range(6) for c in classes]
        stored = {
            "data": stacked(keys),
            "labels": [number[c] + offset for c, _ in keys],
            "catname2label": {
                WNIDS[c]: number[c] + offset * (not names_from_zero) for c in classes
            },
        }
        file = tmp_path / f"miniImageNet_category_split_{files[split]}.pickle"
        file.write_bytes(pickle.dumps(stored, protocol=2))
    (tmp_path / "miniImageNet_category_split_train_phase_val.pickle").write_bytes(b"never read")
    assert_split(data := MINIIMAGENET.load(tmp_path))
    assert data.layout == "category-pickles"


def write_shard(file, keys, pngs, label=int, named=True):
    paths = [f"{WNIDS[c]}_{NUMBERS[i]}.JPEG" if named else None for c, i in keys]
    images = [{"bytes": pngs[key], "path": path} for key, path in zip(keys, paths, strict=True)]
    write_parquet(file, image=images, label=[label(c) for c, _ in keys])


def write_timm(folder, pngs, **options):
    """Its test split is not the benchmark's, and here is not even readable."""
    for shard, classes in enumerate((range(50), range(50, 100))):
        keys = [(c, i) for c in classes for i in range(5)]
        write_shard(folder / f"data/train-0000{shard}-of-00002.parquet", keys, pngs, **options)
    keys = [(c, 5) for c in range(100)]
    write_shard(folder / "data/validation-00000-of-00001.parquet", keys, pngs, **options)
    broken = dict.fromkeys(keys, b"")
    write_shard(folder / "data/test-00000-of-00001.parquet", keys * 2, broken, **options)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"named": False},
        {"label": WNIDS.__getitem__, "named": False},
        {"label": lambda c: f"bird {-c}"},
    ],
    ids=["numbers", "wnids", "words"],
)
def test_parquet_that_divides_images_takes_validation_as_test_data(options, pngs, tmp_path):
    assert_split(data := MINIIMAGENET.load(write_timm(tmp_path / "download", pngs, **options)))
    assert data.layout == "parquet"


@pytest.mark.parametrize(
    ("splits", "named"),
    [(DISJOINT, True), ({"train": range(64), "val": range(64, 80), "test": range(80, 100)}, False)],
)
def test_parquet_that_divides_classes_and_numbers_each_split_from_0(splits, named, pngs, tmp_path):
    for split, classes in splits.items():
        keys = [(c, i) for c in classes for i in range(6)][:: -1 if named else 1]
        write_shard(
            tmp_path / f"{split}-00000-of-00001-1a2b.parquet", keys, pngs, classes.index, named
        )
    assert_split(MINIIMAGENET.load(tmp_path))


def test_parquet_is_found_through_the_links_of_the_hubs_cache(pngs, tmp_path):
    repository = tmp_path / "hub/datasets--timm--mini-imagenet"
    write_timm(repository / "snapshots/1a2b", pngs)
    (repository / "blobs").mkdir()
    for number, shard in enumerate(sorted(repository.rglob("*.parquet"))):
        shard.rename(repository / f"blobs/{number}")
        shard.symlink_to(f"../../../blobs/{number}")
    assert_split(MINIIMAGENET.load(tmp_path / "hub"))


def test_parquet_is_never_whole_in_memory(tmp_path):
    arrow = pytest.importorskip("pyarrow")

    images = [
        {"bytes": np.random.default_rng(row).bytes(10_000), "path": ""} for row in range(1400)
    ]
    write_parquet(file := tmp_path / "train.parquet", image=images, label=[0] * len(images))
    (rows,) = parquet.read_labels(tmp_path, [Path(file.name)]).values()
    tracemalloc.start()
    held = [arrow.total_allocated_bytes() for _ in parquet.read_images(tmp_path, rows)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(held) == len(images)
    assert max(held) - min(held) + peak < file.stat().st_size / 2


def test_a_faulty_shard_or_row_is_named(pngs, tmp_path):
    write_timm(tmp_path, pngs | {(51, 2): b"?"})
    with pytest.raises(
        InputError, match=rf"00002\.parquet/row 7/{WNIDS[51]}_10\.JPEG is truncated"
    ):
        MINIIMAGENET.load(tmp_path)
    write_timm(tmp_path, pngs | {(0, 2): None})
    with pytest.raises(InputError, match=r"row 2/.* holds no image"):
        MINIIMAGENET.load(tmp_path)
    (tmp_path / "data/train-00001-of-00002.parquet").unlink()
    with pytest.raises(InputError, match=r"has 1 parquet files for train.*one of 2"):
        MINIIMAGENET.load(tmp_path)


@pytest.fixture
def full(pngs, tmp_path, monkeypatch):
    """Eight images a class, of which the lists skip the first and the fifth."""
    places = dict.fromkeys(WNIDS[:100], (2, 3, 4, 6, 7, 8))
    monkeypatch.setattr(imagenet, "listed_places", lambda: places)
    monkeypatch.setattr(imagenet, "class_size", lambda wnid: 8)
    train = tmp_path / "ILSVRC2012/train"
    for wnid in [*WNIDS, "n00000001"]:
        (train / wnid).mkdir(parents=True)
    for c, wnid in enumerate(WNIDS[:100]):
        files = {2: b"", 12: b""} | {
            number: pngs[c, i] for i, number in enumerate((8, 9, 10, 13, 99, 100))
        }
        for number, content in files.items():
            (train / wnid / f"{wnid}_{number}.JPEG").write_bytes(content)
    return train


def test_a_full_imagenet_is_cut_without_a_look_at_other_classes(full, monkeypatch):
    (full / WNIDS[0] / "Thumbs.db").touch()
    seen = set()
    for name in ("listdir", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda at, real=real: seen.add(Path(at).name) or real(at))
    for path in (full.parent, full):
        assert_split(data := MINIIMAGENET.load(path))
    assert data.layout == "imagenet"
    assert seen & {*WNIDS, "n00000001"} == set(WNIDS[:100])


def test_a_class_of_imagenet_with_a_missing_file_is_refused(full):
    MINIIMAGENET.load(full)  # so the cache must notice too
    (full / WNIDS[7] / f"{WNIDS[7]}_2.JPEG").unlink()
    with pytest.raises(InputError, match=rf"{WNIDS[7]} has 7 images .* has 8\..*wrong ones"):
        MINIIMAGENET.load(full)
    shutil.move(full / WNIDS[7], full / "n00000002")
    with pytest.raises(InputError, match=f"lacks MiniImageNet's class {WNIDS[7]}"):
        MINIIMAGENET.load(full)


def test_avalanches_lists_fit_the_sizes_of_the_classes():
    places = imagenet.listed_places()
    assert sorted(places) == sorted(MINI_IMAGENET_WNIDS)
    for wnid, chosen in places.items():
        assert len(set(chosen)) == 600
        assert 0 <= imagenet.class_size(wnid) - max(chosen) < 10
