"""Each baseline that is offered does something, with one head and with many."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from avalanche.models import MTSimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import LwFPlugin

from avalanche_sd.cli import main
from avalanche_sd.experiments.config.method_configs import BASELINES
from avalanche_sd.experiments.running import baselines
from tests.support.data_copies import write_cifar_pickles
from tests.support.runs import QUICK, results_in
from tests.support.scenarios import blobs, split
from tests.support.training import build, relative_change

OTHERS = [name for name in BASELINES if name not in ("naive", "icarl")]  # which has its own file


@cache
def trained(method, many_heads, whole=False):
    with TemporaryDirectory() as folder:
        words = ["run", f"digits/{method}", "--out", folder, "--device=cpu"]
        if many_heads:
            data = write_cifar_pickles(Path(folder, "data"))
            words[1] = f"cifar100-10-short/{method}"
            words += [*QUICK, "model.name=reduced-resnet18", "model.width=2", "--data", str(data)]
            words += ["train.epochs=3", *["method.ewc_lambda=1"] * (method == "ewc")]
        elif not whole:  # a fifth of the steps, at a rate at which Naive still forgets
            words += ["train.epochs=1", "train.lr=0.25"]
        assert main(words) == 0
        return torch.load(f"{folder}/checkpoint.pt")["model"], results_in(folder)


@pytest.mark.parametrize("many_heads", [False, True])
@pytest.mark.parametrize("method", OTHERS)
def test_a_baseline_ends_with_other_weights_than_naive(method, many_heads):
    (weights, results), (naive, naive_results) = (trained(m, many_heads) for m in (method, "naive"))
    first = "conv1.weight" if many_heads else "fc1.weight"
    assert relative_change(weights[first], naive[first]) > 1e-4
    assert results["accuracy_matrix"][0] == naive_results["accuracy_matrix"][0]
    assert results["stores_old_data"] == (method in ("replay", "agem", "gem", "der", "cumulative"))


@pytest.mark.parametrize("method", OTHERS)
def test_a_baseline_forgets_less_than_naive(method):
    whole = (True,) if method == "ewc" else ()  # in a short run its gain is lost in the noise
    own, naive = (trained(each, False, *whole)[1]["bwt"] for each in (method, "naive"))
    assert own > naive + 2


def test_lwf_with_one_head_has_avalanches_loss_at_one_pass_a_step():
    tasks, outcomes = split(blobs()).train_stream, []
    for kind in (baselines.LwF, LwFPlugin):
        torch.manual_seed(0)
        model, passes = MTSimpleMLP(12, 8), []
        model.features[2].p = 0.0  # a second pass would draw another dropout mask
        model.features.register_forward_pre_hook(
            lambda *_, passes=passes: passes.append(torch.is_grad_enabled())
        )
        build(Naive, model, plugins=[kind(alpha=3)], train_epochs=2).train(tasks)
        outcomes.append((model.state_dict(), sum(passes)))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0])
    assert [passes for _, passes in outcomes] == [6, 10]


def test_gem_without_its_solver_names_the_extra(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(baselines, "find_spec", lambda name: None)
    assert main(["run", "digits/gem", "--out", str(tmp_path)]) == 2
    assert "avalanche-sd[gem]" in capsys.readouterr().err


#: The digits network is 256-100-100-10 without biases, in float32. An image has 256 pixels.
WEIGHTS, IMAGE = 4 * (25_600 + 10_000 + 1000), 4 * 256


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("naive", 0),
        ("lwf", WEIGHTS),
        ("mas", 2 * WEIGHTS),
        ("ewc", 2 * 5 * WEIGHTS),  # the weights and their importances, for each of five tasks
        ("replay", 1000 * IMAGE),
        ("agem", 5 * 100 * IMAGE),
        ("gem", 5 * 100 * IMAGE),
        ("der", 1000 * (IMAGE + 4 * 10)),  # with ten logits each
        ("cumulative", 5 * (1797 - 360 - 144) * IMAGE),  # all images but test and validation data
    ],
)
def test_the_size_of_a_baselines_state(method, expected):
    assert trained(method, False)[1]["state_bytes"] == expected


def test_forward_transfer_is_recorded_only_where_the_model_can_predict_for_a_later_task():
    assert trained("naive", False)[1]["fwt"] is not None
    assert trained("naive", True)[1]["fwt"] is None
