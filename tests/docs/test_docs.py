"""The manual's examples run, and its links and tables are true."""

import json
import re
import runpy
import shlex
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import avalanche_sd
from avalanche_sd import Projector, SpaceDecoupling, check_method
from avalanche_sd.cli import main
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.methods import METHODS
from avalanche_sd.methods.registry import EXTENSIONS
from docs.generate import pages
from tests.support import ROOT
from tests.support.runs import QUICK

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def block(page, marker, language="python"):
    """The one example on the page that holds this text."""
    (code,) = [code for code in blocks(page, language) if marker in code]
    return code


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def execute(code):
        names = {}
        exec(code, names)
        return names

    monkeypatch.chdir(tmp_path)
    return execute


def test_the_readme_example_learns_every_task(run):
    (code,) = blocks("README.md", "python")
    names = run(code.replace("permuted_digits()", "permuted_digits(tasks=2)"))
    metrics = names["strategy"].evaluator.get_last_metrics()
    accuracies = [value for key, value in metrics.items() if key.startswith("Top1_Acc_Exp")]
    assert len(accuracies) == 2
    assert min(accuracies) > 0.8


def test_the_examples_of_the_python_interface(run, capsys):
    markers = ["Replay(", "threshold=1.0, samples", "AccuracyMatrix()", "load_checkpoint("]
    with_replay, plain_loop, with_metrics, resuming = (
        block("docs/loops.md" if m == "threshold=1.0, samples" else "docs/avalanche.md", m)
        for m in markers
    )
    assert run(with_replay)["plugin"].projector.dimensions()["fc1"]["R_hat"] > 0
    run(plain_loop)
    assert capsys.readouterr().out.endswith("[True, True, True]\n")
    assert run(with_metrics)["accuracy"].acc > 90
    assert [run(resuming)["done"] for _ in range(2)] == [0, 3]


@pytest.mark.parametrize(
    ("method", "extensions"),
    [*product(METHODS, [[]]), *product(["trgp", "adns", "inflora"], [list(EXTENSIONS)])],
)
def test_the_whole_loop_is_right_for_every_method(method, extensions, run):
    code = block("docs/loops.md", "begin_task(loader)")
    code = code.replace("Projector(model,", f"Projector(model, extensions={extensions},")
    if method != "trgp":
        code = code.replace('"trgp", trust=0.1', repr(method))
    names = run(code)
    ((x, y),) = names["tasks"][1]
    assert names["projector"].state_dict()["method"] == method
    assert (names["second_task"](x).argmax(1) == y).float().mean() >= 0.75
    assert bool(names["projector"].trust_regions()) == (method == "trgp")


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*does not have many workers")
@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()], ids=["", "sd"])
@pytest.mark.parametrize("method", METHODS)
def test_lightning_trains_as_the_full_loop_does(method, decoupling, run):
    settings = f"method={method!r}, decoupling={decoupling!r}"
    code = block("docs/loops.md", "lightning.Trainer").replace("max_epochs=50", "max_epochs=4")
    code = code.replace('method="gpm", threshold=1.0', settings).replace(
        "devices=1", "accelerator='cpu'"
    )
    names = run(f"from avalanche_sd import SpaceDecoupling\n{code}")

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    projector = Projector(model, method, decoupling=decoupling)
    for task, (x, y) in enumerate(each.tensors for each in names["tasks"]):
        projector.attach(optimizer := torch.optim.Adam(model.parameters(), lr=0.01))
        projector.begin_task([(x, y)])
        for _ in range(4):
            optimizer.zero_grad()
            with projector.task(task):
                loss = torch.nn.functional.cross_entropy(output := model(x), y)
                (loss + projector.penalty(x, output)).backward()
            optimizer.step()
        projector.end_task([(x, y)])
        projector.remember([(x, y)])
    theirs = names["learner"].projector.export(2)
    torch.testing.assert_close(theirs(x), projector.export(2)(x), rtol=1e-3, atol=1e-3)


def test_the_lightning_example_forgets_nothing(run):
    names = run(block("docs/loops.md", "lightning.Trainer"))
    network = names["learner"].network.cpu()
    for x, y in (each.tensors for each in names["tasks"]):
        assert torch.equal(network(x).argmax(1), y)


@pytest.fixture
def guide(empty_folder, monkeypatch):
    """The files of the tutorial and of the page on new methods, each under its own name."""
    monkeypatch.syspath_prepend(Path.cwd())
    for code in [*blocks("docs/new-method.md", "python"), *blocks("docs/tutorial.md", "python")]:
        Path(code.partition("\n")[0].removeprefix("# ")).write_text(code, "utf-8")
    yield runpy.run_path
    for name in ("anchor", "partial", "ridge"):
        sys.modules.pop(name, None)


def test_the_tutorials_programs_show_what_it_says(guide):
    naive, gpm = guide("forgetting.py")["scores"].values()
    assert gpm.acc > max(95, naive.acc + 5)
    assert naive.bwt < -5 < -1 < gpm.bwt
    assert next(Path("runs/tutorial/gpm").glob("events.*")).stat().st_size > 100


def test_the_tutorials_method_passes_its_check_and_lets_a_tenth_through(guide):
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    projector = Projector(model, guide("check_partial.py")["Partial"])
    projector.remember([torch.tensor([[1.0, 0]])])
    projector.attach(optimizer)
    before = model.weight.detach().clone()
    projector.step(optimizer, model(torch.ones(2)).sum())
    assert (before - model.weight)[0].tolist() == pytest.approx([0.1, 1], abs=1e-6)


def test_ncl_passes_its_check_and_steps_along_the_natural_gradient(guide):
    ncl = guide("ncl.py")["NCL"](alpha=0.5, pull=0.1)
    check_method(ncl)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False), torch.nn.Linear(4, 1)).double()
    old, change, read = torch.randn(9, 3).double(), torch.randn(4, 3).double(), model[1].weight.data
    projector, optimizer = Projector(model, ncl), torch.optim.SGD(model[0].parameters(), lr=1)
    projector.remember([old])
    projector.attach(optimizer)
    a, g = (len(rows.T) * rows.T @ rows / rows.square().sum() for rows in (old, read))
    left, right = (0.5 * torch.linalg.inv(each + 0.5 * torch.eye(len(each))) for each in (g, a))
    start, moved = model[0].weight.detach().clone(), torch.zeros_like(change)
    for _ in range(2):
        optimizer.zero_grad()
        projector.step(optimizer, (model[0].weight * change).sum() + projector.penalty(old, None))
        moved = moved - left @ (change + 0.1 * g @ moved @ a) @ right
    torch.testing.assert_close(model[0].weight - start, moved)


def write_classes(labels):
    for label, number in product(labels, range(8)):
        Path(f"images/{label}").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng([label, number]).integers(256, size=(9, 9, 3), dtype="uint8")
        Image.fromarray(pixels).save(f"images/{label}/{number}.png")


@pytest.fixture
def photos(empty_folder):
    write_classes(range(6))
    Path("photos.yaml").write_text(block("docs/data.md", "folders", "yaml"))


@pytest.mark.filterwarnings("ignore:These layers are full")
def test_a_loaded_run_predicts_and_learns_one_more_task(photos, run, capsys):
    page = "docs/command-line.md"
    _, *words = block(page, "photos", "console").replace("path/to/", "").split()
    assert main([*words, "model.width=2", "train.epochs=1", "--device=cpu"]) == 0
    write_classes([6, 7])
    Image.new("RGB", (20, 10)).save("photo.png")
    names = run(block(page, "load_run").replace("path/to/", ""))
    printed = capsys.readouterr().out.splitlines()
    old, new = (line for line in printed if re.fullmatch(r"\['\d'\]", line))
    assert old in ("['0']", "['1']")
    assert new in ("['6']", "['7']")
    assert names["run"].projector.tasks == 4


@pytest.mark.filterwarnings("ignore:These layers are full")
def test_the_config_for_ones_own_images(photos, runs_here, blank_figures, capsys):
    _, *words = block("docs/data.md", "photos", "console").replace("path/to/", "").split()
    assert main([*words, "--seeds=0", "model.width=2", *QUICK]) == 0
    assert len(runs_here) == 2 * 3
    assert "Images: 33 for training, 9 for validation, 6 for testing." in capsys.readouterr().err
    report = Path("runs/compare/photos/report/table.md").read_text("utf-8")
    assert report.startswith("## photos, 3 tasks")
    assert re.search("Warning for GPM.*: These layers are full", report)


def test_the_guides_classes_do_what_it_says(guide):
    assert guide("use_ridge.py")["plugin"].projector.state_dict()["method"] == "Ridge"
    ridge, anchor = guide("ridge.py")["Ridge"], guide("anchor.py")["Anchor"]
    check_method("trgp", extensions=[anchor])
    check_method(guide("top.py")["Top"], extensions=[guide("gain.py")["Gain"](layer="hidden")])

    model = torch.nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    projector = Projector(model, ridge, threshold=1.0, slack=0.2, extensions=[anchor(weight=2)])
    projector.remember([torch.tensor([[2.0, 0, 0], [0, 1, 0]])])  # energies 0.8 and 0.2
    projector.attach(optimizer)
    before = model.weight.detach().clone()
    projector.step(optimizer, model(torch.ones(3)).sum() + projector.penalty())
    assert (before - model.weight)[0].tolist() == pytest.approx([0.2, 0.5, 1], abs=1e-6)
    assert projector.penalty().item() == pytest.approx(2 * (0.2**2 + 0.5**2 + 1))


@pytest.mark.usefixtures("guide", "runs_here", "blank_figures")
@pytest.mark.parametrize("page", ["tutorial", "new-method", "comparing"])
def test_the_commands_of_a_page(page):
    lines = [line for code in blocks(f"docs/{page}.md", "sh") for line in code.splitlines()]
    commands = [shlex.split(line) for line in lines]
    assert commands
    for _, command, *words in commands:
        brief = ["--seeds=0"] if command == "compare" else []
        assert main([command, *words, *QUICK, "benchmark.first_tasks=2", *brief]) == 0


def test_the_report_on_ones_own_model_is_as_printed(run, capsys):
    run(block("docs/models.md", ".report()"))
    assert [capsys.readouterr().out] == blocks("docs/models.md", "text")


def test_the_example_config(tmp_path):
    text, imported = (block("docs/command-line.md", m, "yaml") for m in ("fc1", "my_models"))
    (tmp_path / "own.yaml").write_text(imported)
    assert Config(**documents.load(str(tmp_path / "own.yaml"))).model.arguments == {"width": 32}
    (tmp_path / "mine.yaml").write_text(text)
    config = Config(**documents.load(str(tmp_path / "mine.yaml")))
    assert config.method.decoupling == SpaceDecoupling(plasticity_epsilon=0.95)


def test_the_api_reference_lists_every_top_level_name():
    listed = re.findall(r"auto\w+:: (\w+)$", (ROOT / "docs/api.rst").read_text(), re.MULTILINE)
    assert set(avalanche_sd.__all__) <= set(listed)


def test_the_maintainers_page_names_only_files_and_classes_that_exist():
    sources = "".join(file.read_text("utf-8") for file in ROOT.glob("avalanche_sd/**/*.py"))
    page = (ROOT / "docs/internals.md").read_text("utf-8")
    paths, classes = (re.findall(f"`({kind})", page) for kind in (r"[\w/]+(?:\.py|/)", r"[A-Z]\w+"))
    assert len(paths) > 10 < len(classes)
    assert all((ROOT / "avalanche_sd" / each).exists() or (ROOT / each).exists() for each in paths)
    assert [name for name in classes if f"class {name}" not in sources] == []


def test_the_generated_pages_are_current():
    for name, text in pages().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "run python -m docs.generate"


def test_the_listed_defaults_are_those_that_a_config_gets():
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    listed = dict(re.findall(r"^\| `(\w+\.\w+)` \| `(.*?)` \|", page, re.MULTILINE))
    config = Config(
        benchmark={"name": "cifar100", "tasks": 10},
        model={"name": "reduced-resnet18"},
        train={"epochs": 1, "lr": 0.1},
        method={"name": "naive"},
    )
    values = documents.flatten(config.model_dump(mode="json"))
    shared = listed.keys() & values.keys()
    assert {"model.batch_statistics", "train.min_lr", "classifier.drift_ridge"} <= shared
    for key in shared:
        assert listed[key] == json.dumps(values[key]).strip('"'), key


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub("['.]", "", title.lower().replace(" ", "-")) for title in titles
            ]
