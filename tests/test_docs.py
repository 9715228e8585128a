"""The manual's examples run as they are printed, and its links and key tables are true."""

import json
import re

import pytest
import torch

from avalanche_sd import Projector, SpaceDecoupling
from avalanche_sd.cli import main
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.method_configs import BASELINES
from avalanche_sd.experiments.config.presets import presets
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.methods import METHODS
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


def test_the_readme_example_learns_every_task_in_ten_lines(run):
    (code,) = blocks("README.md", "python")
    names = run(code)
    metrics = names["strategy"].evaluator.get_last_metrics()
    accuracies = [value for key, value in metrics.items() if key.startswith("Top1_Acc_Exp")]
    assert len(accuracies) == 5
    assert min(accuracies) > 0.8
    assert len([line for line in code.splitlines() if line]) <= 10


def test_the_examples_of_the_python_interface(run, capsys):
    with_replay, plain_loop, _, with_metrics, resuming = blocks("docs/python.md", "python")
    assert run(with_replay)["plugin"].projector.dimensions()["fc1"]["R_hat"] > 0
    run(plain_loop)
    assert capsys.readouterr().out.endswith("[True, True, True]\n")
    assert run(with_metrics)["accuracy"].acc > 90
    assert [run(resuming)["done"] for _ in range(2)] == [0, 3]


@pytest.mark.parametrize("method", METHODS)
def test_the_whole_loop_is_right_for_every_method(method, run):
    code = blocks("docs/python.md", "python")[2]
    if method != "trgp":
        code = code.replace('"trgp", trust=0.1', repr(method))
    names = run(code)
    ((x, y),) = names["tasks"][1]
    assert names["projector"].state_dict()["method"] == method
    assert (names["second_task"](x).argmax(1) == y).float().mean() >= 0.75
    assert bool(names["projector"].trust_regions()) == (method == "trgp")


def test_the_guide_adds_a_method_in_one_file(run, monkeypatch, tmp_path):
    (code,), (command,) = blocks("docs/new-method.md", "python"), blocks("docs/new-method.md", "sh")
    monkeypatch.setitem(METHODS, "ridge", run(code)["Ridge"])

    model = torch.nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    projector = Projector(model, "ridge", threshold=1.0, slack=0.2)
    projector.remember([torch.tensor([[2.0, 0, 0], [0, 1, 0]])])  # energies 0.8 and 0.2
    projector.attach(optimizer)
    before = model.weight.detach().clone()
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    assert (before - model.weight)[0].tolist() == pytest.approx([0.2, 0.5, 1], abs=1e-6)

    assert main([*command.split()[1:], "--out=run"]) == 0
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["method"] == "ridge-sd"
    assert results["acc"] > 90


def test_the_examples_for_ones_own_model(run, capsys):
    report, registration = blocks("docs/models.md", "python")
    run(report)
    assert [capsys.readouterr().out] == blocks("docs/models.md", "text")
    assert run(registration)["projector"].basis("").shape == (64, 10)


def test_the_example_config(tmp_path):
    text, imported = blocks("docs/command-line.md", "yaml")
    (tmp_path / "own.yaml").write_text(imported)
    assert Config(**documents.load(str(tmp_path / "own.yaml"))).model.arguments == {"width": 32}
    (tmp_path / "mine.yaml").write_text(text)
    config = Config(**documents.load(str(tmp_path / "mine.yaml")))
    assert config.method.decoupling == SpaceDecoupling(plasticity_epsilon=0.95)


def test_every_key_is_documented():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    keys = {
        key
        for kind in (SpaceDecoupling, *METHODS.values(), *BASELINES.values())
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
            assert anchor in [title.lower().replace(" ", "-") for title in titles]
