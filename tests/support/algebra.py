"""Random matrices and layers, and comparisons of subspaces."""

import torch
from hypothesis import strategies as st
from torch import nn

seeds = st.integers(0, 2**31 - 1)


@st.composite
def convolutions(draw, channels=2, most_groups=3, most_stride=3):
    axes = draw(st.integers(1, 3))
    per_axis = st.tuples(*[st.integers(1, 3)] * axes)
    padding = draw(st.sampled_from(["same", "valid"]) | st.tuples(*[st.integers(0, 2)] * axes))
    groups = draw(st.integers(1, most_groups))
    torch.manual_seed(draw(seeds))
    return (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1](
        channels * groups,
        3 * groups,
        kernel_size=draw(per_axis),
        stride=1 if padding == "same" else draw(st.tuples(*[st.integers(1, most_stride)] * axes)),
        padding=padding,
        dilation=draw(per_axis),
        groups=groups,
        bias=draw(st.booleans()),
        padding_mode=draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    ).double()


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def orthonormal(size, rank):
    return torch.linalg.qr(randn(size, size)).Q[:, :rank]


def decaying_rows(count, size, decay=0.7):
    """Rows whose spectrum falls off as that of real activations does, in random directions."""
    return randn(count, size) * decay ** torch.arange(size) @ orthonormal(size, size).T


def onto(columns):
    """The projector onto a span. Bases are compared through it, as their rotation is arbitrary."""
    return (
        columns @ torch.linalg.pinv(columns, rtol=1e-6) if columns.numel() else columns @ columns.T
    )


def removed_by(constraint):
    return constraint.basis * constraint.strengths @ constraint.basis.T


def assert_orthonormal(basis, atol=1e-10):
    identity = torch.eye(basis.shape[1]).to(basis)
    torch.testing.assert_close(basis.T @ basis, identity, atol=atol, rtol=0)


def assert_same_space(first, second, atol=1e-7):
    torch.testing.assert_close(onto(first), onto(second), atol=atol, rtol=0)


def assert_inside(part, whole, atol=1e-7):
    torch.testing.assert_close(onto(whole) @ part, part, atol=atol, rtol=0)
