"""The input-side projection must equal the plain formula, or step aside."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from avalanche_sd import Projector, SpaceDecoupling
from tests.support.algebra import onto, seeds
from tests.support.costs import watching_the_fast_path
from tests.support.training import relative_change


def one_step(loss_of, *, bias=False, slack=0.3, rows=3, rank=12, device="cpu", dtype=torch.float64):
    """Checks a step against ``G - G U diag(s) Uᵀ``, and tells whether it took the fast path."""
    layer = nn.Linear(40, 200, bias=bias).to(device, dtype)
    old, inputs = (torch.randn(count, 40).to(layer.weight) for count in (rank, rows))
    soft = SpaceDecoupling(plasticity_epsilon=1, plasticity_zeta=slack, strength="constant")
    projector = Projector(layer, threshold=1.0, decoupling=soft if slack else None)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)

    def joined(part):
        return torch.column_stack([part(parameter) for parameter in layer.parameters()]).double()

    loss_of(layer, inputs.clone()).backward()
    gradient, before = joined(lambda each: each.grad), joined(lambda each: each.detach().clone())
    optimizer.zero_grad()

    projector.remember([old])
    projector.attach(optimizer)
    with watching_the_fast_path() as taken:
        projector.step(optimizer, loss_of(layer, inputs.clone()))

    protected = onto(nn.functional.pad(old.double(), (0, int(bias)), value=1).T)
    expected = gradient - (1 - slack) * gradient @ protected
    step = before - joined(lambda each: each.detach())
    torch.testing.assert_close(step.to(dtype), expected.to(dtype))
    return taken == [True]


def plain(layer, inputs):
    return layer(inputs).sin().sum()


def activation_in_place(layer, inputs):
    return layer(inputs).relu_().square().sum()


def inputs_need_gradients(layer, inputs):
    return plain(layer, inputs.requires_grad_())


def another_forward_without_backward(layer, inputs):
    loss = plain(layer, inputs)
    layer(inputs + 1)
    return loss


def sequences(layer, inputs):
    return plain(layer, torch.stack([inputs, inputs + 1]))


def functional(layer, inputs):
    return nn.functional.linear(inputs, layer.weight, layer.bias).sin().sum()


def weight_penalty(layer, inputs):
    return plain(layer, inputs) + layer.weight.square().sum()


def used_twice(layer, inputs):
    return (layer(inputs) * layer(inputs + 1)).sum()


def used_functionally_too(layer, inputs):
    return (layer(inputs) * ((inputs + 1) @ layer.weight.T)).sum()


def accumulated(layer, inputs):
    plain(layer, inputs).backward()
    return plain(layer, inputs + 1)


def hooked(layer, inputs):
    layer.weight.register_hook(torch.sign)
    return plain(layer, inputs)


def clipped_on_arrival(layer, inputs):
    layer.weight.register_post_accumulate_grad_hook(lambda part: [part.grad.clamp_(-1, 1), None][1])
    return plain(layer, inputs)


def recomputed(layer, inputs):
    return checkpoint(layer, inputs, use_reentrant=False).sin().sum()


def used_out_of_sight_too(layer, inputs):
    hidden = checkpoint(layer, (inputs + 1).requires_grad_(), use_reentrant=True)
    return (layer(inputs) * hidden).sum()


def scaled_product(layer, inputs):
    bias = inputs.new_zeros(200) if layer.bias is None else layer.bias
    return torch.addmm(bias, inputs, layer.weight.t(), beta=2).sin().sum()


@given(seeds, st.booleans(), st.sampled_from([0.0, 0.3]), st.integers(1, 60), st.integers(4, 34))
def test_it_equals_the_formula(seed, bias, slack, rows, rank):
    torch.manual_seed(seed)
    assert one_step(plain, bias=bias, slack=slack, rows=rows, rank=rank)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    "loss_of",
    [
        plain,
        activation_in_place,
        inputs_need_gradients,
        another_forward_without_backward,
        sequences,
        functional,
    ],
)
def test_it_is_taken_while_the_gradient_is_one_product(loss_of, bias, device):
    assert one_step(loss_of, bias=bias, device=device)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    "loss_of",
    [
        weight_penalty,
        used_twice,
        used_functionally_too,
        accumulated,
        hooked,
        clipped_on_arrival,
        recomputed,
        used_out_of_sight_too,
        scaled_product,
    ],
)
def test_it_steps_aside_for_any_other_gradient(loss_of, bias, device):
    assert not one_step(loss_of, bias=bias, device=device)


def test_it_steps_aside_where_the_formula_is_cheaper():
    assert not one_step(plain, rows=200)


@pytest.fixture(params=["bfloat16", "float16", "tf32"])
def rounding(request, device):
    """Gives a block in which products are rounded. The backward pass is inside it too."""
    if request.param != "tf32":
        yield torch.autocast(device.type, getattr(torch, request.param))
        return
    torch.set_float32_matmul_precision("high")
    yield nullcontext()
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("nested", [False, True], ids=["", "nested"])
@pytest.mark.parametrize("slack", [0.0, 0.3])
@pytest.mark.parametrize("bias", [False, True])
def test_its_products_are_exact_where_autograd_rounds(
    rounding, bias, slack, nested, device, fast_steps
):
    layer = nn.Linear(40, 200, bias=bias).to(device)
    old = torch.randn(12, 40, device=device)
    # These are whole numbers, which every precision holds. The sums of their products are not.
    inputs, deltas = (torch.randint(-99, 99, (30, n), device=device).float() for n in (40, 200))
    soft = SpaceDecoupling(plasticity_epsilon=1, plasticity_zeta=slack, strength="constant")
    projector = Projector(layer, threshold=1.0, decoupling=soft if slack else None)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    projector.remember([old])
    projector.attach(optimizer)
    before = torch.column_stack(list(layer.parameters())).detach().double()

    rows, old = (nn.functional.pad(x.double(), (0, int(bias)), value=1) for x in (inputs, old))
    gradient = deltas.double().T @ rows
    with rounding:
        loss = (layer(inputs) * deltas).sum()
        if nested:  # this adds 1 to each entry of the gradient, out of the graph's sight
            anchor = torch.zeros((), device=device, requires_grad=True)
            total = lambda zero: zero + sum(each.sum() for each in layer.parameters())  # noqa: E731
            loss, gradient = loss + checkpoint(total, anchor, use_reentrant=True), gradient + 1
        projector.step(optimizer, loss)

    assert fast_steps == [not nested]
    step = before - torch.column_stack(list(layer.parameters())).detach().double()
    expected = gradient - (1 - slack) * gradient @ onto(old.T)
    assert relative_change(step, expected) < 2e-6


def test_an_overwritten_input_is_still_an_error():
    layer, inputs = nn.Linear(4, 20), torch.randn(3, 4)
    optimizer, projector = torch.optim.SGD(layer.parameters(), lr=1.0), Projector(layer)
    projector.remember([torch.randn(1, 4)])
    projector.attach(optimizer)
    loss = plain(layer, inputs)
    inputs.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        projector.step(optimizer, loss)
