"""Space Decoupling's default follows the overlap of the tasks, which it also reports."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from avalanche_sd import InputError, Projector, SpaceDecoupling
from avalanche_sd.cli import main
from avalanche_sd.experiments.config import documents, yaml_text
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.reports.benchmarks import benchmarks_in
from avalanche_sd.experiments.reports.figures import figures_of
from avalanche_sd.methods import METHODS
from tests.support import ROOT
from tests.support.runs import QUICK, curves_in, results_in

SIZE = 40
AXES = torch.eye(SIZE)
RELEASED_RUN = ROOT / "tests/stored/format-1/run"


def remembering(tasks, method="gpm", decoupling=None, **settings):
    layer, decoupling = nn.Linear(SIZE, 2, bias=False), decoupling or SpaceDecoupling()
    projector = Projector(layer, method, decoupling=decoupling, **settings)
    for rows in tasks:
        projector.remember([rows])
    return projector


def turned(cosines):
    """Return the first axes, each turned towards an axis of its own to the given cosine."""
    cosines, count = torch.tensor(cosines)[:, None], len(cosines)
    return cosines * AXES[:count] + (1 - cosines**2).sqrt() * AXES[count : 2 * count]


@pytest.mark.parametrize("method", METHODS)
def test_the_overlap_is_that_of_the_planted_angles(method):
    settings = {"distillation": 0} if method == "adns" else {}
    assert remembering([AXES[:3]], method, **settings).overlaps() == {}
    projector = remembering([AXES[:3], turned([1.0, 0.8, 0.6])], method, **settings)
    expected = {"largest_cosine": 1, "median_cosine": 0.8, "smallest_cosine": 0.6}
    expected |= {"energy": (1 + 0.64 + 0.36) / 3, "tolerance": 0.999}
    assert projector.overlaps()[""] == pytest.approx(expected, abs=1e-6)
    assert projector.dimensions()[""]["I"] == 1


@pytest.mark.parametrize(("min_cosine", "shared"), [(None, 2), (0.999, 0), (0.9, 3)])
def test_a_direction_is_shared_if_it_is_as_near_as_the_tasks_own_inputs(min_cosine, shared):
    # The last row is left out of the task's space, and has 4% of its energy.
    second = torch.cat([turned([0.995, 0.985, 0.97]), math.sqrt(3 / 24) * AXES[-1:]])
    decoupling = SpaceDecoupling(min_cosine=min_cosine)
    projector = remembering([AXES[:3], second], decoupling=decoupling, threshold=0.95)
    assert projector.overlaps()[""]["tolerance"] == pytest.approx(min_cosine or math.sqrt(0.96))
    assert projector.dimensions()[""]["I"] == shared


@pytest.mark.parametrize(
    ("settings", "cosine", "kept"),
    [({}, 0.0, 22), ({}, 0.5, 17), ({"min_cosine": 0.999}, 0.5, 2), ({"split": False}, 0.5, 2)],
)
def test_r_is_cut_as_far_as_the_new_task_uses_the_old_directions(settings, cosine, kept):
    # Two directions have nearly all the energy, so R's ε alone would cut the other twenty.
    first = torch.cat([100 * AXES[:1], AXES[1:21]])
    second = cosine * AXES[:1] + math.sqrt(1 - cosine**2) * AXES[-1:]
    decoupling = SpaceDecoupling(**settings)
    projector = remembering([first, second], decoupling=decoupling, threshold=1.0)
    assert projector.dimensions()[""] == pytest.approx(
        {"S": 22, "I": 0, "I_hat": 0, "R": 22, "R_hat": kept, "free": 1 - kept / SIZE}
    )
    loaded = remembering([], decoupling=decoupling, threshold=1.0)
    loaded.load_state_dict(projector.state_dict())
    assert loaded.dimensions() == projector.dimensions()
    assert loaded.overlaps() == projector.overlaps()


def test_a_head_that_the_last_task_did_not_use_has_no_overlap():
    model = nn.ModuleDict({name: nn.Linear(SIZE, SIZE) for name in ("body", "first", "second")})
    projector = Projector(model, decoupling=SpaceDecoupling())
    for head, expected in [("first", []), ("first", ["body", "first"]), ("second", ["body"])]:
        projector.remember([AXES[:3]], forward=lambda x, head=head: model[head](model["body"](x)))
        assert list(projector.overlaps()) == expected


@pytest.mark.parametrize("damage", [{"energy": 2.0}, {"energy": math.nan}, {"other": 1}])
def test_a_damaged_overlap_is_refused(damage):
    projector = remembering([AXES[:3], AXES[2:5]])
    state = projector.state_dict()
    state["layers"][""][0]["task_overlap"] |= damage
    with pytest.raises(InputError, match="damaged"):
        projector.load_state_dict(state)


@pytest.mark.parametrize("decoupling", ["true", "{accumulate: true}"])
def test_a_released_config_that_does_not_name_the_tolerance_keeps_it(decoupling):
    def load(*overrides):
        words = [f"method.decoupling={decoupling}", *overrides]
        return Config(**documents.load("digits/gpm", words))

    released, pinned, new = load("version=1"), load("method.decoupling.min_cosine=0.999"), load()
    assert released == pinned == Config(**released.model_dump(mode="json"))
    assert new.method.decoupling.min_cosine is None
    assert new == Config(**new.model_dump(mode="json"))


@pytest.mark.usefixtures("empty_folder")
def test_the_two_tolerances_get_two_folders():
    words = ["run", "digits/gpm-sd", *QUICK, "benchmark.first_tasks=1"]
    assert main(words) == main([*words, "method.decoupling.min_cosine=0.999"]) == 0
    assert len(list(Path("runs").rglob("results.json"))) == 2


@pytest.mark.usefixtures("empty_folder")
@pytest.mark.parametrize("is_spelled_out", [True, False])
def test_a_released_run_is_not_taken_for_one_of_the_new_default(is_spelled_out, capsys):
    old = shutil.copytree(RELEASED_RUN, Path("old"))
    results = results_in(old)
    if not is_spelled_out:
        del results["config"]["method"]["decoupling"]["min_cosine"]
        (old / "results.json").write_text(json.dumps(results))
        (old / "run.yaml").write_text(yaml_text.dump(results["config"]))
    words = ["run", "old/run.yaml", "--device=cpu", "--out=old"]
    assert main(words) == 0
    assert main([*words, "method.decoupling.min_cosine=null"]) == 2
    assert "min_cosine (0.999 there, null here)" in capsys.readouterr().err

    overrides = ["seed=1", "method.decoupling.min_cosine=null"]
    new = Config(**documents.load("old/run.yaml", overrides)).model_dump(mode="json")
    Path("new.json").write_text(json.dumps(results | {"config": new}))
    (benchmark,) = benchmarks_in([old / "results.json", Path("new.json")])
    assert sorted(group.label for group in benchmark.groups) == [
        "GPM+SD (decoupling.min_cosine=0.999)",
        "GPM+SD (decoupling.min_cosine=null)",
    ]


def test_the_overlap_reaches_tensorboard_and_the_report(tmp_path):
    assert main(["run", "digits/gpm-sd", *QUICK, "--out", str(tmp_path)]) == 0
    first, *later = results_in(tmp_path)["overlaps"]
    assert first == {}
    # Permuted images share little, and the features that they lead to share much more.
    assert later[0]["fc1"]["energy"] < 0.3 < later[0]["fc3"]["energy"]
    (benchmark,) = benchmarks_in([tmp_path / "results.json"])
    panels, curves = dict(figures_of(benchmark))["overlap"].axes, curves_in(tmp_path)
    for axes, key in zip(panels, ["largest_cosine", "median_cosine", "energy"], strict=True):
        for line, layer in zip(axes.lines, ["fc1", "fc2", "fc3"], strict=True):
            expected = [pytest.approx(task[layer][key]) for task in later]
            assert curves[f"overlap_{key}/{layer}"] == list(enumerate(expected, start=2))
            assert line.get_ydata()[1:].tolist() == expected
