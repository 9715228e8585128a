"""Whatever the geometry, a layer's weight times its rows must be the layer's output."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from avalanche_sd.engine.batches.runner import BatchRunner
from avalanche_sd.engine.capture import capture
from avalanche_sd.engine.layers import conv, find_layers
from tests.support.algebra import convolutions, randn


def assert_rows_explain_outputs(module, inputs, channel_axis):
    """``W C Wᵀ`` is the covariance of the outputs only if ``C`` has the right rows."""
    (layer,) = find_layers(module).values()
    covariances = capture(BatchRunner(module), [layer], [inputs]).covariances[""]
    outputs = module(inputs).movedim(channel_axis, 0).reshape(len(layer.weight), -1)
    groups = zip(
        layer.join(layer.parameters), covariances, outputs.chunk(layer.groups), strict=True
    )
    for weight, covariance, output in groups:
        torch.testing.assert_close(weight @ covariance.dense() @ weight.T, output @ output.T)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(convolutions(), st.booleans())
def test_convolutions(module, batched):
    shape = (module.in_channels, *(8, 7, 9)[: len(module.kernel_size)])
    inputs = randn(2, *shape) if batched else randn(*shape)
    assert_rows_explain_outputs(module, inputs, channel_axis=int(batched))


def test_patches_are_cut_in_chunks(monkeypatch):
    monkeypatch.setattr(conv, "CHUNK", 1)
    assert_rows_explain_outputs(nn.Conv2d(2, 20, 3).double(), randn(5, 2, 6, 6), channel_axis=1)


@given(st.lists(st.integers(1, 3), max_size=3), st.booleans())
def test_linear_layers_on_inputs_of_any_rank(leading, bias):
    module = nn.Linear(5, 7, bias=bias).double()
    assert_rows_explain_outputs(module, randn(*leading, 5), channel_axis=-1)


def test_layers_are_found_by_type_at_any_depth():
    class Mine(nn.Linear):
        pass

    model = nn.ModuleDict(
        {"bn": nn.Conv2d(3, 4, 2), "fc": nn.BatchNorm2d(4), "deep": nn.Sequential(Mine(4, 2))}
    )
    sizes = {name: layer.size for name, layer in find_layers(model).items()}
    assert sizes == {"bn": 3 * 2 * 2 + 1, "deep.0": 4 + 1}
