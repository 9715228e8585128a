"""``examples/gpm_sd_lab.py`` follows the rule of the script from the lab of SD's authors."""

import runpy

import numpy as np
import pytest
import torch
from hypothesis import given
from torch import nn

from avalanche_sd import InputError, Projector, check_method
from avalanche_sd.cli import main
from avalanche_sd.methods import Covariance, GPMMethod, Position
from tests.support import ROOT
from tests.support.algebra import assert_same_space, decaying_rows, onto, randn, removed_by, seeds
from tests.support.runs import QUICK, results_in
from tests.support.training import step_for

FILE = ROOT / "examples/gpm_sd_lab.py"
LabGPMSD = runpy.run_path(str(FILE))["LabGPMSD"]
SETTINGS = {"threshold": 0.97, "threshold_step": 0.003}


def memories(method, tasks):
    memory = method.empty(tasks[0].shape[1])
    for task, rows in enumerate(tasks):
        memory = method.remember(memory, Covariance.of(rows), Position("layer", task))
        yield memory


def related_tasks(count=4, size=40):
    common = decaying_rows(200, size, 0.85)
    return [common + 0.02 * randn(200, size) @ randn(size, size) for _ in range(count)]


def test_it_gives_the_scripts_own_bases(real_data):
    if not (file := real_data / "sd-lab-script.npz").exists():
        pytest.skip("the folder has no record of the script's bases")
    record = {key: torch.tensor(value).double() for key, value in np.load(file).items()}
    tasks = [(x := rows / 64 - 2) - 0.9 * x.mean(1, keepdim=True) for rows in record["rows"]]
    for task, memory in enumerate(memories(LabGPMSD(**SETTINGS), tasks)):
        assert_same_space(memory["basis"], record[f"M{task}"], atol=1e-5)
        if task:
            # The cuts fall among equal singular values, so each may take one other direction.
            # I has one cut, and all that is protected has those of the union and of R.
            for names, cuts in (("I", 1), ("IR", 2)):
                ours = torch.cat([memory[name] for name in names], 1)
                theirs = torch.cat([record[f"{name}{task}"] for name in names], 1)
                assert abs(ours.shape[1] - theirs.shape[1]) <= 1
                shared = float((ours.T @ theirs).square().sum())
                assert shared > min(ours.shape[1], theirs.shape[1]) - cuts - 0.3
            memory["I"] = record[f"I{task}"]  # so that those choices do not add up over the tasks


@given(seeds)
def test_the_third_task_on_has_the_scripts_slacks_and_the_second_has_gpm(seed):
    torch.manual_seed(seed)
    tasks, method = related_tasks(), LabGPMSD(**SETTINGS)
    plain = list(memories(GPMMethod(**SETTINGS), tasks))
    for task, memory in enumerate(memories(method, tasks)):
        assert torch.equal(memory["basis"], plain[task]["basis"])
        decay = 0.9 ** (task + 1)
        expected = (1 - 5e-5 * decay) * onto(memory["I"]) + (1 - 1e-6 * decay) * onto(memory["R"])
        expected = expected if task else onto(memory["basis"])
        torch.testing.assert_close(
            removed_by(method.constrain(memory)), expected, atol=1e-9, rtol=0
        )
    assert memory["I"].numel()
    assert memory["R"].numel()


@pytest.mark.parametrize(("earlier", "joins"), [(0, True), (2, False)])
def test_only_the_first_d_columns_join_the_union_from_the_third_task_on(earlier, joins):
    # The union's four columns already fill the stack. Its weakest is the one that the cut drops.
    axes, method = torch.eye(4).double(), LabGPMSD(threshold=1.0)
    union = axes[:, [1, 1, 1, 2]] * torch.tensor([1, 1, 1, 0.5])
    memory = method.empty(4) | {"basis": axes[:, :1], "union": union, "tasks": earlier}
    union = method.remember(memory, Covariance.of(axes[3:]), Position("layer", 2))["union"]
    assert bool(union[3].norm() > 0.5) == joins


def test_a_plain_layer_keeps_gpm():
    model = nn.Sequential(nn.Linear(40, 40, bias=False), nn.Linear(40, 3, bias=False)).double()
    lab, gpm = Projector(model, LabGPMSD(plain=["0"])), Projector(model, "gpm")
    for rows in related_tasks():
        lab.remember([rows]), gpm.remember([rows])
    assert torch.equal(lab.basis("0"), gpm.basis("0"))
    steps = step_for(lab, {name: torch.ones_like(each) for name, each in model.named_parameters()})
    leaks = [(steps[f"{name}.weight"] @ lab.basis(name)).norm() for name in "01"]
    assert leaks[0] < 1e-10 < 1e-7 < leaks[1]
    with pytest.raises(InputError, match="no layer is named 'conv1'"):
        Projector(model, LabGPMSD(plain=["conv1"]))


def test_it_conforms_and_runs_from_the_command_line(empty_folder):
    check_method(LabGPMSD())
    own = [f"method.name={FILE}:LabGPMSD", "method.plain=fc1"]
    assert main(["run", "digits/gpm", *own, *QUICK, "--out=run"]) == 0
    layers = results_in("run")["dimensions"][-1]
    assert ["R_hat" in layers[name] for name in ("fc1", "fc2")] == [False, True]
