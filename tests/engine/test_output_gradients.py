"""A method that asks gets ``Σ JᵀJ`` for each layer's output, whatever kind of layer it is."""

from dataclasses import make_dataclass

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

from avalanche_sd import InputError, NumericalError, Projector
from avalanche_sd.engine.capture import output_gradients
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.methods import GPMMethod, Method
from avalanche_sd.utils.nested import map_tensors
from tests.support.training import relative_change, small_mlp, traces, weights
from tests.support.zoo import ZOO, Einsum, Lambda, bert, llama, run

pytestmark = pytest.mark.filterwarnings("ignore:.*will not learn")


Output = make_dataclass("Output", ["values", "classes"])


def seen_in(model, batches, **calls):
    """By layer, each group's dense covariance of output gradients, or ``None``."""
    seen = {}

    class Watching(Method):
        uses_output_gradients = True

        def remember(self, memory, covariance, at):
            own = at.output_gradients
            seen.setdefault(at.layer, []).append(None if own is None else own.dense())
            return memory

    Projector(model, Watching(samples=None)).remember(batches, **calls)
    return seen


def by_the_bias(model, layer, inputs):
    """``JᵀJ`` for a layer that is applied to one row, whose bias thus moves just its output."""
    outputs = run(model.eval(), inputs).flatten()
    rows = [torch.autograd.grad(each, layer.bias, retain_graph=True)[0] for each in outputs]
    return [each.T @ each for each in torch.stack(rows).double().cpu().chunk(layer.groups, 1)]


def one_output(*layers):
    """With one output, the random signs cancel."""
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(1))


def cross_attention(**options):
    def attend(self, x):
        keys = x[:, :, : self.attention.kdim]
        return self.attention(x, keys.sin(), keys.cos())[0].tanh()

    # With the further zero key, a single token's attention depends on its query and key.
    attention = nn.MultiheadAttention(8, 2, add_zero_attn=True, batch_first=True, **options)
    return Lambda(attend, attention=attention)


ONE_ROW = {
    "linear": (lambda: one_output(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 6), nn.Tanh()), [5]),
    "in place": (lambda: one_output(nn.Linear(5, 7), nn.ELU(inplace=True)), [1, 5]),
    "batch norm": (lambda: one_output(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh()), [2, 3, 3]),
    "groups": (lambda: one_output(nn.Conv1d(4, 6, 3, groups=2), nn.Tanh()), [4, 3]),
    "conv3d": (lambda: one_output(nn.Conv3d(2, 3, 2), nn.Tanh()), [2, 2, 2, 2]),
    "attention": (lambda: one_output(cross_attention()), [1, 8]),
}


@pytest.mark.parametrize("name", ONE_ROW)
def test_the_covariance_is_that_of_the_jacobians(name, device):
    build, shape = ONE_ROW[name]
    model, inputs = build().double().to(device), torch.randn(6, *shape).double().to(device)
    model(inputs)
    seen, layers = seen_in(model, inputs.split(4)), find_layers(model)
    assert seen.keys() == layers.keys()
    for name, layer in layers.items():
        each_example = [by_the_bias(model, layer, example) for example in inputs.split(1)]
        expected = [sum(group) for group in zip(*each_example, strict=True)]
        torch.testing.assert_close(seen[name], expected)


def test_attention_with_separate_weights_has_the_gradients_of_the_packed_one():
    packed, inputs = one_output(cross_attention(bias=False)).double(), torch.randn(5, 3, 8).double()
    packed(inputs)
    separate = nn.Sequential(cross_attention(bias=False, kdim=7, vdim=7).double(), *packed[1:])
    first, second = packed[0].attention, separate[0].attention
    with torch.no_grad():
        first.in_proj_weight[8:, 7] = 0
        for name, rows in zip("qkv", first.in_proj_weight.chunk(3), strict=True):
            weight = getattr(second, f"{name}_proj_weight")
            weight.copy_(rows[:, : weight.shape[1]])
        second.out_proj.weight.copy_(first.out_proj.weight)
    seen = seen_in(separate, [inputs])
    own = [seen[f"0.attention.{name}_proj"][0] for name in "qkv"]
    torch.testing.assert_close(own, seen_in(packed, [inputs])["0.attention"])


def test_a_convolution_gives_a_row_for_each_position():
    model, inputs = one_output(nn.Conv2d(2, 3, 2), nn.Tanh()).double(), torch.randn(4, 2, 4, 5)
    model(inputs := inputs.double())
    gradient = jacobian(lambda hidden: model[1:](hidden).sum(), model[0](inputs))
    expected = torch.einsum("bihw,bjhw->ij", gradient, gradient)
    torch.testing.assert_close(seen_in(model, [inputs])["0"], [expected])


@pytest.mark.parametrize(
    "pack",
    [
        lambda y: y,
        lambda y: y.split([1, 2], 1),
        lambda y: {"logits": None, "first": y[:, :2], "rest": Output(y[:, 2:], y.argmax(1))},
        lambda y: {"a": y[:, :2], "b": y[:, 2:], "loss": 9 * y},
    ],
    ids=["tensor", "tuple", "dataclass", "dict"],
)
def test_every_output_counts_alike_even_where_a_softmax_would_be_saturated(pack):
    layers = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
    layers[1].bias.data[0] = 100
    model, weight = Lambda(lambda self, x: pack(self.layers(x)), layers=layers), layers[1].weight
    (seen,) = seen_in(model, [torch.randn(4000, 4)])["layers.0"]
    assert relative_change(seen, 4000 * (weight.T @ weight).detach().double()) < 0.05


def test_a_registered_layer_has_that_covariance_on_average():
    model = nn.Sequential(Einsum(30, 4), nn.Linear(4, 1))
    inputs = 3 * nn.functional.normalize(torch.randn(1600, 30))
    before_tanh = inputs @ model[0].kernel + model[0].shift
    rows = ((1 - before_tanh.tanh() ** 2) * model[1].weight).detach().double()
    assert relative_change(seen_in(model, inputs.split(8))["0"][0], rows.T @ rows) < 0.05


def test_a_layer_that_is_too_wide_keeps_the_leading_directions_in_a_thin_form(monkeypatch):
    model, inputs = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 2)), torch.randn(900, 4)
    (exact,) = seen_in(model, inputs.split(300))["0"]
    monkeypatch.setattr(output_gradients, "WIDEST", 599)
    (sketched,) = seen_in(model, inputs.split(300))["0"]
    assert 0 < relative_change(sketched, exact) < 0.2


def test_few_examples_run_again_so_that_chance_does_not_rank_the_outputs():
    (seen,) = seen_in(nn.Linear(3, 50), [torch.randn(40, 3)])[""]
    assert relative_change(seen, 40 * torch.eye(50).double()) < 0.25  # one pass gives 1.1


def test_activation_checkpointing_changes_nothing():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).double()
    inputs = torch.randn(300, 4, 8).double()
    calls = block, lambda x: checkpoint(block, x, use_reentrant=False)
    torch.testing.assert_close(*(seen_in(block, [inputs], forward=call) for call in calls))


def test_class_logits_are_not_taken_for_tokens():
    model, tokens = bert(num_labels=6), torch.randint(3, 50, (2, 6))
    mask = torch.tensor([[1] * 6, [1] * 3 + [0] * 3])
    (seen,) = seen_in(model, [{"input_ids": tokens, "attention_mask": mask}])["classifier"]
    assert seen.diagonal().tolist() == pytest.approx([2] * 6)


def test_padding_does_not_count():
    model, tokens = llama().double(), torch.randint(3, 50, (2, 6))
    mask = torch.tensor([[1] * 6, [1] * 3 + [0] * 3])
    seen = seen_in(model, [{"input_ids": tokens, "attention_mask": mask}])
    assert seen["lm_head"][0].trace() == pytest.approx(9 * 50)


@pytest.mark.parametrize("name", ZOO)
def test_each_projected_layer_of_any_model_gets_them_and_nothing_stays(name, device, monkeypatch):
    monkeypatch.setattr(output_gradients, "MOST_PASSES", 2)
    model = ZOO[name].build().to(device)
    run(model, inputs := map_tensors(lambda x: x.to(device), ZOO[name].inputs()))
    before, values, layers = traces(model), weights(model), find_layers(model)
    for layer, groups in seen_in(model, [inputs]).items():
        if "lora_A" in layer:
            assert groups == [None]
        else:
            assert [len(each) for each in groups] == [layers[layer].outputs] * layers[layer].groups
    assert traces(model) == before
    torch.testing.assert_close(weights(model), values, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_they_are_unknown_where_no_gradient_arrives():
    def forward(self, x):
        return self.last(self.cut(x).detach() + self.rounded(x).round())

    parts = {name: nn.Linear(3, 3) for name in ("cut", "rounded", "last")}
    seen = seen_in(Lambda(forward, **parts), [torch.randn(5, 3)])
    assert seen["cut"] == seen["rounded"] == [None]
    assert seen["last"][0].trace() == pytest.approx(15)


def test_a_method_that_does_not_ask_costs_no_backward_pass(monkeypatch):
    class Plain(GPMMethod):
        def remember(self, memory, covariance, at):
            assert at.output_gradients is None
            return super().remember(memory, covariance, at)

    monkeypatch.setattr("torch.autograd.grad", None)
    projector = Projector(small_mlp(), Plain(softness=0.01))
    projector.remember([torch.randn(5, 24)])
    assert projector.state_dict()["tasks"] == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (torch.Tensor.detach, InputError, "needs the gradients of the model's output"),
        (lambda y: (0 * y).sqrt(), NumericalError, "gradient at layer '0' holds NaN"),
    ],
)
def test_an_output_without_usable_gradients_is_refused(change, error, message):
    model = small_mlp()
    projector = Projector(model, softness=0.01, two_sided=True)
    with pytest.raises(error, match=message):
        projector.remember([torch.randn(5, 24)], forward=lambda x: change(model(x)))
    assert projector.state_dict()["tasks"] == 0
