import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avalanche_sd.engine.method import Position
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.methods.gpm import GPMMethod
from avalanche_sd.methods.thresholds import threshold_of
from tests.support.algebra import (
    assert_orthonormal,
    assert_same_space,
    decaying_rows,
    onto,
    randn,
    seeds,
)

SIZE = 14
counts = st.lists(st.integers(2, 30), min_size=1, max_size=4)


def bases_after(method, tasks):
    memory = method.empty(SIZE)
    for task, rows in enumerate(tasks):
        memory = method.remember(memory, Covariance.of(rows), Position("layer", task))
        yield memory["basis"]


def covered(basis, rows):
    return float((rows @ basis).square().sum() / rows.square().sum())


def grow_as_in_the_paper(basis, rows, threshold):
    """An SVD of the residual, whose vectors are added one by one until the criterion holds."""
    for vector in torch.linalg.svd(rows.T - onto(basis) @ rows.T).U.T:
        if covered(basis, rows) >= threshold:
            break
        basis = torch.cat([basis, vector[:, None]], dim=1)
    return basis


@given(seeds, counts, st.floats(0.3, 0.999))
def test_bases_are_orthonormal_nested_and_of_least_rank(seed, counts, threshold):
    torch.manual_seed(seed)
    tasks, old = [decaying_rows(count, SIZE) for count in counts], randn(SIZE, 0)
    for rows, basis in zip(tasks, bases_after(GPMMethod(threshold=threshold), tasks), strict=True):
        assert_orthonormal(basis)
        assert torch.equal(basis[:, : old.shape[1]], old)
        assert covered(basis, rows) >= threshold - 1e-9
        if added := basis.shape[1] - old.shape[1]:
            # By Eckart and Young, no other choice of one direction fewer covers more than this.
            best = torch.linalg.svdvals(rows - rows @ onto(old))[: added - 1].square().sum()
            assert covered(old, rows) + best / rows.square().sum() < threshold
        old = basis


@given(seeds, counts, st.floats(0.3, 0.9), st.floats(0, 0.03))
def test_bases_equal_the_papers_algorithm_with_a_rising_threshold(seed, counts, threshold, step):
    torch.manual_seed(seed)
    tasks, expected = [decaying_rows(count, SIZE) for count in counts], randn(SIZE, 0)
    for task, basis in enumerate(
        bases_after(GPMMethod(threshold=threshold, threshold_step=step), tasks)
    ):
        expected = grow_as_in_the_paper(expected, tasks[task], threshold + task * step)
        assert_same_space(basis, expected)


@pytest.mark.parametrize(
    "method", [GPMMethod(threshold=1.0), GPMMethod(threshold=1.0, threshold_step=0.5)]
)
def test_a_threshold_of_one_takes_the_span_and_not_the_rounding_noise(method):
    tasks = [(torch.randn(50, 3) @ torch.randn(3, SIZE)).double() for _ in range(2)]
    ranks = [basis.shape[1] for basis in bases_after(method, [*tasks, tasks[0]])]
    assert ranks == [3, 6, 6]


def test_a_dead_layer_adds_nothing():
    (basis,) = bases_after(GPMMethod(), [randn(30, SIZE) * 0])
    assert basis.shape == (SIZE, 0)


def test_the_most_specific_threshold_wins():
    thresholds = {"features.*": 0.5, "features.1*": 0.6, "features.1": 0.7}
    layers = ["features.0", "features.12", "features.1", "head"]
    assert [threshold_of(thresholds, layer) for layer in layers] == [0.5, 0.6, 0.7, 0.97]
