from statistics import fmean

import pytest
import torch
from avalanche.benchmarks import split_online_stream
from avalanche.benchmarks.scenarios.deprecated.generators import dataset_benchmark
from avalanche.benchmarks.scenarios.online import split_continuous_linear_decay_stream
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics, bwt_metrics
from avalanche.logging import TensorboardLogger
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin

from avalanche_sd import GPMSD, TRGP, ProjectionWarning
from avalanche_sd.metrics import AccuracyMatrix, SubspaceDimensions
from avalanche_sd.models import MLP
from avalanche_sd.streams import TensorBatches, permuted_digits
from tests.support.runs import curves_in
from tests.support.training import build


@pytest.fixture(scope="module")
def digits():
    return permuted_digits(3)


def strategy_with(kind, *metrics, loggers=None, **options):
    evaluator = EvaluationPlugin(*metrics, loggers=loggers)
    return build(kind, MLP(256), evaluator=evaluator, plugins=[TensorBatches()], **options)


def test_acc_and_bwt_of_a_known_matrix():
    matrix = AccuracyMatrix()
    matrix.restore([[90.0], [80.0, 70.0], [60.0, 74.0, 85.0]])
    assert (matrix.acc, matrix.bwt) == (73.0, -13.0)


def test_they_agree_with_avalanches_own_metrics(digits):
    matrix = AccuracyMatrix()
    stock = accuracy_metrics(experience=True, stream=True), bwt_metrics(stream=True)
    strategy, rows = strategy_with(Naive, matrix, *stock), []
    for task, experience in enumerate(digits.train_stream):
        strategy.train(experience)
        last = strategy.eval(digits.test_stream)
        rows.append([100 * last[key] for key in sorted(last) if "Acc_Exp" in key][: task + 1])

    assert matrix.result() == [pytest.approx(row) for row in rows]
    assert matrix.acc == last["accuracy/ACC"] == pytest.approx(fmean(rows[-1]))
    (bwt,) = (value for key, value in last.items() if key.startswith("StreamBWT"))
    assert matrix.bwt == last["accuracy/BWT"] == pytest.approx(100 * bwt)


@pytest.mark.parametrize("kind", [Naive, TRGP])
@pytest.mark.parametrize("factor", [1, 0.5])
def test_a_periodic_evaluation_counts_only_with_the_final_weights(factor, kind, digits):
    class Shrinking(SupervisedPlugin):
        def after_training_exp(self, strategy, **kwargs):
            strategy.model.fc3.weight.data *= factor

    matrix, on_valid = AccuracyMatrix(), AccuracyMatrix("valid")
    options = {"eval_every": 1, "train_epochs": 2, "eval_mb_size": 400}
    strategy = strategy_with(kind, matrix, on_valid, **options)
    strategy.plugins.insert(0, Shrinking())
    strategy.train(digits.train_stream[0], eval_streams=[digits.test_stream])
    strategy.eval(digits.valid_stream)
    assert on_valid.acc > 50
    periodic = matrix.result()[-1]
    strategy.eval(digits.test_stream)
    assert periodic == (matrix.result()[-1] if factor == 1 else [None])


def test_last_and_average_weigh_examples():
    matrix, sizes = AccuracyMatrix(), {"sizes": {0: 300, 1: 100}, "is_blended": False}
    matrix.restore([[90.0], [80.0, 40.0]], test_sets=sizes)
    assert (matrix.acc, matrix.last, matrix.average) == (60, 70, 80)


def classes(test_sets):
    """Returns six classes in tasks of four and two, with a test set for each or one for both."""
    labels = torch.arange(6).repeat(20)
    x = torch.eye(6)[labels] + 0.5 * torch.randn(120, 6)

    def part(rows):
        data = torch.utils.data.TensorDataset(x[rows], labels[rows])
        data.targets = labels[rows].tolist()
        return data

    tasks = [part(labels < 4), part(labels >= 4)]
    is_one = test_sets == 1
    tests = [part(labels >= 0)] if is_one else tasks
    return dataset_benchmark(tasks, tests, complete_test_set_only=is_one), x, labels


@pytest.mark.parametrize("test_sets", [1, 2])
def test_each_test_example_is_filed_under_its_task(test_sets):
    (benchmark, x, labels), matrix, rows = classes(test_sets), AccuracyMatrix(), []
    strategy = build(Naive, torch.nn.Linear(6, 6), evaluator=EvaluationPlugin(matrix))
    for experience in benchmark.train_stream:
        strategy.train(experience)
        published = strategy.eval(benchmark.test_stream)
        rows.append(100 * (strategy.model(x).argmax(1) == labels).double())
    first, last = rows[0][labels < 4].mean().item(), rows[1].mean().item()
    final = [rows[1][own].mean().item() for own in (labels < 4, labels >= 4)]
    assert matrix.result() == [pytest.approx([first]), pytest.approx(final)]
    assert matrix.last == published["accuracy/last"] == pytest.approx(last)
    assert matrix.average == published["accuracy/average"] == pytest.approx((first + last) / 2)


def test_a_blurry_stream_has_an_accuracy_but_no_backward_transfer():
    (benchmark, x, labels), matrix = classes(2), AccuracyMatrix()
    strategy = build(Naive, torch.nn.Linear(6, 6), evaluator=EvaluationPlugin(matrix))
    strategy.train(split_continuous_linear_decay_stream(benchmark.train_stream, 10, 5, 3, True))
    strategy.eval(benchmark.test_stream)
    assert matrix.last == pytest.approx(
        100 * (strategy.model(x).argmax(1) == labels).double().mean()
    )
    with pytest.warns(ProjectionWarning, match="blends its tasks"):
        assert matrix.bwt is None


def test_bwt_is_unknown_rather_than_zero_if_only_the_end_is_evaluated(digits):
    matrix = AccuracyMatrix()
    strategy = strategy_with(Naive, matrix)
    strategy.train(digits.train_stream)
    assert "accuracy/BWT" not in strategy.eval(digits.test_stream)
    with pytest.warns(ProjectionWarning, match="task 0 was not evaluated .* of task 0"):
        assert matrix.bwt is None
    assert matrix.acc > 50


def test_every_space_of_every_layer_reaches_tensorboard(digits, tmp_path):
    logger, history = TensorboardLogger(tmp_path), []
    strategy = strategy_with(GPMSD, SubspaceDimensions(), loggers=[logger])
    for experience in digits.train_stream:
        strategy.train(experience)
        history.append(strategy.projector.dimensions())
    logger.writer.close()

    curves = curves_in(tmp_path)
    for space in ("S", "I", "I_hat", "R", "R_hat", "free"):
        group = "free_share" if space == "free" else f"dim_{space}"
        for layer in ("fc1", "fc2", "fc3"):
            expected = [(t + 1, pytest.approx(at[layer][space])) for t, at in enumerate(history)]
            assert curves[f"{group}/{layer}"] == expected
        mean = fmean(spaces[space] for spaces in history[-1].values())
        assert curves[f"{group}/_mean"][-1] == (3, pytest.approx(mean))


def test_a_baseline_publishes_no_dimensions(digits):
    assert strategy_with(Naive, SubspaceDimensions()).train(digits.train_stream[0]) == {}


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.parametrize("order", [[2, 1, 0], [1, 2], [0, 0, 1, 1], [0, 1, 2, 0]])
def test_the_matrix_follows_the_tasks_that_were_trained(order, online, digits):
    matrix, learned = AccuracyMatrix(), {}
    strategy = strategy_with(Naive, matrix, train_mb_size=128, eval_mb_size=400)

    def accuracy(task):
        x, y, _ = digits.test_stream[task].dataset.examples.batch(torch.arange(360), False)
        return 100 * (strategy.model(x).argmax(1) == y).double().mean().item()

    for task in order:
        stream = [digits.train_stream[task]]
        strategy.train(split_online_stream(stream, 700) if online else stream)
        strategy.eval(digits.test_stream)
        learned[task] = accuracy(task)
    assert matrix.acc == pytest.approx(fmean(map(accuracy, learned)))
    others = learned.keys() - {order[-1]}
    assert matrix.bwt == pytest.approx(fmean(accuracy(task) - learned[task] for task in others))
    assert matrix.result()[-1] == pytest.approx(list(map(accuracy, learned)))

    restored = AccuracyMatrix()
    restored.restore(matrix.result(), matrix.trained)
    assert (restored.acc, restored.bwt) == (matrix.acc, matrix.bwt)
