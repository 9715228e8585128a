"""A loaded run classifies images, refuses what it cannot take, and learns further tasks."""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from avalanche.training import Naive
from PIL import Image

from avalanche_sd import GPM, InputError, load_checkpoint, load_run
from avalanche_sd.cli import main
from avalanche_sd.data.digits import load_digits
from avalanche_sd.models import MLP
from avalanche_sd.streams import permuted_digits, split_image_folders
from tests.support import ROOT
from tests.support.data_copies import cifar_arrays, write_cifar_pickles
from tests.support.own_parts import edit
from tests.support.runs import QUICK, results_in
from tests.support.training import build, relative_change

pytestmark = [
    pytest.mark.usefixtures("empty_folder"),
    pytest.mark.filterwarnings("ignore:These layers are full"),
]

COLOURS = {"blue": (0, 0, 200), "green": (0, 200, 0), "grey": (100, 100, 100), "red": (200, 0, 0)}
LATER = {"white": (200, 200, 200), "yellow": (200, 200, 0)}
EXACT = ["method.threshold=1", "method.samples=null"]
RESNET = "model={name: reduced-resnet18, width: 4, batch_statistics: false}"
# An epoch has three or four steps. After only a few, the running statistics still lag behind the
# weights, and rounding decides whether the network tells the colours apart.
EPOCHS = 12


def write_photos(folder, colours):
    random = np.random.default_rng(0)
    for name, colour in colours.items():
        Path(folder, name).mkdir(parents=True)
        for number in range(12):
            pixels = (random.integers(50, size=(10, 14, 3)) + colour).astype("uint8")
            Image.fromarray(pixels).save(Path(folder, name, f"{number:02}.png"))
    return folder


def train(photos, out, method, *more):
    words = ["benchmark={name: folders, tasks: 2, size: 16}", RESNET, "train.batch_size=6"]
    words += [f"train.epochs={EPOCHS}", *more, f"--data={photos}", f"--out={out}", "--device=cpu"]
    assert main(["run", f"cifar100-10-short/{method}", *words]) == 0
    return out


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), COLOURS)


@pytest.fixture(scope="module")
def folder(photos, tmp_path_factory):
    return train(
        photos, tmp_path_factory.mktemp("run"), "gpm", "benchmark.per_class.train=8", *EXACT
    )


def inputs_of(run):
    """Return a list that collects the batches which reach the run's model."""
    batches = []
    run.model.register_forward_pre_hook(lambda _, args: batches.append(args[0]))
    return batches


def test_files_and_pil_images_get_their_class_names(folder, photos):
    run, blue, green = load_run(folder), photos / "blue/05.png", photos / "green/05.png"
    with Image.open(green) as image:
        assert run.predict([blue, str(green), image], task=0) == ["blue", "green", "green"]
        assert run.predict(image, task=0) == "green"
    assert run.predict(photos.glob("green/*"), task=0) == ["green"] * 12
    assert run.predict(blue, task=1) in ("grey", "red")
    assert run.predict([], task=0) == []


def test_images_are_prepared_exactly_as_the_benchmark_did(folder, photos):
    run = load_run(folder)
    batches = inputs_of(run)
    run.predict([photos / name / f"{n:02}.png" for name in ("grey", "red") for n in (5, 11)], 1)
    dataset = split_image_folders(2, data=photos, size=16).test_stream[1].dataset
    assert sorted(batches[0].tolist()) == sorted(x.tolist() for x, *_ in dataset)


def test_a_pil_image_is_turned_and_put_on_white_as_its_file_is(folder):
    pixels, exif = np.random.default_rng(0).integers(256, size=(9, 20, 4)), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels.astype("uint8")).save("turned.png", exif=exif)
    run = load_run(folder)
    batches = inputs_of(run)
    with Image.open("turned.png") as image:
        run.predict(["turned.png", image, Image.fromarray(np.asarray(image))], 0)
        assert image.size == (20, 9)
    from_file, opened, without_exif = batches[0]
    assert torch.equal(from_file, opened)
    assert not torch.equal(from_file, without_exif)


def test_digits_are_permuted_for_their_task():
    assert main(["run", "digits/trgp", *QUICK, "model.hidden=[24]", "--out=out"]) == 0
    run, (pixels, labels) = load_run("out"), load_digits().test
    images = [Image.fromarray(each[0]) for each in pixels]
    for task, reported in enumerate(results_in("out")["accuracy_matrix"][-1]):
        assert 100 * np.mean(run.predict(images, task) == labels) == pytest.approx(reported)


def test_cifars_names_follow_the_class_order(tmp_path):
    words = ["benchmark.scenario=class-incremental", "benchmark.class_order=[99,3,50,0]"]
    words += ["benchmark.tasks=2", "benchmark.validation=0", "model={name: mlp}", "train.epochs=0"]
    words += [f"--data={write_cifar_pickles(tmp_path / 'data')}", "--out=out", "--device=cpu"]
    assert main(["run", "cifar100-10-short/gpm", *words]) == 0
    assert results_in("out")["class_names"] == [["worm", "bear"], ["mouse", "apple"]]
    pixels, labels = cifar_arrays()["train"]
    rows = np.isin(labels, [99, 3, 50, 0])
    images = [Image.fromarray(each.transpose(1, 2, 0)) for each in pixels[rows]]
    names = {99: "worm", 3: "bear", 50: "mouse", 0: "apple"}
    assert load_run("out").predict(images) == [names[label] for label in labels[rows]]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (torch.zeros(3, 16, 16), r"shape \[n, 3, 16, 16\], not .* \[3, 16, 16\]"),
        (torch.zeros(2, 3, 32, 32), r"shape \[n, 3, 16, 16\]"),
        (torch.zeros(2, 3, 16, 16, dtype=torch.uint8), "float batch .* not a torch.uint8"),
        (torch.zeros(2, 3, 16, 16).double(), "cannot take a torch.float64"),
        (torch.tensor(1.0), "a batch tensor"),
        (np.zeros((2, 3, 16, 16)), "ndarray"),
        (None, "NoneType"),
    ],
)
def test_a_wrong_input_is_explained(inputs, message, folder):
    run = load_run(folder)
    for call in (run, run.predict):
        with pytest.raises(InputError, match=message):
            call(inputs, task=0)


def test_a_bad_file_or_task_is_explained(folder, photos):
    run, image = load_run(folder), photos / "red/00.png"
    Path("notes.png").write_text("no image")
    for arguments, message in [
        (("nowhere.png", 0), "No such file.*nowhere.png"),
        (("notes.png", 0), "notes.png is truncated or damaged"),
        ((image,), "task="),
        ((image, 2), "tasks 0 to 1, not 2"),
    ]:
        with pytest.raises(InputError, match=message):
            run.predict(*arguments)


def test_a_run_that_does_not_know_its_permutations_takes_only_tensors():
    run = load_run(ROOT / "tests/stored/format-2/finished")
    with pytest.raises(InputError, match="Pass a batch tensor"):
        run.predict(Image.new("L", (16, 16)), task=0)
    x = torch.randn(70, 1, 16, 16)
    assert run.predict(x, task=0) == run(x, task=0).argmax(1).tolist()


@pytest.mark.parametrize("method", ["gpm", "trgp"])
def test_a_loaded_run_learns_a_task_that_it_had_no_head_for(method, photos, folder):
    run = load_run(folder if method == "gpm" else train(photos, "out", method, *EXACT))
    write_photos(shutil.copytree(photos, "more"), LATER)
    benchmark = split_image_folders(3, data="more", size=16)
    old = torch.stack([x for x, *_ in benchmark.train_stream[0].dataset])
    before = run(old, 0).detach()

    optimizer = torch.optim.SGD(run.model.parameters(), lr=0.05)
    strategy = build(
        Naive, run.model, optimizer, plugins=run.plugins, train_mb_size=6, train_epochs=EPOCHS
    )
    strategy.train(benchmark.train_stream[2])

    assert not run.model.training
    assert run.projector.tasks == 3
    assert run.predict([f"more/{name}/05.png" for name in LATER], task=2) == list(LATER)
    assert relative_change(run(old, 0), before) < 0.02


def test_a_loaded_class_incremental_run_learns_its_remaining_classes(photos):
    words = ["benchmark.scenario=class-incremental", "benchmark.first_tasks=1", *EXACT]
    run = load_run(train(photos, "out", "gpm", *words))
    files = [photos / name / "05.png" for name in COLOURS]
    assert set(run.predict(files)) == {"blue", "green"}
    benchmark = split_image_folders(2, data=photos, size=16, scenario="class-incremental")
    build(Naive, run.model, plugins=run.plugins).train(benchmark.train_stream[1])
    assert run.predict(files) == list(COLOURS)


@pytest.mark.parametrize("words", [["replay"], ["gpm", "method.lwf=true"]])
def test_a_baseline_is_not_trained_on_without_its_state(words, photos):
    with pytest.raises(InputError, match=r"higher benchmark\.first_tasks"):
        _ = load_run(train(photos, "out", *words, "train.epochs=1")).plugins


@pytest.mark.parametrize("edited", ["edited_method.py", "edited_base.py"])
def test_a_class_whose_code_has_changed_is_refused(edited):
    Path("edited_base.py").write_text(
        "from avalanche_sd.methods import GPMMethod\nclass Base(GPMMethod): pass\n"
    )
    Path("edited_method.py").write_text("from edited_base import Base\nclass Mine(Base): pass\n")
    words = ["method.name=edited_method.py:Mine", "benchmark.first_tasks=1", "--out=out"]
    assert main(["run", "digits/gpm", *QUICK, *words]) == 0
    edit(edited, Path(edited).read_text() + "# A comment changes nothing.\n")
    assert load_run("out", method=importlib.import_module("edited_method").Mine).tasks == 1
    edit(edited, Path(edited).read_text() + "SCALE = 2\n")
    with pytest.raises(InputError, match="Undo the edit"):
        load_run("out", method=importlib.import_module("edited_method").Mine)


@pytest.mark.parametrize("file", ["unfinished/checkpoint.pt", "unfinished/epoch.pt", "gpm.pt"])
def test_load_checkpoint_says_what_opens_the_other_kinds_of_file(file):
    path, stream = ROOT / "tests/stored/format-1" / file, permuted_digits(2).train_stream
    with pytest.raises(InputError, match=r"not written by save_checkpoint.*load_run"):
        load_checkpoint(build(GPM, MLP(256)), path, stream)
