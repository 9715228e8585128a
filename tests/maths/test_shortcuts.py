"""Each saving of work gives what the plain formula gives."""

import copy

import pytest
import torch
from avalanche.core import SupervisedPlugin
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import pad

from avalanche_sd import AdNS
from avalanche_sd.engine.batches.runner import BatchRunner
from avalanche_sd.engine.batches.tagged import BatchTag, TaggedBatch
from avalanche_sd.engine.capture import capture
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.maths.windows import WindowSums
from avalanche_sd.methods.trgp.region import Region
from avalanche_sd.methods.trgp.rescaling import Rescaling
from avalanche_sd.models import MLP
from avalanche_sd.streams import TensorBatches, permuted_digits
from tests.support.algebra import convolutions, orthonormal, randn, seeds
from tests.support.training import build, weights


def patches_met_by(conv, images):
    """From the module itself: with an identity for its kernel, its outputs are its patches."""
    twin, size = copy.deepcopy(conv), conv.weight[0].numel()
    twin.weight = nn.Parameter(torch.eye(size).to(images).view(size, *conv.weight.shape[1:]))
    twin.bias = None
    rows = twin(images).detach().movedim(1, -1).reshape(-1, size)
    return pad(rows, (0, int(conv.bias is not None)), value=1)


@given(convolutions(channels=8, most_groups=1, most_stride=1), st.integers(0, 2))
def test_the_covariance_from_whole_images_is_that_of_their_patches(conv, slack):
    extents = [d * (k - 1) + 1 for d, k in zip(conv.dilation, conv.kernel_size, strict=True)]
    small = [max(extent, 3) + slack for extent in extents]
    # The first batch may have too few rows for this path, and the last has another shape.
    shapes = [(1, small), (220, small), (3, small), (2, [length + 1 for length in small])]
    batches = [randn(count, 8, *lengths) for count, lengths in shapes]
    summed, add = [], WindowSums.add
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WindowSums, "add", lambda *args: summed.append(add(*args)))
        captured = capture(BatchRunner(conv), list(find_layers(conv).values()), batches)

    rows = torch.cat([patches_met_by(conv, batch) for batch in batches])
    torch.testing.assert_close(captured.covariances[""][0].dense(), rows.T @ rows)
    assert len(summed) >= 3 or conv.weight[0, 0].numel() == 1


columns = st.sets(st.integers(0, 5), max_size=6).map(sorted)


@given(seeds, st.lists(st.tuples(columns, columns), min_size=1, max_size=3))
def test_a_region_is_the_sum_of_its_tasks_terms(seed, spaces):
    torch.manual_seed(seed)
    bases, rows = [orthonormal(9, 6) for _ in range(2)], randn(2, 4, 9)
    offsets = [randn(2, *[max(map(len, space))] * 2) for space in spaces]
    expected = rows.clone()
    for space, offset in zip(spaces, offsets, strict=True):
        for group, own in enumerate(space):
            basis = bases[group][:, own]
            expected[group] += rows[group] @ basis @ offset[group, : len(own), : len(own)] @ basis.T
    region = Region(bases, spaces, rows)
    torch.testing.assert_close(region.scale_weight(rows, offsets), expected)
    # Inputs are scaled only in linear layers, which have one group.
    region = Region(bases[:1], [space[:1] for space in spaces], rows)
    transposed = [o[:1, : len(s[0]), : len(s[0])].mT for o, s in zip(offsets, spaces, strict=True)]
    torch.testing.assert_close(region.scale_inputs(rows[0], transposed), expected[0])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [(), (3,), (2, 3), (50,)])
def test_scaling_a_layers_inputs_or_its_weight_is_the_same(rows, bias):
    module, inputs = nn.Linear(8, 20, bias=bias).double(), randn(*rows, 8)
    basis, offset = orthonormal(8 + bias, 4), randn(1, 4, 4).requires_grad_()
    region = Region([basis], [[[0, 1, 2, 3]]], like=basis)
    Rescaling(find_layers(module)[""], region, [offset]).hook()
    actual = module(inputs)

    weight = torch.column_stack(list(module.parameters()))
    weight = weight + weight @ basis @ offset[0] @ basis.T
    expected = pad(inputs, (0, int(bias)), value=1) @ weight.T
    leaves = [offset, *module.parameters()]
    results = [(y, torch.autograd.grad(y.sin().sum(), leaves)) for y in (actual, expected)]
    torch.testing.assert_close(*results)


class Doubling(SupervisedPlugin):
    def before_forward(self, strategy, **kwargs):
        strategy.mbatch[0] = 2 * strategy.mbatch[0]


@pytest.mark.parametrize("plugins", [[], [Doubling()]], ids=["as loaded", "edited"])
def test_stored_logits_teach_as_the_teacher_itself_does(plugins):
    results, passes = [], []
    for store in (True, False):
        torch.manual_seed(0)
        stream, model = permuted_digits(tasks=2, validation=0.9).train_stream, MLP(256)
        options = {"head_epochs": 1, "train_epochs": 3, "frobenius_gain": False}
        strategy = build(
            AdNS, model, store_logits=store, plugins=[TensorBatches(), *plugins], **options
        )
        passes.append([])
        model.register_forward_hook(lambda *_: passes[-1].append(1))
        strategy.train(stream)
        results.append(weights(model))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    assert (len(passes[0]) < len(passes[1])) == (not plugins)


def test_a_batch_forgets_its_origin_once_it_is_changed():
    batches = [TaggedBatch([torch.ones(2), torch.ones(2)], BatchTag(task=3)) for _ in range(4)]
    batches[1][0] = torch.ones(2)
    batches[2][1].add_(1)
    batches[3].append(torch.ones(2))
    assert [batch.tag for batch in batches] == [BatchTag(task=3), None, None, None]
