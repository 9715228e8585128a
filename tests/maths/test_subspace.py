"""Appendices A and B of the Space Decoupling supplement, transcribed literally."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from avalanche_sd import InputError, Projector
from avalanche_sd.subspace import intersection, subspace_sum
from tests.support.algebra import (
    assert_inside,
    assert_orthonormal,
    assert_same_space,
    orthonormal,
    randn,
    seeds,
)

few = st.integers(0, 4)


def null_space(matrix):
    _, values, right = torch.linalg.svd(matrix)
    return right[int((values > 1e-9).sum()) :].T


def overlapping(seed, shared, only_first, only_second):
    """Two orthonormal bases that meet in ``shared`` dimensions and are oblique elsewhere."""
    torch.manual_seed(seed)
    common = randn(20, shared)
    return [
        torch.linalg.qr(torch.cat([common, randn(20, own)], dim=1)).Q
        @ orthonormal(shared + own, shared + own)
        for own in (only_first, only_second)
    ]


@given(seeds, st.integers(1, 11))
def test_appendix_a_a_step_off_the_feature_space_is_a_step_in_the_null_space(seed, rank):
    torch.manual_seed(seed)
    features, gradient = randn(30, rank) @ orthonormal(12, rank).T, randn(5, 12)
    layer = nn.Linear(12, 5, bias=False).double()
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    projector = Projector(layer, threshold=1.0, samples=None)
    projector.remember([features])
    projector.attach(optimizer)

    before, layer.weight.grad = layer.weight.detach().clone(), gradient.clone()
    optimizer.step()

    null, basis = null_space(features), projector.basis("")
    torch.testing.assert_close(before - layer.weight, gradient @ null @ null.T)
    torch.testing.assert_close(before - layer.weight, gradient - gradient @ basis @ basis.T)


@given(seeds, few, few, few, st.sampled_from([0.999, 0.999999, 1.0]))
def test_appendix_b_intersection_is_the_null_space_of_p_beside_minus_q(seed, a, b, c, min_cosine):
    P, Q = overlapping(seed, a, b, c)
    expected = P @ null_space(torch.cat([P, -Q], dim=1))[: P.shape[1]]

    result = intersection(P, Q, min_cosine)

    assert result.shape == (20, a)
    assert_orthonormal(result)
    assert_same_space(result, expected)


@given(seeds, few, few, few)
def test_appendix_b_sum_appends_the_orthogonalised_rest_of_q(seed, a, b, c):
    P, Q = overlapping(seed, a, b, c)
    left, values, _ = torch.linalg.svd(Q - P @ P.T @ Q, full_matrices=False)
    expected = torch.cat([P, left[:, values > 1e-9]], dim=1)

    result = subspace_sum(P, Q)

    assert result.shape == (20, a + b + c)
    assert_orthonormal(result)
    assert_same_space(result, expected)


@given(seeds, st.integers(0, 8), st.integers(0, 8), st.floats(0.3, 1))
def test_dimensions_of_sum_and_intersection_add_up_at_any_tolerance(seed, p, q, min_cosine):
    torch.manual_seed(seed)
    P, Q = orthonormal(8, p), orthonormal(8, q)
    shared, total = intersection(P, Q, min_cosine), subspace_sum(P, Q, min_cosine)
    assert shared.shape[1] + total.shape[1] == p + q
    assert_inside(shared, P)
    assert_inside(P, total)


@pytest.mark.parametrize(("cosine", "shared"), [(0.9991, 1), (0.9989, 0)])
def test_the_default_tolerance_is_a_cosine_of_0_999(cosine, shared):
    P = torch.tensor([[1.0], [0.0], [0.0]])
    Q = torch.tensor([[cosine], [math.sqrt(1 - cosine**2)], [0.0]])
    assert intersection(P, Q).shape == (3, shared)
    assert subspace_sum(P, Q).shape == (3, 2 - shared)


def test_columns_need_not_be_orthonormal_or_independent(device):
    P, Q = overlapping(0, 2, 3, 3)
    mixed = [(basis @ randn(5, 9) * 100).to(device, torch.float32) for basis in (P, Q)]
    for operation in (intersection, subspace_sum):
        result = operation(*mixed)
        assert (result.dtype, result.device.type) == (torch.float32, device.type)
        assert_same_space(result.cpu().double(), operation(P, Q), atol=1e-4)


@pytest.mark.parametrize("operation", [intersection, subspace_sum])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.eye(3), torch.eye(4)), "one length"),
        ((torch.ones(3), torch.eye(3)), "d x k"),
        ((torch.eye(3), torch.eye(3), 1.5), "min_cosine"),
        ((torch.eye(3) / 0, torch.eye(3)), "finite"),
    ],
)
def test_bad_arguments_are_refused(operation, arguments, message):
    with pytest.raises(InputError, match=message):
        operation(*arguments)
