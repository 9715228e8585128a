import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import DataAttribute, make_avalanche_dataset
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from avalanche_sd import InputError, NumericalError, protocol
from avalanche_sd.models import MLP
from avalanche_sd.protocol import Score, TrainingProtocol, validate
from avalanche_sd.streams import TensorBatches, permuted_digits
from tests.support.fake_device import FAKE, FakeDevice
from tests.support.training import build, loss_on, predict, weights


@pytest.fixture(scope="module")
def digits():
    return permuted_digits(2)


class SimpleOptimizer(torch.optim.Optimizer):
    """SGD that keeps its learning rate on the device, as the fused optimizers do on CUDA."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(group["lr"] * parameter.grad)


def strategy_with(digits, epochs, **settings):
    plugins = [TensorBatches(), TrainingProtocol(digits.valid_stream, **settings)]
    options = {"train_epochs": epochs, "train_mb_size": 500, "evaluator": EvaluationPlugin()}
    return build(Naive, MLP(256, hidden=[8]), plugins=plugins, **options)


def script_validation(monkeypatch, losses):
    """Makes the validation losses these, and returns the weights that each was measured on."""
    seen, losses = [], iter(losses)

    def scripted(strategy, dataset):
        seen.append(weights(strategy.model))
        return Score(next(losses), 0.0)

    monkeypatch.setattr(protocol, "validate", scripted)
    return seen


def test_the_cosine_is_pytorchs_and_starts_again_with_each_task(digits):
    strategy, rates = strategy_with(digits, epochs=2, schedule="cosine"), []
    strategy.optimizer.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    strategy.train(digits.train_stream)

    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=0.1), []
    scheduler = CosineAnnealingLR(optimizer, T_max=6)
    for _ in range(6):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx(expected * 2)


def test_a_plateau_lowers_the_rate_and_ends_the_task_but_not_the_next(digits, monkeypatch):
    script_validation(monkeypatch, [3, 4, 2, 2, 5, 1, 5, 5] * 2)
    strategy = strategy_with(digits, epochs=50, schedule="plateau", patience=2, min_lr=0.03)
    strategy.train(digits.train_stream)
    _, rates = strategy.evaluator.get_all_metrics()["training/lr"]
    assert rates == ([0.1] * 5 + [0.05] * 3) * 2


@pytest.mark.parametrize(("keep", "epoch"), [("best", 1), ("last", 3)])
def test_the_chosen_weights_are_kept_when_the_epochs_run_out(digits, monkeypatch, keep, epoch):
    seen = script_validation(monkeypatch, [3, 1, 2, 4])
    strategy = strategy_with(digits, epochs=4, keep=keep)
    strategy.train(digits.train_stream[0])
    torch.testing.assert_close(weights(strategy.model), seen[epoch], atol=0, rtol=0)


@pytest.mark.parametrize("derive", [lambda data: data, lambda data: data.subset(range(len(data)))])
def test_validation_scores_the_whole_data_set(digits, derive):
    strategy = strategy_with(digits, epochs=3)
    strategy.eval_mb_size = 50
    strategy.train(digits.train_stream[1])
    dataset = digits.valid_stream[1].dataset
    inputs, labels = dataset.examples.batch(torch.arange(len(dataset)))[:2]
    accuracy = 100 * (predict(strategy.model, inputs).argmax(1) == labels).float().mean().item()
    expected = loss_on(strategy.model, (inputs, labels)).item(), accuracy

    assert validate(strategy, derive(dataset)) == pytest.approx(expected)
    assert strategy.evaluator.get_last_metrics()["validation/loss"] == pytest.approx(expected[0])


@pytest.mark.parametrize("later_lr", [None, 0.03])
def test_a_rate_that_is_a_tensor_is_changed_in_place(digits, later_lr):
    histories = []
    for rate in (0.125, torch.tensor(0.125)):
        model, history = MLP(256, hidden=[8]), []
        groups = [{"params": [parameter]} for parameter in model.parameters()]
        optimizer = torch.optim.SGD(groups, lr=rate, fused=True)  # the groups share one tensor
        optimizer.register_step_pre_hook(
            lambda o, *_, seen=history: seen.extend(float(each["lr"]) for each in o.param_groups)
        )
        plugins = [TensorBatches(), TrainingProtocol(schedule="cosine", later_lr=later_lr)]
        build(Naive, model, optimizer, plugins=plugins, train_mb_size=500).train(
            digits.train_stream
        )
        histories.append(history)
    assert histories[1] == pytest.approx(histories[0])
    assert optimizer.param_groups[0]["lr"] is rate
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.125] * len(groups)


def test_the_logged_loss_is_the_mean_even_if_each_step_reuses_one_tensor(digits, monkeypatch):
    monkeypatch.setattr(protocol, "CHECK_EVERY", 2)
    losses, buffer = [], torch.zeros(1)

    class Reuse(SupervisedPlugin):
        def after_update(self, strategy, **kwargs):
            losses.append(strategy.loss.item())
            strategy.loss = buffer.fill_(losses[-1])

    strategy = strategy_with(digits, epochs=2)
    strategy.plugins.insert(0, Reuse())
    strategy.train(digits.train_stream[0])
    _, logged = strategy.evaluator.get_all_metrics()["training/loss"]
    assert logged == pytest.approx([sum(losses[:3]) / 3, sum(losses[3:]) / 3])


def test_the_waits_of_an_epoch_grow_with_neither_its_steps_nor_the_parameters(digits):
    counts = []
    for hidden, size in (([8], 500), ([8] * 4, 200)):
        with FakeDevice() as device:
            model = MLP(256, hidden=hidden).to(FAKE)
            optimizer = SimpleOptimizer(model.parameters(), torch.tensor(0.1).to(FAKE))
            plugins = [TensorBatches(), TrainingProtocol(schedule="cosine")]
            strategy = build(Naive, model, optimizer, plugins=plugins, device=FAKE)
            strategy.train_mb_size = size
            device.waits.clear()
            strategy.train(digits.train_stream[0])
            counts.append(len(device.waits))
    assert counts[0] == counts[1]


def test_weights_that_are_not_finite_stop_training_even_if_the_loss_is(digits):
    strategy = strategy_with(digits, epochs=1)
    strategy.model.unused = nn.Parameter(torch.tensor([0, torch.inf]))
    with pytest.raises(NumericalError, match="weights are no longer finite"):
        strategy.train(digits.train_stream)


@pytest.mark.parametrize("rate", [1e3, 1e30])
def test_divergence_stops_training(digits, rate):
    strategy = strategy_with(digits, epochs=20)
    strategy.optimizer.param_groups[0]["lr"] = rate
    with pytest.raises(NumericalError, match=r"diverged in epoch 1 of task 1.*learning rate"):
        strategy.train(digits.train_stream)


@pytest.mark.parametrize("settings", [{"schedule": "plateau"}, {"keep": "best"}])
def test_missing_validation_data_is_refused(settings):
    with pytest.raises(InputError, match="valid_stream"):
        TrainingProtocol(**settings)


@pytest.mark.parametrize("shape", [(3,), ()])
def test_regression_is_validated_by_its_loss(shape):
    inputs, targets = torch.randn(8, 20), torch.randn(8, *shape)
    labels = DataAttribute([0] * 8, "targets_task_labels", use_in_getitem=True)
    data = make_avalanche_dataset(list(zip(inputs, targets, strict=True)), data_attributes=[labels])
    benchmark = benchmark_from_datasets(train=[data], valid=[data])
    model = (
        nn.Sequential(nn.Linear(20, 3)) if shape else nn.Sequential(nn.Linear(20, 1), nn.Flatten(0))
    )
    plugins = [TrainingProtocol(benchmark.valid_stream, keep="best")]
    strategy = build(
        Naive, model, plugins=plugins, evaluator=EvaluationPlugin(), criterion=nn.MSELoss()
    )
    metrics = strategy.train(benchmark.train_stream)
    assert metrics["validation/loss"] == pytest.approx(
        (model(inputs) - targets).square().mean().item()
    )
    assert "validation/accuracy" not in metrics
