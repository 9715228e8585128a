"""A prediction does not depend on the rest of its batch, unless the papers' protocol is asked."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import as_taskaware_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from avalanche_sd import (
    GPMSD,
    InputError,
    Projector,
    SpaceDecoupling,
    load_checkpoint,
    load_run,
    save_checkpoint,
)
from avalanche_sd.cli import main
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.reports.groups import settings_of
from avalanche_sd.methods import METHODS
from avalanche_sd.models import AlexNet, ReducedResNet18
from avalanche_sd.models.statistics import TaskNorm
from avalanche_sd.protocol import TrainingProtocol
from avalanche_sd.streams import TensorBatches, split_cifar100
from tests.support import ROOT
from tests.support.data_copies import write_cifar_pickles
from tests.support.runs import results_in
from tests.support.training import (
    EXACT,
    assert_equal_weights,
    build,
    relative_change,
    strategy_named,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:This copy of", "ignore:These layers are full")
STORED = ROOT / "tests/stored"
SMALL = ["model.name=reduced-resnet18", "model.width=2", "benchmark.first_tasks=2"]
SMALL += ["train.epochs=1", "method.threshold=0.5"]
#: Where the release put the run of ``cifar100-10-short/gpm`` with those overrides.
RELEASED_FOLDER = Path("runs/cifar100-10-short/gpm/seed0-f40daf")


def resnet(**options):
    return ReducedResNet18(tasks=3, classes=10, size=32, width=2, **options)


def images(count=16, mean=0.0):
    return torch.randn(count, 3, 32, 32) + mean


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_cifar_pickles(tmp_path_factory.mktemp("data") / "cifar-100-python").parent


@pytest.fixture(scope="module")
def benchmark(data):
    return split_cifar100(10, data=data)


@pytest.mark.parametrize("trained", [0, 2], ids=["fresh", "trained"])
@pytest.mark.parametrize("make", [lambda: AlexNet(tasks=3), resnet], ids=["alexnet", "resnet"])
@torch.no_grad()
def test_an_example_gets_the_same_output_in_any_batch(make, trained):
    model, x, tasks = make(), images(4), torch.tensor([2, 0, 1, 0])
    for task in range(trained):
        model(images(8, mean=task), task)
    model.heads.known_train_tasks_labels = {0, 1}
    model.eval()
    alone = torch.cat([model(x[row, None], task) for row, task in enumerate(tasks.tolist())])
    torch.testing.assert_close(model(x, tasks), alone, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model(x, None), {0: model(x, 0), 1: model(x, 1)})
    torch.testing.assert_close(model.features(x, 2), model.features(x, 1))  # the latest task's


@pytest.mark.parametrize("labels", [1, torch.arange(8) % 2], ids=["one task", "mixed"])
def test_the_statistics_are_those_of_pytorchs_batch_norm(labels):
    model, x = resnet(), images(4)
    plain = copy.deepcopy(model)
    for name, norm in model.named_modules():
        if isinstance(norm, TaskNorm):
            plain.set_submodule(name, nn.BatchNorm2d(norm.num_features, momentum=None))
    for step in range(13):
        for norm in plain.modules() if step == 10 else ():
            norm.momentum = 0.1  # until here, a plain mean
        batch = images(8, mean=step / 5)
        torch.testing.assert_close(model.features(batch, labels), plain.backbone(batch))
        model(images(2, mean=-3), 2)
    torch.testing.assert_close(model.eval().features(x, 1), plain.eval().backbone(x))


@torch.no_grad()
def test_dropout_does_not_enter_alexnets_statistics():
    model, x = AlexNet(tasks=1), images(64)
    for batch in x.split(8):
        model(batch, 0)
    running = model.eval().features(x, 0)
    model.batch_statistics = True
    assert relative_change(running, model.features(x, 0)) < 0.25  # with dropout it is near 1


def test_alexnet_gets_all_its_gradients_under_autocast():
    model = AlexNet(tasks=1)
    with torch.autocast("cpu"):
        model(images(2), 0).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("method", "extension"),
    [(name, None) for name in ("naive", *METHODS)]
    + [("gpm", "flat-minima"), ("gpm", "weight-merging")],
)
def test_each_task_learns_its_own_statistics_and_keeps_them(method, extension, benchmark):
    model, kind, options = resnet(), Naive, {}
    if method != "naive":
        kind, options = strategy_named(method), {"decoupling": SpaceDecoupling()}
        options["extensions"] = [extension] if extension else []
    strategy = build(kind, model, train_mb_size=14, plugins=[TensorBatches()], **options)
    strategy.train(benchmark.train_stream[0])
    before = weights(model)
    strategy.train(benchmark.train_stream[1])
    after = weights(model)
    assert torch.equal(after["statistics.0.moments"], before["statistics.0.moments"])
    assert after["statistics.1.steps"] == (4 if extension == "weight-merging" else 2)
    # The first norm's input does not depend on any statistics, and its convolution hardly moves.
    x = benchmark.train_stream[1].dataset.examples.batch(torch.arange(27))[0]
    exported = (model if method == "naive" else strategy.projector.export(1)).eval()
    variance = exported.conv1(x).detach().var((0, 2, 3))
    assert relative_change(exported.statistics.moments_of(1)[1, :2], variance) < 0.2
    torch.testing.assert_close(exported(x[:1], 1), exported(x, 1)[:1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("later", [0, 1, torch.arange(16) % 2], ids=["same", "new", "mixed"])
def test_remembered_outputs_stay_whichever_task_trains_next(later):
    model, old, new, targets = resnet(), images(4), images(mean=2), torch.arange(16) % 10
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    projector = Projector(model, **EXACT)
    projector.attach(optimizer)
    model(images(), 0)
    projector.remember([old], forward=lambda x: model(x, 0))
    before = model.eval()(old, 0).detach()
    papers = copy.deepcopy(model)
    papers.batch_statistics = True
    # The remembered task's statistics are frozen, so it trains with them.
    expected = model(new, 0) if isinstance(later, int) and later == 0 else papers(new, later)
    torch.testing.assert_close(model.train()(new, later), expected)
    for _ in range(3):
        optimizer.zero_grad()
        projector.step(optimizer, cross_entropy(model(new, later), targets))
    assert relative_change(model.eval()(old, 0), before) < 1e-3


def test_a_task_that_was_remembered_untrained_still_learns_its_statistics():
    model = resnet()
    projector = Projector(model)
    projector.attach(torch.optim.SGD(model.parameters()))
    projector.remember([images()], forward=lambda x: model(x, 0))
    model(images(), 0)
    assert model.state_dict()["statistics.0.steps"] == 1


def test_the_best_epoch_and_a_checkpoint_carry_the_statistics(benchmark, tmp_path):
    def make():
        plugins = [TensorBatches(), TrainingProtocol(benchmark.valid_stream, keep="best")]
        return build(GPMSD, resnet(), train_epochs=3, plugins=plugins, evaluator=EvaluationPlugin())

    first, resumed = make(), make()
    first.train(benchmark.train_stream[0])
    losses = first.evaluator.get_all_metrics()["validation/loss"][1]
    assert first.model.state_dict()["statistics.0.steps"] == 1 + losses.index(min(losses))
    save_checkpoint(first, tmp_path / "saved.pt")
    first.train(benchmark.train_stream[1])
    load_checkpoint(resumed, tmp_path / "saved.pt", benchmark.train_stream)
    resumed.train(benchmark.train_stream[1])
    assert_equal_weights(first.model, resumed.model)


def test_a_state_without_statistics_means_batch_statistics():
    trained, model, x = resnet(), resnet().eval(), images(4)
    trained(images(), 0)
    parameters = dict(trained.eval().named_parameters())
    running = trained(x, 0)
    model.load_state_dict(parameters)  # all that the release stored
    assert model.state_dict().keys() == parameters.keys()
    assert torch.equal(model(x, 0), copy.deepcopy(trained).train()(x, 0))
    model.load_state_dict(trained.state_dict())
    assert torch.equal(model(x, 0), running)
    model.load_state_dict(parameters, strict=False)  # putting back only the parameters
    assert torch.equal(model(x, 0), running)


class Outputs(SupervisedPlugin):
    def before_eval_exp(self, strategy, **kwargs):
        self.batches = []

    def after_eval_iteration(self, strategy, **kwargs):
        self.batches.append((strategy.mb_y, strategy.mb_output))


def test_a_users_batch_statistics_see_the_same_mixed_batches_in_any_order():
    labels = torch.arange(4).repeat_interleave(16)
    inputs = torch.randn(64, 4) + 5 * torch.eye(4)[labels]
    model = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 4))
    strategy, seen = build(GPMSD, model, eval_mb_size=16, plugins=[outputs := Outputs()]), []
    for order in (torch.arange(64), torch.arange(64).roll(1), torch.randperm(64)):
        dataset = TensorDataset(inputs[order], labels[order])
        dataset.targets = labels[order].tolist()
        dataset = as_taskaware_classification_dataset(dataset)
        strategy.eval(benchmark_from_datasets(test=[dataset]).test_stream)
        seen.append(outputs.batches)
    torch.testing.assert_close(seen[1:], [seen[0]] * 2, atol=0, rtol=0)
    assert all(len(targets.unique()) > 2 for targets, _ in seen[0])


def config_of(name, *overrides):
    return Config(**documents.load(str(name), overrides))


def test_only_the_presets_and_old_configs_ask_for_batch_statistics(tmp_path):
    assert config_of("cifar100-10/gpm").model.batch_statistics
    assert config_of("tinyimagenet-25-short/trgp-sd").model.batch_statistics
    assert config_of("cifar100-10/gpm", "model.name=preact-resnet18")
    new = config_of("cifar100-10/naive-adam", "model.name=alexnet", "train.eval_batch_size=1")
    assert not new.model.batch_statistics
    assert not config_of(STORED / "format-2/run.yaml").model.batch_statistics

    stored = results_in(STORED / "format-1/batch-statistics")["config"]
    for asks in (True, False):
        now = config_of("cifar100-10-short/gpm", *SMALL, f"model.batch_statistics={asks}")
        assert (settings_of(stored) == settings_of(now.model_dump(mode="json"))) == asks


def run(data, *words):
    return main(["run", "cifar100-10-short/gpm", *SMALL, *words, f"--data={data}", "--device=cpu"])


def test_a_released_run_goes_on_and_loads_with_batch_statistics(data, empty_folder, capsys):
    """The folder has the results of two tasks, and the checkpoint from after the first."""
    folder = shutil.copytree(STORED / "format-1/batch-statistics", RELEASED_FOLDER)
    expected = json.loads((folder / "results.json").read_text())
    (folder / "results.json").unlink()
    assert run(data) == 0
    assert "Resuming after task 1" in capsys.readouterr().err
    # Other processors round otherwise, which may move one of the ten test images.
    assert results_in(folder)["acc"] == pytest.approx(expected["acc"], abs=5)
    trained = load_run(folder)
    assert trained(images(2), 1).shape == (2, 10)
    with pytest.raises(InputError, match="cannot classify one example"):
        trained(images(1), 1)
    assert run(data, "model.batch_statistics=false", f"--out={folder}") == 2
    assert run(data, "model.batch_statistics=false") == 0
    assert len(list(folder.parent.iterdir())) == 2


def test_a_presets_run_classifies_one_image(data, benchmark, tmp_path):
    assert run(data, "method.decoupling=true", f"--out={tmp_path}") == 0
    trained = load_run(tmp_path)
    x, y, _ = benchmark.test_stream[1].dataset.examples.batch(torch.arange(10))
    torch.testing.assert_close(trained(x[:1], 1), trained(x, 1)[:1], atol=1e-4, rtol=1e-4)
    trained.model.batch_statistics = True
    accuracy = 10 * int((trained(x, 1).argmax(1) == y).sum())
    assert accuracy == pytest.approx(results_in(tmp_path)["accuracy_matrix"][1][1])
    assert relative_change(trained(x[:2], 1), trained(x, 1)[:2].detach()) > 0.01


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])
def test_a_task_that_comes_again_trains_on_the_statistics_that_it_is_evaluated_with(decoupling):
    model, (old, new) = ReducedResNet18(2, size=32, width=4), torch.randn(2, 8, 3, 32, 32)
    model(old, 0)
    projector = Projector(model, decoupling=decoupling, samples=2)
    projector.remember([old], forward=lambda batch: model(batch, 0))
    projector.attach(torch.optim.SGD(model.parameters()))
    new = 3 * new + 1
    assert torch.equal(model.train()(new, 0), model.eval()(new, 0))
    torch.testing.assert_close(model.train()(new, 1), model.train()(2 * new, 1), atol=1e-3, rtol=0)
    projector.detach()
    assert not torch.allclose(model.eval()(new, 0), model.train()(new, 0))
