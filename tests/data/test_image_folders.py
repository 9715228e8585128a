"""A user's own images, and archives that try to lead out of themselves."""

import io
import shutil
import tarfile
import unicodedata
import zipfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

from avalanche_sd import InputError
from avalanche_sd.data import folders
from avalanche_sd.data.folders import ImageFolders
from avalanche_sd.streams import split_image_folders
from tests.support.data_copies import assert_split, encoded, photo, truncate, write_photos

#: In label order. One is called as a split is.
NAMES = ["ant", "Bee", "train", "éléphant"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/avalanche-sd"


def write(root, split=lambda index: ".", sizes=(6, 6, 6, 6), name=lambda index: f"{index:02}.png"):
    keys = [(c, i) for c, size in enumerate(sizes) for i in range(size)]
    write_photos({(c, i): root / split(i) / NAMES[c] / name(i) for c, i in keys}, size=10)
    return root


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "mes images")


def load(path, size=8):
    return ImageFolders.find(path).load(size)


def assert_usual(path):
    assert_split(load(path), classes=4, side=8)


def contents(experience):
    """The label, and the class and the place that the colour tells."""
    mean, deviation = np.array([123.675, 116.28]), np.array([58.395, 57.12])
    found = [(y, x[:2, 0, 0].numpy() * deviation + mean) for x, y, _ in experience.dataset.eval()]
    return sorted((y, round(red), round(green / 20)) for y, (red, green) in found)


@pytest.mark.parametrize("seed", [0, 1])
def test_every_sixth_image_tests_whatever_the_seed_and_the_class_size(seed, tmp_path):
    write(tmp_path / "data", sizes=(12, 7, 2, 6))
    benchmark = split_image_folders(2, data=tmp_path / "data", size=8, seed=seed)
    assert [contents(experience) for experience in benchmark.test_stream] == [
        [(0, 0, 5), (0, 0, 11), (1, 1, 5)],
        [(0, 2, 1), (1, 3, 5)],
    ]
    rest = contents(benchmark.train_stream[1]) + contents(benchmark.valid_stream[1])
    assert sorted(rest) == [(0, 2, 0), *((1, 3, index) for index in range(5))]
    assert benchmark.source["layout"] == "folders"
    assert benchmark.class_names == [NAMES[:2], NAMES[2:]]


def test_the_order_the_size_and_the_augmentation(root):
    benchmark = split_image_folders(1, data=root, class_order=[3, 0], augment=True)
    assert contents(benchmark.test_stream[0]) == [(0, 3, 5), (1, 0, 5)]
    dataset = benchmark.train_stream[0].dataset
    assert dataset[0][0].shape == (3, 64, 64)
    assert any(x[2].std() > 0.1 for x, _, _ in dataset)  # a black margin
    assert benchmark.source != split_image_folders(1, data=root, size=8).source


@pytest.mark.parametrize("name", ["test", "val", "Validation"])
def test_a_given_split_is_kept(name, tmp_path):
    root = write(tmp_path / "data", lambda index: name if index < 2 else "train")
    if name != "test":
        write_photos({(0, 0): root / "test/unlabelled.png"})
    assert_split(data := load(root), train=range(2, 6), test=(0, 1), classes=4, side=8)
    assert data.layout == "split-folders"


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_archives_and_strays(kind, root, tmp_path):
    for name in ("README.md", "ant/Thumbs.db", "ant/._00.png", "notes/a.txt", ".git/a/b.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("stray")
    write_photos({(9, 0): root / "logo.png", (9, 1): root / "__MACOSX/ant/0.png"})
    assert_usual(root)
    assert_usual(shutil.make_archive(tmp_path / "packed", kind, root.parent, root.name))


@pytest.mark.parametrize("name", ["ant/phone.HEIC", "ant/scan.jp2", "yak/only.avif"])
def test_images_that_cannot_be_read_are_refused(name, root):
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).touch()
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        load(root)


def test_originals_may_stay_beside_their_conversions(root):
    next((root / "ant").iterdir()).with_suffix(".HEIC").touch()
    (root / "logo.avif").touch()
    assert_usual(root)


def test_accents_mean_the_same_however_they_are_stored(tmp_path):
    class Unmarked(zipfile.ZipInfo):  # as macOS writes names
        def _encodeFilenameFlags(self):
            return self.filename.encode(), self.flag_bits

    # Decomposed, "é" sorts before "f"; composed, after "z".
    files = {
        f"{c}/{n}.png": photo(y, i) for y, c in enumerate("fé") for i, n in enumerate("abcdzé")
    }
    for form, info in (("NFC", zipfile.ZipInfo), ("NFD", zipfile.ZipInfo), ("NFD", Unmarked)):
        with zipfile.ZipFile(path := tmp_path / f"{form}{info.__name__}.zip", "w") as archive:
            for name, image in files.items():
                archive.writestr(info(unicodedata.normalize(form, name)), encoded(image))
        assert ImageFolders.find(path).classes == ["f", "é"]
        assert_split(load(path), classes=2, side=8)


def loaded(content, name, root):
    """As the test image of the first class, in height x width x 3."""
    (root / "ant/05.png").unlink()
    (root / "ant" / name).write_bytes(content)
    return load(root).test.pixels[0].transpose(1, 2, 0).astype(int)


ORANGE, CLEAR = Image.new("RGB", (20, 12), (204, 102, 0)), Image.new("RGBA", (8, 8), (0, 0, 0, 51))
DEEP = Image.fromarray(np.full((8, 8), 100 * 257, np.uint16))


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("x.JPG", ORANGE, {}, (204, 102, 0)),
        ("x.Bmp", ORANGE, {}, (204, 102, 0)),
        ("x.webp", ORANGE, {"lossless": True}, (204, 102, 0)),
        ("x.TIF", ORANGE, {}, (204, 102, 0)),
        ("cmyk.jpeg", ORANGE.convert("CMYK"), {}, (204, 102, 0)),
        ("palette.png", ORANGE.convert("P"), {}, (204, 102, 0)),
        ("grey.jpg", Image.new("L", (3, 5), 100), {}, 100),
        ("deep.png", DEEP, {}, 100),
        ("deep.tiff", DEEP, {}, 100),
        ("clear.png", CLEAR, {}, 204),
        ("grey-clear.png", CLEAR.convert("LA"), {}, 204),
        ("palette-clear.png", Image.new("P", (8, 8)), {"transparency": 0}, 255),
        ("bad-exif.jpg", ORANGE, {"exif": b"Exif\0\0junk"}, (204, 102, 0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kind_of_image_keeps_its_colour(name, image, options, colour, root):
    kind = Image.registered_extensions()["." + name.lower().partition(".")[2]]
    assert np.abs(loaded(encoded(image, kind, **options), name, root) - colour).max() <= 2


@pytest.mark.parametrize(
    ("kind", "orientation", "corner"),
    [
        *(("PNG", *case) for case in enumerate([(0, 0), (0, 7), (7, 7), (7, 0)] * 2, start=1)),
        ("JPEG", 6, (0, 7)),
        ("TIFF", 6, (0, 7)),
    ],
)
def test_images_are_set_upright(kind, orientation, corner, root):
    """EXIF names the sides at which the first row and the first column are shown."""
    stored, exif = Image.new("L", (8, 8)), Image.Exif()
    stored.putpixel((0, 0), 255)
    stored.putpixel((1, 0), 128)
    exif[0x0112] = orientation
    grey = loaded(encoded(stored, kind, exif=exif, quality=100), f"x.{kind}", root)[..., 0]
    second, first = (divmod(at, 8) for at in grey.argsort(axis=None)[-2:])
    assert first == corner
    assert (second[0] == first[0]) == (orientation < 5)  # the first row is still a row


def test_an_image_is_set_upright_even_if_another_exif_tag_is_damaged(root):
    stored, exif = Image.new("L", (8, 8)), Image.Exif()
    stored.putpixel((0, 0), 255)
    exif[0x0112], exif[0x010F] = 6, "maker"
    # The maker's text is relabelled as XResolution, a number, so Pillow cannot write it back.
    damaged = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")
    assert loaded(encoded(stored, "PNG", exif=damaged), "x.png", root)[0, 7, 0] == 255


def link_to_nothing(path):
    path.symlink_to("nowhere")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: truncate(root / "Bee/03.png"), r"Bee/03\.png is truncated"),
        (lambda root: link_to_nothing(root / "Bee/9.png"), r"Cannot read .*Bee/9\.png.*links"),
        (lambda root: link_to_nothing(root / "cat"), r"Cannot read .*cat.*links"),
        (lambda root: Image.new("F", (8, 8)).save(root / "Bee/9.tif"), r"9\.tif holds floating"),
        (lambda root: write_photos({(0, 0): root / "docs/logo.png"}), "class docs has one image"),
        (lambda root: write(root / "more"), "more holds only folders"),
        (lambda root: [shutil.rmtree(root / name) for name in NAMES[1:]], "fewer than two classes"),
        (lambda root: shutil.rmtree(root / "ant"), "2 tasks cannot share 3 classes"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_fault_is_named(spoil, message, root):
    load(root)  # so the cache must notice too
    spoil(root)
    with pytest.raises(InputError, match=message):
        split_image_folders(2, data=root, size=8)


def test_splits_need_the_same_classes(tmp_path):
    root = write(tmp_path / "data", lambda index: "train" if index else "test")
    shutil.rmtree(root / "test/Bee")
    with pytest.raises(InputError, match="only one of train and test has images of Bee"):
        load(root)


@pytest.mark.parametrize(("arguments", "message"), [({"size": 0}, "size"), ({}, "with data=")])
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        split_image_folders(2, data=None, **arguments)


def test_images_are_decoded_once_for_each_size(root, monkeypatch):
    decoded, as_shown = [], folders.as_shown
    monkeypatch.setattr(folders, "as_shown", lambda *a: decoded.append(1) or as_shown(*a))
    for size, expected in ((8, 24), (4, 48), (8, 48)):
        assert_split(load(root, size), classes=4, side=size)
        assert len(decoded) == expected


def test_data_too_large_for_the_memory_is_refused_before_it_is_decoded(root, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=15_000))
    assert_usual(root)
    monkeypatch.setattr(folders, "as_shown", None)
    with pytest.raises(
        InputError, match=r"24 images .* 15 kB is free\. .* lower size to 8 or less"
    ):
        load(root, 9)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_an_archive_writes_nothing_outside_the_cache(kind, root, tmp_path, cache, monkeypatch):
    monkeypatch.chdir(root)
    members = {f"/{p.relative_to(root)}": p.read_bytes() for p in root.rglob("*.png")}
    members |= dict.fromkeys(["../up.png", "ant/../../up.png", f"{tmp_path}/absolute.txt"], b"?")
    path = tmp_path / f"packed.{kind}"
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content)
    else:
        with tarfile.open(path, "w") as archive:
            add_link(archive, "ant/out", str(tmp_path))
            for name, content in (members | {"ant/out/through.txt": b"?"}).items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    before = set(tmp_path.rglob("*"))
    assert_usual(path)
    assert set(tmp_path.rglob("*")) - before == {cache.parent, cache, *cache.glob("*.npz")}


def add_link(archive, name, target, kind=tarfile.SYMTYPE):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    archive.addfile(member)


@pytest.mark.parametrize(
    ("kind", "inside"), [(tarfile.SYMTYPE, "../kept"), (tarfile.LNKTYPE, "kept")]
)
def test_links_in_an_archive_are_followed_only_within_it(kind, inside, root, tmp_path):
    outside = (root / "ant/05.png").rename(root / "kept")
    for name, target in (("inside.tar", inside), ("outside.tar", str(outside))):
        with tarfile.open(tmp_path / name, "w") as archive:
            archive.add(root, ".")
            add_link(archive, "ant/05.png", target, kind)
    assert_usual(tmp_path / "inside.tar")
    with pytest.raises(InputError, match=r"05\.png is a link to .*no file in the archive"):
        load(tmp_path / "outside.tar")


@pytest.mark.parametrize("suffix", [".jp2", ".xyz", ""])
@pytest.mark.parametrize("split", [False, True])
def test_a_class_without_readable_images_is_refused(split, suffix, root, tmp_path):
    if split:
        root = write(tmp_path / "split", lambda index: "test" if index < 2 else "train")
    (folder := root / "train/yak" if split else root / "yak").mkdir()
    for number in range(3):
        (folder / f"{number}{suffix}").write_bytes(b"data")
    with pytest.raises(InputError, match="the folder yak holds no image that can be read"):
        ImageFolders.find(root)


def test_splits_that_were_unzipped_into_their_own_name_are_no_classes(tmp_path):
    root = write(
        tmp_path / "data", lambda i: "{0}/{0}".format("test_set" if i < 2 else "train_set")
    )
    with pytest.raises(InputError, match="unclear which are the classes"):
        ImageFolders.find(root)
