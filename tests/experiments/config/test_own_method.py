"""A method or an extension in the user's own file works wherever the shipped ones do."""

import csv
import json
import sys
from pathlib import Path

import pytest
import torch

from avalanche_sd import InputError, load_run
from avalanche_sd.cli import main
from avalanche_sd.experiments.comparing.plan import Request, plan
from avalanche_sd.experiments.config import documents, imports
from avalanche_sd.experiments.config.user_methods import build_method, resolve_config
from avalanche_sd.streams import permuted_digits
from tests.support.own_parts import edit, forget_modules_in
from tests.support.runs import QUICK, SMALL, assert_same_run, interrupt, results_in

BRIEF = [*QUICK, "train.batch_size=256", "model.hidden=[32,32]"]
HALF = """
from avalanche_sd.methods import Constraint, GPMMethod

class Half(GPMMethod):
    strength: float = 0.5

    def constrain(self, memory):
        basis = memory["basis"]
        return Constraint(basis, basis.new_full((basis.shape[1],), self.strength))
"""
OTHERS = """
from avalanche_sd.methods import *

class Twin(TRGPMethod): pass
class NullTwin(AdamNSCLMethod): pass
class DistilledTwin(AdNSMethod): pass
class Clash(GPMMethod):
    code: int = 0

class Loose(GPMMethod):
    threshold: float = 0.5
class GPM(GPMMethod): pass

class WarmUp(Extension):
    def penalty(self, step):
        step.cache["steps"] = step.cache.get("steps", 0) + 1
        return 1e-3 * step.cache["steps"] * step.output.square().mean()

class Decay(Extension):
    weight: float = 0.1
    resumes_within_a_task = True

    def penalty(self, step):
        own = step.parameters()
        terms = [(own[k] - v).square().sum() for k, v in step.stored.items()]
        return self.weight * sum(terms) if terms else None

    def remember(self, task):
        return {k: v for k, v in task.parameters().items() if k not in task.added_names()}

    def report(self, context):
        return {"anchored": sorted(context.stored)}
"""


@pytest.fixture(autouse=True)
def _own_files(empty_folder, blank_figures):
    Path("half.py").write_text(HALF)
    Path("others.py").write_text(OTHERS)


def run(*words):
    return main(["run", *words, "--device=cpu"])


def config_of(preset, *overrides):
    return resolve_config(documents.load(preset, overrides))


def planned(methods, *grid, benchmark="digits"):
    return plan(Request(benchmark, methods.split(","), ["0"], grid, []))


def checkpoint_in(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def rows_of(folder):
    (table,) = Path(folder, "report").glob("*.csv")
    return list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize(
    ("name", "twin", "sd"),
    [("trgp", "Twin", "-sd"), ("adam-nscl", "NullTwin", "-sd"), ("adns", "DistilledTwin", "")],
)
def test_an_empty_subclass_gives_exactly_its_parents_results(name, twin, sd):
    assert run(f"digits/{name}{sd}", *BRIEF, "--out=a") == 0
    assert run(f"digits/{name}{sd}", *BRIEF, f"method.name=others.py:{twin}", "--out=b") == 0
    first, second = checkpoint_in("a"), checkpoint_in("b")
    assert results_in("b")["method"] == second["projector"]["method"] == twin + sd
    assert first["accuracy_matrix"] == second["accuracy_matrix"]
    torch.testing.assert_close(first["model"], second["model"], atol=0, rtol=0)
    for key in ("layers", "scalings"):
        torch.testing.assert_close(*(c["projector"][key] for c in (first, second)), atol=0, rtol=0)
    if name == "trgp":
        assert second["projector"]["scalings"][2]["fc2"][0].abs().max() > 1e-3


GPMS_KEYS = "threshold threshold_step softness"
NULL_SPACE_KEYS = "ratio floor frobenius_gain norm_penalty average_batches"
ADNS_KEYS = "last_ratio tasks shared_rank distillation temperature head_epochs head_lr store_logits"
#: What the release c9dc75d stored for a subclass, beside the keys that every method has.
RELEASED_KEYS = {
    "GPM": GPMS_KEYS,
    "SGP": f"{GPMS_KEYS} alpha",
    "TRGP": f"{GPMS_KEYS} trust trusted_tasks",
    "InfLoRA": f"{GPMS_KEYS} rising adapter_rank adapt adapt_query",
    "AdamNSCL": NULL_SPACE_KEYS,
    "AdNS": f"{NULL_SPACE_KEYS} {ADNS_KEYS}",
}


@pytest.mark.parametrize("parent", RELEASED_KEYS)
def test_a_subclass_has_the_config_that_a_released_run_folder_holds(parent):
    """Any further key would make its stored runs count as another experiment."""
    Path("mine.py").write_text(f"{OTHERS}\nclass Mine({parent}Method): pass")
    settings = config_of("digits/naive", "method.name=mine.py:Mine").method.own_settings()
    assert set(settings) == {*f"samples include exclude hold_norms {RELEASED_KEYS[parent]}".split()}


def test_a_newer_setting_reaches_a_subclass_whatever_its_default():
    Path("mine.py").write_text(f"{OTHERS}\nclass Mine(GPMMethod): two_sided: bool = True")
    for name, value in (("GPM", True), ("Mine", False)):
        overrides = f"method.name=mine.py:{name}", "method.softness=1", f"method.two_sided={value}"
        assert build_method(config_of("digits/gpm", *overrides).method).two_sided is value


def test_its_field_is_a_key_that_acts():
    words = ["digits/gpm", *BRIEF, "method.name=half.py:Half"]
    for strength in (0, 1):
        assert run(*words, f"method.strength={strength}", f"--out={strength}") == 0
    for name in ("naive", "gpm"):
        assert run(f"digits/{name}", *BRIEF, f"--out={name}") == 0
    for own, shipped in [("0", "naive"), ("1", "gpm")]:
        torch.testing.assert_close(checkpoint_in(own)["model"], checkpoint_in(shipped)["model"])


def test_it_keeps_the_presets_settings_that_its_class_has_in_any_order():
    words = ["method.strength=0.9", "method.name=half:Half"]
    preset = config_of("cifar100-10/trgp-sd").method
    for overrides in (words, words[::-1]):
        method = config_of("cifar100-10/trgp-sd", *overrides).method
        assert (method.threshold, method.threshold_step) == (
            preset.threshold,
            preset.threshold_step,
        )
        assert (method.strength, method.decoupling) == (0.9, preset.decoupling)
        assert "trust" not in dict(method)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method.strenght=1", "method.strenght: unknown key. Did you mean 'strength'?"),
        ("method.strength=high", "method.strength: should be a valid number"),
        ("method.strength=true", "method.strength: should be a number"),
        ("method.strength=.nan", "method.strength: should be a finite number"),
        ("method.threshold=2", "method.threshold: should be less than or equal to 1"),
        ("method.decoupling.min_cosin=1", "Did you mean 'min_cosine'?"),
        ("method.name=half.py:Hlaf", "cannot import half.py:Hlaf"),
        ("method.name=others.py:Method", "does not define remember"),
        ("method.name=others.py:Decay", "Write method.extensions=others.py:Decay"),
        ("method.name=half.py:Half-sd", "set method.decoupling=true"),
        ("method.name=others.py:Clash", "has a field 'code'"),
        ("method.extensions=flat-minma", "Did you mean 'flat-minima'?"),
        ("method.extensions.flat-minima.radios=1", "flat-minima.radios: unknown key. Did you"),
        ("method.extensions.flat-minima.radius=-1", "should be greater than or equal to 0"),
        ("method.extensions.flat-minima=3", "should list names, or sections"),
        ("method.extensions=[flat-minima,flat-minima]", "appears twice"),
        ("method.extensions=half.py:Half", "should be a subclass of avalanche_sd.methods.Ext"),
        ("method.extensions=others.py:Decay method.extensions.Decay.wait=1", "mean 'weight'?"),
    ],
)
def test_bad_settings_exit_2_before_anything_is_written(overrides, message, capsys):
    assert run("digits/gpm", "method.name=half.py:Half", *overrides.split(), "--out=out") == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "overrides",
    [
        "method.name=half.py:Half method.decoupling=true",
        "method.name=others.py:Twin method.extensions=others.py:Decay",
        "method.name=trgp method.extensions=[weight-merging] method.decoupling=true",
        "method.extensions=weight-merging,flat-minima train.optimizer=adam train.lr=0.003",
    ],
)
def test_it_resumes_bit_for_bit(overrides, monkeypatch, capsys):
    words = ["digits/gpm", *SMALL, *overrides.split()]
    assert run(*words, "--out=whole") == 0
    interrupt(monkeypatch, 3, 3)
    assert run(*words, "--out=parts") == 130
    assert run(*words, "--out=parts") == 0
    assert "Resuming after epoch 2 of task 3" in capsys.readouterr().err
    assert_same_run("whole", "parts")


def test_a_run_that_is_stopped_in_the_unprojected_phase_repeats_it(monkeypatch):
    words = ["digits/gpm-sd", *SMALL, "method.extensions=weight-merging", "train.schedule=cosine"]
    assert run(*words, "--out=whole") == 0
    assert results_in("whole")["epochs"] == [3, 6, 6]
    interrupt(monkeypatch, 2, 3, occurrence=2)
    assert run(*words, "--out=parts") == 130
    assert run(*words, "--out=parts") == 0
    assert_same_run("whole", "parts")


def test_edited_code_never_gets_the_old_codes_results(capsys):
    Path("helper.py").write_text("FACTOR = 1.0\n")
    source = "from helper import FACTOR\n" + HALF.replace("self.strength", "1.0 * FACTOR")
    Path("half.py").write_text(source)
    words = ["digits/gpm", *BRIEF, "method.name=half.py:Half"]
    assert run(*words) == run(*words, "--out=fixed") == 0
    file = Path("helper.py")
    edit(file, file.read_text() + "# A comment changes nothing,\n'nor a docstring'\n")
    assert run(*words) == 0
    assert len(list(Path("runs").rglob("results.json"))) == 1

    edit(file, file.read_text().replace("1.0", "0.0"))
    assert run(*words) == 0
    old, new = sorted(Path("runs").rglob("results.json"), key=lambda each: each.stat().st_mtime)
    for result, shipped in [(old, "gpm"), (new, "naive")]:
        assert run(f"digits/{shipped}", *BRIEF, f"--out={shipped}") == 0
        torch.testing.assert_close(*(checkpoint_in(f)["model"] for f in (result.parent, shipped)))
    assert run(*words, "--out=fixed") == 2
    assert "before you edited its code" in capsys.readouterr().err
    assert run("fixed/run.yaml") == 2
    assert "edited since this config was written" in capsys.readouterr().err
    assert main(["report", "runs"]) == 0
    assert len({row["Method"] for row in rows_of("runs")}) == 2


def test_the_digest_is_that_of_the_code_that_runs():
    before = config_of("digits/gpm", "method.name=half.py:Half")
    Path("half.py").write_text(HALF.replace("0.5", "0.7"))  # this process keeps the old class
    assert config_of("digits/gpm", "method.name=half.py:Half") == before


def test_two_files_of_one_name_are_two_things():
    for number, folder in enumerate([Path(), Path("v2"), Path("v 3")]):
        folder.mkdir(exist_ok=True)
        (folder / "sibling.py").write_text(f"NUMBER = {number}")
        (folder / "mylib.py").write_text("from sibling import NUMBER as Net")
    paths = ["mylib.py:Net", "v2/mylib.py:Net", "mylib:Net", "v 3/mylib.py:Net", "v2/mylib.py:Net"]
    assert [imports.resolve("model", path) for path in paths] == [0, 1, 0, 2, 1]


def test_a_file_may_have_the_name_of_a_module_that_is_in_use():
    Path("json.py").write_text(HALF)
    assert config_of("digits/gpm", "method.name=json.py:Half").method.strength == 0.5
    assert sys.modules["json"] is json


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8"])
def test_a_file_saved_on_windows_is_the_same_code(encoding):
    before = config_of("digits/gpm", "method.name=half.py:Half")
    Path("half.py").write_text(HALF + "# größer\n", encoding, newline="\r\n")
    forget_modules_in(".")
    assert config_of("digits/gpm", "method.name=half.py:Half") == before


def test_each_extension_and_each_of_its_settings_gets_its_own_folder():
    choices = ["[]", "flat-minima", "weight-merging", "{name: flat-minima, radius: 0.1}"]
    choices += ["others.py:Decay", "{name: 'others.py:Decay', weight: 1}"]
    for choice in choices:
        words = ["benchmark.first_tasks=1", "train.batch_size=512", f"method.extensions={choice}"]
        assert run("digits/gpm", *BRIEF, *words) == 0
    assert main(["report", "runs"]) == 0
    assert {row["Method"]: row["Base"] for row in rows_of("runs")} == {
        "GPM": "",
        "GPM + Decay (Decay.weight=0.1)": "GPM",
        "GPM + Decay (Decay.weight=1.0)": "GPM",
        "GPM + flat-minima (flat-minima.radius=0.05)": "GPM",
        "GPM + flat-minima (flat-minima.radius=0.1)": "GPM",
        "GPM + weight-merging": "GPM",
    }


def test_a_grid_key_goes_to_the_methods_that_have_it():
    runs = planned("ewc,gpm,half.py:Half,half.py:Half-sd", "method.strength=0.5,0.9")
    methods = [(c.method.variant, getattr(c.method, "strength", None)) for c in runs.values()]
    assert methods == [("ewc", None), ("gpm", None)] + [
        (name, strength) for name in ("Half", "Half-sd") for strength in (0.5, 0.9)
    ]
    with pytest.raises(InputError, match=r"method\.strength: unknown key"):
        planned("gpm,others.py:Twin", "method.strength=0.5,0.9")
    runs = planned("ewc,sgp", "method.extensions=[],flat-minima,[flat-minima,weight-merging]")
    assert [len(getattr(c.method, "extensions", ())) for c in runs.values()] == [0, 0, 1, 2]


@pytest.mark.parametrize(("twin", "name"), [("Twin-sd", "trgp-sd"), ("NullTwin", "adam-nscl")])
def test_compare_gives_a_subclass_the_protocol_of_its_parent(twin, name):
    (own,) = planned(f"others.py:{twin}", benchmark="cifar100-10").values()
    settings = build_method(own.method).model_dump(mode="json")  # with those that are implied
    own, shipped = (c.model_dump(mode="json") for c in (own, config_of(f"cifar100-10/{name}")))
    own["method"] = settings | own["method"]
    assert own["method"].pop("code")
    own["method"]["name"] = shipped["method"]["name"]
    assert own == shipped


def test_compare_runs_it_again_after_an_edit(runs_here, capsys):
    Path("v2").mkdir()
    Path("v2/half.py").write_text(HALF.replace("self.strength", "0.0"))
    words = ["compare", "digits", "--methods=gpm,half.py:Half,v2/half.py:Half", "--seeds=0"]
    words += ["--grid=method.strength=1", *BRIEF, "--out=out"]
    assert main(words) == 0
    scores = {row["Method"]: row["ACC"] for row in rows_of("out")}
    assert [label.split()[0] for label in scores] == ["GPM", "Half", "Half"]
    assert sorted(score == scores["GPM"] for score in scores.values()) == [False, True, True]

    edit("v2/half.py", HALF.replace("self.strength", "1.0"))
    assert main(words) == 0
    assert "3, with 2 finished" in capsys.readouterr().err
    assert [row["ACC"] for row in rows_of("out")] == [scores["GPM"]] * 3


def test_loading_and_reporting_need_the_classes_but_import_nothing():
    words = ["method.name=others.py:Twin", "method.extensions=[others.py:Decay,weight-merging]"]
    assert run("digits/trgp-sd", *BRIEF, *words, "--out=out") == 0
    assert results_in("out")["extensions"]["anchored"] == ["fc1.weight", "fc2.weight", "fc3.weight"]
    twin, decay = (imports.resolve("method", f"others.py:{name}") for name in ("Twin", "Decay"))
    source = Path("others.py").read_text()
    Path("others.py").write_text("raise SystemExit('this file was imported')")

    assert main(["report", "out"]) == 0
    with pytest.raises(InputError, match=r"class Twin.*method="):
        load_run("out")
    Path("others.py").write_text(source)
    with pytest.raises(InputError, match=r"class Decay.*extensions="):
        load_run("out", method=twin)
    model, dataset = (
        load_run("out", method=twin, extensions=[decay]),
        permuted_digits().test_stream[1].dataset,
    )
    x, y, _ = dataset.collate_fn(list(dataset))
    reported = results_in("out")["accuracy_matrix"][-1][1]
    assert 100 * (model(x, 1).argmax(1) == y).double().mean() == pytest.approx(reported)


def test_an_extension_that_counts_steps_resumes_from_the_start_of_its_task(monkeypatch, capsys):
    words = ["digits/gpm", *SMALL, "method.extensions=others.py:WarmUp"]
    assert run(*words, "--out=whole") == 0
    interrupt(monkeypatch, 2, 3)
    assert run(*words, "--out=parts") == 130
    assert run(*words, "--out=parts") == 0
    assert "Resuming after task 1" in capsys.readouterr().err
    assert_same_run("whole", "parts")


@pytest.mark.parametrize("first", ["net.py:Gate", "plug.py:Gate"])
def test_a_file_that_another_imports_runs_only_once(first):
    Path("net.py").write_text("class Gate: pass")
    Path("plug.py").write_text("from net import Gate")
    paths = [first, "plug.py:Gate", "net.py:Gate", "net:Gate"]
    assert len({imports.resolve("model", path) for path in paths}) == 1


@pytest.mark.parametrize("edited", ["methods/mine.py", "common/factory.py", "common/numbers_.py"])
def test_the_digest_covers_the_named_file_and_helpers_from_other_folders(edited):
    sources = {
        "methods/mine.py": "import sys; sys.path.append('.')\n"
        "from common.factory import make\nMine = make()\nA = 1",
        "common/factory.py": f"from . import numbers_\n{HALF}\ndef make(): return Half\nA = 1",
        "common/numbers_.py": "A = 1",
    }
    for name, source in sources.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(source)
    before = config_of("digits/gpm", "method.name=methods/mine.py:Mine").method.code
    edit(edited, sources[edited].replace("A = 1", "A = 2"))
    assert config_of("digits/gpm", "method.name=methods/mine.py:Mine").method.code != before


@pytest.mark.slow
def test_a_worker_finds_it_and_takes_no_file_of_the_users_for_a_module_that_avalanche_needs():
    Path("profile.py").write_text("raise SystemExit('the wrong profile')")
    assert main(["compare", "digits", "--methods=half.py:Half", "--seeds=0", *BRIEF]) == 0


def test_an_extensions_key_leaves_the_control_runs_alone():
    grid = [
        "method.extensions=[],flat-minima,others.py:Decay",
        "method.extensions.Decay.weight=1,2",
    ]
    runs = [config.method.extensions for config in planned("gpm", *grid).values()]
    assert [[getattr(each, "weight", each.name) for each in run] for run in runs] == [
        [],
        ["flat-minima"],
        [1],
        [2],
    ]
    with pytest.raises(InputError, match="none of these methods has that extension"):
        planned("gpm", grid[1])


def test_a_default_of_the_users_class_wins_over_the_preset():
    (config,) = planned("others.py:Loose").values()
    assert config.method.threshold == 0.5
    words = ["method.threshold=0.7", "method.name=others.py:Loose"]
    assert config_of("digits/gpm", *words).method.threshold == 0.7


def test_a_class_with_a_shipped_methods_name_gets_its_own_label():
    for name in ("gpm", "others.py:GPM"):
        assert run("digits/gpm", *BRIEF, f"method.name={name}") == 0
    assert main(["report", "runs"]) == 0
    labels = [row["Method"] for row in rows_of("runs")]
    assert labels == ["GPM (method=gpm)", "GPM (method=others.py:GPM)"]
