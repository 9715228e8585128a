from statistics import fmean

import pytest
import torch
from avalanche.benchmarks import split_online_stream
from avalanche.evaluation.metrics import accuracy_metrics, bwt_metrics
from avalanche.logging import TensorboardLogger
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin

from avalanche_sd import GPMSD
from avalanche_sd.metrics import AccuracyMatrix, SubspaceDimensions
from avalanche_sd.models import MLP
from avalanche_sd.streams import TensorBatches, permuted_digits
from helpers import build, curves_in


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


def test_other_streams_and_periodic_evaluations_do_not_count(digits):
    matrix, on_valid = AccuracyMatrix(), AccuracyMatrix("valid")
    strategy = strategy_with(Naive, matrix, on_valid, eval_every=1, train_epochs=2)
    strategy.train(digits.train_stream[0], eval_streams=[digits.test_stream])
    strategy.eval(digits.valid_stream)
    assert matrix.result() == [[None]]
    assert on_valid.acc > 50


def test_bwt_is_unknown_rather_than_zero_if_only_the_end_is_evaluated(digits):
    matrix = AccuracyMatrix()
    strategy = strategy_with(Naive, matrix)
    strategy.train(digits.train_stream)
    assert "accuracy/BWT" not in strategy.eval(digits.test_stream)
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
    strategy = strategy_with(Naive, matrix, eval_mb_size=400)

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
