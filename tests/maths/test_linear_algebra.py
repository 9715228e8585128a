import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avalanche_sd import NumericalError
from avalanche_sd.maths.accumulator import CovarianceAccumulator
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.linalg import eigh
from avalanche_sd.maths.operator import Operator
from avalanche_sd.maths.ranks import energy_rank, ratio_rank
from tests.support.algebra import (
    assert_orthonormal,
    decaying_rows,
    orthonormal,
    randn,
    removed_by,
    seeds,
)

CPU = torch.device("cpu")


def fail(*args):
    raise torch.linalg.LinAlgError("did not converge")


def answer_nan(matrix):
    return matrix[0] * torch.nan, matrix


@given(seeds, st.sampled_from([1e-200, 1.0, 1e200]))
def test_eigh_finds_a_known_spectrum_at_any_scale(seed, scale):
    torch.manual_seed(seed)
    vectors, values = orthonormal(4, 4), torch.tensor([5.0, 3.0, 1.0, 0.0], dtype=torch.float64)
    spectrum = eigh(vectors * values @ vectors.T * scale)
    torch.testing.assert_close(spectrum.values / scale, values)
    torch.testing.assert_close((spectrum.vectors.T @ vectors).abs(), torch.eye(4).double())


@pytest.mark.parametrize("broken", [fail, answer_nan])
def test_eigh_falls_back_to_svd(monkeypatch, broken):
    rows = randn(9, 5)
    monkeypatch.setattr(torch.linalg, "eigh", broken)
    values, vectors = eigh(rows.T @ rows)
    torch.testing.assert_close(vectors * values @ vectors.T, rows.T @ rows)


def test_eigh_raises_rather_than_answer_nonsense(monkeypatch):
    with pytest.raises(NumericalError, match="NaN"):
        eigh(torch.full((3, 3), torch.nan))
    monkeypatch.setattr(torch.linalg, "eigh", fail)
    monkeypatch.setattr(torch.linalg, "svd", fail)
    with pytest.raises(NumericalError, match="converged"):
        eigh(torch.eye(3) + 1)
    assert eigh(torch.tensor([1.0, 3, 2]).diag()).vectors.argmax(0).tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("share", "total", "rank"),
    [
        (0.5, 10, 1),
        (0.51, 10, 2),
        (0.8, 10, 2),
        (0.95, 10, 3),
        (1, 10, 3),
        (0.5, 20, 0),
        (0.75, 20, 1),
    ],
)
def test_energy_rank(share, total, rank):
    assert energy_rank(torch.tensor([5.0, 3.0, 2.0, 1e-15]).double(), share, total) == rank


@pytest.mark.parametrize(("ratio", "rank"), [(0, 4), (1, 3), (5, 2), (10, 1), (100, 0)])
def test_ratio_rank(ratio, rank):
    assert ratio_rank(torch.tensor([100.0, 10.0, 2.0, 1.0]), ratio, smallest=1.0) == rank


@given(seeds, st.lists(st.integers(1, 7), min_size=1, max_size=5))
def test_a_streamed_covariance_is_the_sum_over_all_rows(seed, counts):
    torch.manual_seed(seed)
    rows, stream = randn(2, sum(counts), 10), CovarianceAccumulator()
    for chunk in rows.clone().split(counts, dim=1):
        stream.add(chunk)
        chunk.zero_()  # as an in-place activation would
    for covariance, group in zip(stream.result(), rows, strict=True):
        torch.testing.assert_close(covariance.dense(), group.T @ group)


@given(seeds, st.integers(1, 14), st.integers(1, 14))
def test_thin_and_dense_covariances_obey_the_dense_formulas(seed, count, other_count):
    torch.manual_seed(seed)
    rows, others, basis = decaying_rows(count, 10), randn(other_count, 10), orthonormal(10, 3)
    covariance, dense = Covariance.of(rows), rows.T @ rows
    rest = torch.eye(10) - basis @ basis.T

    values, vectors = covariance.spectrum()
    assert_orthonormal(vectors)
    torch.testing.assert_close(vectors * values @ vectors.T, dense)
    values, vectors = covariance.spectrum_inside(basis)
    torch.testing.assert_close(vectors.T @ dense @ vectors, values.diag())
    torch.testing.assert_close(covariance.outside(basis).dense(), rest @ dense @ rest)
    torch.testing.assert_close(covariance.normalised().dense(), dense / dense.trace())
    torch.testing.assert_close(covariance.without_rows().dense(), dense)
    total = covariance + Covariance.of(others)
    torch.testing.assert_close(total.dense(), dense + others.T @ others)


@given(seeds, st.lists(st.integers(0, 10), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_the_operator_is_the_dense_formula_in_every_form(seed, ranks, soft, scaled):
    torch.manual_seed(seed)
    draw = torch.rand if soft else torch.ones
    constraints = [
        Constraint(orthonormal(10, rank), draw(rank).double(), 0.3 if scaled else 1.0)
        for rank in ranks
    ]
    steps = randn(len(ranks), 4, 10)
    results = Operator(constraints, CPU, torch.float64).apply_(steps.clone())
    for result, step, constraint in zip(results, steps, constraints, strict=True):
        torch.testing.assert_close(result, constraint.gain * (step - step @ removed_by(constraint)))


@pytest.mark.parametrize(
    ("rank", "strength", "form"), [(2, 1.0, "basis"), (8, 1.0, "complement"), (8, 0.5, "dense")]
)
def test_the_operator_takes_the_cheapest_form(rank, strength, form):
    constraint = Constraint(orthonormal(10, rank), torch.full((rank,), strength).double())
    assert Operator([constraint], CPU, torch.float32).form == form
