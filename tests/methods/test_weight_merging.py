"""Weight merging, against BECAME's formula with the exact Fisher information."""

import copy
from itertools import pairwise

import pytest
import torch
from avalanche.benchmarks import nc_benchmark, split_online_stream
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import loss_metrics
from avalanche.models import IncrementalClassifier, MTSimpleMLP
from avalanche.training.plugins import EvaluationPlugin, LRSchedulerPlugin
from torch import nn
from torch.nn.functional import cross_entropy

from avalanche_sd import GPM, TRGP, AdamNSCL, InputError, Projector, SpaceDecoupling, WeightMerging
from avalanche_sd.models import MLP
from avalanche_sd.protocol import TrainingProtocol
from avalanche_sd.streams import permuted_digits
from tests.support.algebra import assert_inside
from tests.support.combinations import in_pairs
from tests.support.training import (
    assert_equal_weights,
    build,
    random_task,
    relative_change,
    small_mlp,
    train,
    weights,
)

WITH_AND_WITHOUT_SD = pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])


def exact_fisher(model, inputs):
    """The mean over examples of the expected squared score, summed class by class."""
    fisher = {name: torch.zeros_like(value) for name, value in model.named_parameters()}
    for row in inputs:
        log_probabilities = model(row[None])[0].log_softmax(0)
        for each in log_probabilities:
            scores = torch.autograd.grad(each, list(model.parameters()), retain_graph=True)
            for total, score in zip(fisher.values(), scores, strict=True):
                total += each.detach().exp() * score**2 / len(inputs)
    return fisher


def learn(projector, task, repeats=1):
    """Returns the weights after each phase of training."""
    model, phases = projector.model, []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    projector.attach(optimizer)

    def phase():
        train(model, optimizer, task, steps=10)
        phases.append(copy.deepcopy(model))

    phase()
    projector.end_task([task] * repeats, train=phase)
    projector.remember([task])
    return phases


def test_the_coefficient_and_the_merged_weights_follow_the_formulas():
    model = nn.Sequential(nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 3))
    old, task = random_task(), random_task()
    projector = Projector(model, extensions=[WeightMerging()], decoupling=SpaceDecoupling())
    # The estimate draws labels, so it takes many passes to come close to the expectation.
    assert len(learn(projector, old, repeats=1000)) == 1
    precision = exact_fisher(model, old[0])
    projected, free = learn(projector, task, repeats=1000)
    change = {name: value - weights(projected)[name] for name, value in weights(free).items()}
    fisher = exact_fisher(free, task[0])
    new = sum((fisher[name] * change[name] ** 2).sum() for name in change)
    both = sum(((fisher[name] + precision[name]) * change[name] ** 2).sum() for name in change)

    coefficient = projector.extension_reports()["merge_coefficients"][-1]
    assert coefficient == pytest.approx(float(new / both), rel=0.04)
    merged = {name: weights(projected)[name] + coefficient * change[name] for name in change}
    torch.testing.assert_close(weights(model), merged)
    at_merged = exact_fisher(model, task[0])
    for name, stored in projector.state_dict()["WeightMerging"]["precision"].items():
        assert relative_change(stored, precision[name] + at_merged[name]) < 0.06


@WITH_AND_WITHOUT_SD
@pytest.mark.parametrize("method", ["gpm", "adam-nscl"])
def test_one_over_t_merges_all_that_moves_and_only_the_second_phase_is_free(method, decoupling):
    model = nn.Sequential(nn.Linear(24, 48), nn.BatchNorm1d(48), nn.Tanh(), nn.Linear(48, 3))
    extensions = [WeightMerging(coefficient="1/t")]
    projector = Projector(model, method, extensions=extensions, decoupling=decoupling)
    learn(projector, random_task())
    for number in (2, 3):
        before, basis = weights(model), projector.basis("0")[:, :1]
        projected, free = map(weights, learn(projector, random_task(4)))
        for name, value in weights(model).items():
            if value.is_floating_point():
                expected = (1 - 1 / number) * projected[name] + free[name] / number
                torch.testing.assert_close(value, expected)
        first, second = (
            torch.cat([b["0.weight"] - a["0.weight"], (b["0.bias"] - a["0.bias"])[:, None]], 1)
            for a, b in pairwise([before, projected, free])
        )
        assert (first @ basis).norm() < 0.01 * (second @ basis).norm()
        for name in ("1.weight", "1.running_mean"):  # GPM freezes norm layers in both phases
            assert torch.equal(free[name], before[name]) == (method == "gpm")
    assert projector.extension_reports() == {"merge_coefficients": [None, 1 / 2, 1 / 3]}
    assert projector.state_dict()["WeightMerging"]["precision"] == {}


def test_the_bases_are_those_of_the_merged_weights():
    model, second = small_mlp(bias=False), random_task(4)
    projector = Projector(model, extensions=[WeightMerging()], threshold=1)
    learn(projector, random_task(4))
    learn(projector, second)
    assert_inside(model[:2](second[0]).detach().T, projector.basis("2"), atol=1e-4)


def test_a_second_phase_that_fails_restores_the_weights_and_the_projection():
    model, old, new = small_mlp(), random_task(4), random_task(4)
    projector = Projector(model, extensions=[WeightMerging()], threshold=1)
    learn(projector, old)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), copy.deepcopy(model)
    projector.attach(optimizer)

    def diverge():
        train(model, optimizer, (new[0] * torch.nan, new[1]), steps=1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        projector.end_task([new], train=diverge)
    assert_equal_weights(model, before)
    train(model, optimizer, new)
    torch.testing.assert_close(model(old[0]), before(old[0]), atol=1e-4, rtol=0)


class Recorder(SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.rates, self.epochs, self.ends = [], [], []

    def after_training_iteration(self, strategy, **kwargs):
        self.rates.append(strategy.optimizer.param_groups[0]["lr"])

    def after_training_epoch(self, strategy, **kwargs):
        self.epochs.append(weights(strategy.model))

    def after_training_exp(self, strategy, **kwargs):
        self.ends.append(weights(strategy.model))


@in_pairs(
    kind=[GPM, TRGP, AdamNSCL],
    scheduler=["ours", "avalanche"],
    decoupling=[None, SpaceDecoupling()],
)
def test_a_strategy_repeats_its_schedule_and_merges_before_other_plugins_look(
    scheduler, kind, decoupling, device
):
    model, recorder = MTSimpleMLP(256, 32), Recorder()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = TrainingProtocol(schedule="cosine")
    if scheduler == "avalanche":
        schedule = LRSchedulerPlugin(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    strategy = build(
        kind,
        model,
        optimizer,
        train_epochs=2,
        extensions=[WeightMerging()],
        decoupling=decoupling,
        plugins=[recorder, schedule],
        device=device,
    )
    strategy.train(permuted_digits(2, validation=0.95).train_stream)

    first = recorder.rates[: len(recorder.rates) // 3]
    assert first[0] > first[-1]
    assert recorder.rates == pytest.approx(first * 3)
    assert optimizer.param_groups[0]["lr"] == 0.1
    _, coefficient = strategy.projector.extension_reports()["merge_coefficients"]
    assert 0 < coefficient < 1
    projected, free = recorder.epochs[3], recorder.epochs[5]
    for name, value in model.named_parameters():
        torch.testing.assert_close(value, projected[name].lerp(free[name], coefficient))
        assert torch.equal(recorder.ends[-1][name], value)
    stored = strategy.projector.state_dict()["WeightMerging"]["precision"]
    assert stored.keys() == dict(model.named_parameters()).keys()


def test_each_phase_ends_at_its_best_epoch(monkeypatch):
    losses = iter([1.0, 2.0] * 3)
    monkeypatch.setattr("avalanche_sd.protocol.validate", lambda *_: (next(losses), 0.0))
    benchmark, model, recorder = permuted_digits(2, validation=0.9), MLP(256), Recorder()
    plugins = [recorder, TrainingProtocol(benchmark.valid_stream, keep="best")]
    extensions = [WeightMerging(coefficient="1/t")]
    strategy = build(GPM, model, train_epochs=2, extensions=extensions, plugins=plugins)
    strategy.train(benchmark.train_stream)
    projected, free = recorder.epochs[2], recorder.epochs[4]
    expected = {name: (projected[name] + free[name]) / 2 for name in projected}
    torch.testing.assert_close(weights(model), expected)


def test_a_classifier_may_grow():
    data = torch.utils.data.TensorDataset(torch.randn(60, 24), labels := torch.arange(60) % 6)
    data.targets = labels
    benchmark = nc_benchmark(data, data, 3, task_labels=False, shuffle=False)
    model = nn.Sequential(nn.Linear(24, 96), nn.ReLU(), IncrementalClassifier(96))
    strategy = build(GPM, model, threshold=0.5, extensions=[WeightMerging()])
    strategy.train(benchmark.train_stream)
    precision = strategy.projector.state_dict()["WeightMerging"]["precision"]
    assert precision["2.classifier.weight"].shape == (6, 96)
    assert (precision["2.classifier.weight"].sum(1) > 0).all()


def test_what_cannot_be_merged_is_refused_with_a_remedy():
    model, task = small_mlp(), random_task()
    projector = Projector(model, extensions=["weight-merging"])
    with pytest.raises(InputError, match=r"WeightMerging must act.*end_task"):
        projector.remember([task])
    with pytest.raises(InputError, match="Pass a loader or a list"):
        projector.end_task(iter([task]))
    learn(projector, task)
    with pytest.raises(InputError, match="train=function"):
        projector.end_task([task])

    plain = Projector(model)
    with pytest.raises(InputError, match="extension WeightMerging, which this projector lacks"):
        plain.load_state_dict(projector.state_dict())
    plain.remember([task])
    with pytest.raises(InputError, match="from the first task on"):
        projector.load_state_dict(plain.state_dict())

    model, stream = MLP(256), permuted_digits(2, validation=0.9).train_stream
    before, strategy = copy.deepcopy(model), build(GPM, model, extensions=[WeightMerging()])
    with pytest.raises(InputError, match="one whole task"):
        strategy.train(split_online_stream(stream, 10, access_task_boundaries=True))
    assert_equal_weights(model, before)


def test_a_loss_without_gradient_gives_no_nan():
    model, (x, y) = small_mlp(), random_task()
    projector = Projector(model, extensions=[WeightMerging()])
    learn(projector, (x, y))
    before = cross_entropy(model(x), y)
    projector.end_task([(x, y)], train=lambda: None)
    projector.remember([x])
    assert projector.extension_reports()["merge_coefficients"] == [None, 0]
    assert cross_entropy(model(x), y) == before


def test_periodic_evaluation_ends_with_the_merged_weights():
    benchmark, evaluator = (
        permuted_digits(2, validation=0.5),
        EvaluationPlugin(loss_metrics(stream=True)),
    )
    options = {"eval_every": 1, "eval_mb_size": 400, "evaluator": evaluator}
    strategy = build(GPM, MLP(256), extensions=[WeightMerging()], **options)
    returned = dict(strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream]))
    assert returned
    assert returned == strategy.eval(benchmark.test_stream)


@pytest.mark.parametrize("shape", [(-1, 1), (-1,)])
def test_one_output_is_a_binary_logit(shape):
    model, inputs = nn.Linear(5, 1, bias=False), torch.randn(6, 5)
    model.register_forward_hook(lambda _, __, output: output.view(shape))
    projector = Projector(model, extensions=[WeightMerging()])
    projector.end_task([inputs] * 2000 + [inputs[:0]])
    projector.remember([inputs])
    probabilities = model(inputs).detach().sigmoid().view(-1, 1)
    expected = (probabilities * (1 - probabilities) * inputs**2).mean(0, keepdim=True)
    stored = projector.state_dict()["WeightMerging"]["precision"]["weight"]
    assert relative_change(stored, expected) < 0.06


def test_regression_has_no_fisher_coefficient():
    projector = Projector(nn.Linear(5, 2), extensions=[WeightMerging()])
    with pytest.raises(InputError, match="coefficient='1/t'"):
        projector.end_task([(torch.randn(6, 5), torch.randn(6, 2))])
