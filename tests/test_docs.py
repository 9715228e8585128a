"""The manual's examples run as they are printed, and its links and key tables are true."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

from avalanche_sd import Projector, SpaceDecoupling, check_method
from avalanche_sd.cli import main
from avalanche_sd.engine.extension import HOOKS
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.method_configs import BASELINES
from avalanche_sd.experiments.config.presets import presets
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.methods import METHODS, Context, Step, Task
from avalanche_sd.methods.registry import EXTENSIONS
from helpers import QUICK, ROOT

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
    names = run(code)
    metrics = names["strategy"].evaluator.get_last_metrics()
    accuracies = [value for key, value in metrics.items() if key.startswith("Top1_Acc_Exp")]
    assert len(accuracies) == 5
    assert min(accuracies) > 0.8


def test_the_examples_of_the_python_interface(run, capsys):
    markers = ["Replay(", "threshold=1.0", "AccuracyMatrix()", "load_checkpoint("]
    with_replay, plain_loop, with_metrics, resuming = (block("docs/python.md", m) for m in markers)
    assert run(with_replay)["plugin"].projector.dimensions()["fc1"]["R_hat"] > 0
    run(plain_loop)
    assert capsys.readouterr().out.endswith("[True, True, True]\n")
    assert run(with_metrics)["accuracy"].acc > 90
    assert [run(resuming)["done"] for _ in range(2)] == [0, 3]


@pytest.mark.parametrize("extensions", [[], list(EXTENSIONS)])
@pytest.mark.parametrize("method", METHODS)
def test_the_whole_loop_is_right_for_every_method(method, extensions, run):
    code = block("docs/python.md", "begin_task")
    code = code.replace("Projector(model,", f"Projector(model, extensions={extensions},")
    if method != "trgp":
        code = code.replace('"trgp", trust=0.1', repr(method))
    names = run(code)
    ((x, y),) = names["tasks"][1]
    assert names["projector"].state_dict()["method"] == method
    assert (names["second_task"](x).argmax(1) == y).float().mean() >= 0.75
    assert bool(names["projector"].trust_regions()) == (method == "trgp")


@pytest.fixture
def guide(empty_folder, monkeypatch):
    """The files of the page on new methods, each saved under the name in its first line."""
    monkeypatch.syspath_prepend(Path.cwd())
    for code in blocks("docs/new-method.md", "python"):
        Path(code.partition("\n")[0].removeprefix("# ")).write_text(code, "utf-8")
    yield runpy.run_path
    sys.modules.pop("half", None)


def test_the_guides_classes_do_what_it_says(guide):
    assert guide("use_half.py")["plugin"].projector.state_dict()["method"] == "Half"
    ridge, anchor = guide("ridge.py")["Ridge"], guide("anchor.py")["Anchor"]
    check_method(ridge, extensions=[anchor])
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


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/new-method.md", "docs/methods.md"])
def test_the_commands_for_methods_and_extensions(page, guide):
    commands = [shlex.split(line) for code in blocks(page, "sh") for line in code.splitlines()]
    assert commands
    for _, command, *words in commands:
        brief = ["--seeds=0"] if command == "compare" else []
        assert main([command, *words, *QUICK, "benchmark.first_tasks=2", *brief]) == 0


def test_the_guide_names_every_hook_and_member():
    page = (ROOT / "docs/new-method.md").read_text("utf-8")
    names = set(HOOKS)
    for kind in (Context, Task, Step):
        names |= {*dir(kind), *kind.__dataclass_fields__}
    internal = {"state", "runner", "data", "added", "trainer"}
    public = [name for name in names - internal if not name.startswith("_")]
    assert [name for name in public if not re.search(rf"`{name}[`(]", page)] == []


def test_the_examples_for_ones_own_model(run, capsys):
    report, registration = (block("docs/models.md", m) for m in (".report()", "register_layer("))
    run(report)
    assert [capsys.readouterr().out] == blocks("docs/models.md", "text")
    assert run(registration)["projector"].basis("").shape == (64, 10)


def test_the_example_config(tmp_path):
    text, imported = (block("docs/command-line.md", m, "yaml") for m in ("fc1", "my_models"))
    (tmp_path / "own.yaml").write_text(imported)
    assert Config(**documents.load(str(tmp_path / "own.yaml"))).model.arguments == {"width": 32}
    (tmp_path / "mine.yaml").write_text(text)
    config = Config(**documents.load(str(tmp_path / "mine.yaml")))
    assert config.method.decoupling == SpaceDecoupling(plasticity_epsilon=0.95)


def test_every_key_is_documented():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    keys = {
        key
        for kind in (SpaceDecoupling, *METHODS.values(), *EXTENSIONS.values(), *BASELINES.values())
        for key in kind.model_fields
    } - {"name"}
    for name in presets():
        flat = documents.flatten(Config(**documents.load(name)).model_dump())
        keys |= {".".join(key.split(".")[:2]) for key in flat if not key.startswith("method.")}
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [title.lower().replace(" ", "-").replace("'", "") for title in titles]
