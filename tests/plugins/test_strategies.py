import copy

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.models import MTSimpleMLP, SimpleMLP
from avalanche.training import AGEM, EWC, LwF, Naive, Replay
from torch.optim import SGD, Adam
from torch.utils.data import TensorDataset

from avalanche_sd import GPM, GPMPlugin, InputError, Projector, SpaceDecoupling
from avalanche_sd.models import MLP
from avalanche_sd.protocol import TrainingProtocol
from avalanche_sd.streams import permuted_digits
from tests.support.training import (
    EXACT,
    assert_equal_weights,
    build,
    predict,
    relative_change,
    small_mlp,
    train,
    weights,
)


@pytest.fixture(scope="module")
def digits():
    return permuted_digits(3, validation=0.8)


def tiny_benchmark(**options):
    """Three tasks of eight examples in 24 dimensions, so that each leaves room for the next."""
    dataset = TensorDataset(torch.randn(24, 24), torch.arange(24) % 6)
    dataset.targets = dataset.tensors[1].tolist()
    options = {"task_labels": False, "class_ids_from_zero_in_each_exp": True} | options
    return nc_benchmark(dataset, dataset, 3, shuffle=False, **options)


def drift_of_first_task(strategy, stream, forward=predict):
    inputs = torch.stack([example[0] for example in stream[0].dataset]).to(strategy.device)
    strategy.train(stream[0])
    outputs, before = forward(strategy.model, inputs), weights(strategy.model)
    strategy.train(stream[1:])
    name, first_weight = next(strategy.model.named_parameters())
    assert relative_change(first_weight, before[name]) > 1e-3
    return relative_change(forward(strategy.model, inputs), outputs)


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])
def test_avalanches_fast_path_equals_the_plain_loop(digits, decoupling, fast_steps):
    settings = {"threshold": 0.95, "threshold_step": 0.01, "decoupling": decoupling, "seed": 3}
    model = MLP(256, hidden=(100, 100))
    twin = copy.deepcopy(model)

    strategy = build(GPM, model, train_mb_size=16, **settings)
    strategy.train(digits.train_stream, shuffle=False)
    assert any(fast_steps)

    optimizer, projector = SGD(twin.parameters(), lr=0.1), Projector(twin, **settings)
    projector.attach(optimizer)
    for experience in digits.train_stream:
        loader = torch.utils.data.DataLoader(experience.dataset, batch_size=16)
        for batch in loader:
            train(twin, optimizer, batch, steps=1)
        projector.remember(loader)

    assert projector.dimensions() == strategy.projector.dimensions()
    torch.testing.assert_close(weights(twin), weights(model))


def test_the_first_task_trains_as_naive_does(digits):
    models = []
    for kind in (Naive, GPM):
        torch.manual_seed(0)
        models.append(MLP(256))
        build(kind, models[-1]).train(digits.train_stream[0])
    assert_equal_weights(*models)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Naive, {}),
        (Replay, {"mem_size": 8}),
        (EWC, {"ewc_lambda": 1.0}),
        (LwF, {"alpha": 1.0, "temperature": 2.0}),
        (AGEM, {"patterns_per_exp": 8, "sample_size": 8}),
    ],
)
@pytest.mark.parametrize("adaptive", [False, True])
def test_the_plugin_protects_inside_other_strategies(kind, options, adaptive, device):
    model, stream = small_mlp(), tiny_benchmark().train_stream
    optimizer = Adam(model.parameters(), lr=0.01) if adaptive else None
    options = {"plugins": [GPMPlugin(**EXACT)], "train_epochs": 10, "device": device} | options
    assert drift_of_first_task(build(kind, model, optimizer, **options), stream) < 1e-4


def test_without_the_plugin_the_first_task_drifts():
    strategy = build(Naive, small_mlp(), train_epochs=10)
    assert drift_of_first_task(strategy, tiny_benchmark().train_stream) > 0.1


@pytest.mark.parametrize("callback", ["after_backward", "before_update"])
def test_another_plugins_edits_are_kept_and_projected(callback, fast_steps):
    def add_noise(self, strategy, **kwargs):
        for parameter in strategy.model.parameters():
            parameter.grad.data += 0.1 * torch.randn_like(parameter)

    editor = type("Editor", (SupervisedPlugin,), {callback: add_noise})()
    strategy = build(Naive, small_mlp(), plugins=[GPMPlugin(**EXACT), editor], train_mb_size=2)
    assert drift_of_first_task(strategy, tiny_benchmark().train_stream) < 1e-4
    assert not any(fast_steps)


def test_gradients_are_projected_by_the_end_of_after_backward():
    shares = []

    class Reader(SupervisedPlugin):
        def after_update(self, strategy, **kwargs):
            gradient = strategy.model[0].weight.grad
            shares.append(
                float((gradient @ strategy.projector.basis("0")).norm() / gradient.norm())
            )

    strategy = build(GPM, small_mlp(bias=False), plugins=[Reader()], **EXACT)
    strategy.optimizer.step = lambda: None  # and so without the step's own hooks
    strategy.train(tiny_benchmark().train_stream[:2])
    assert 0 < shares[-1] < 1e-5


def test_avalanches_growing_heads_are_protected():
    model = MTSimpleMLP(input_size=24, hidden_size=48)
    strategy = build(GPM, model, train_epochs=10, **EXACT)
    stream = tiny_benchmark(task_labels=True).train_stream
    assert (
        drift_of_first_task(strategy, stream, lambda model, x: model.eval()(x, 0).detach()) < 1e-4
    )
    assert {name for name in strategy.projector.dimensions() if "classifiers" in name} == {
        f"classifier.classifiers.{task}.classifier" for task in range(3)
    }


def test_a_shared_head_is_protected_on_a_class_incremental_stream():
    strategy = build(GPM, SimpleMLP(6, 24, 48), train_epochs=10, class_incremental=False, **EXACT)
    stream = tiny_benchmark(class_ids_from_zero_in_each_exp=False).train_stream
    assert drift_of_first_task(strategy, stream) < 1e-4


def test_bases_come_from_the_restored_weights_whatever_the_order_of_plugins():
    benchmark = tiny_benchmark()
    # The validation labels are noise, so that an early epoch is the best.
    protocol = TrainingProtocol(tiny_benchmark().test_stream, keep="best")
    strategy = build(Naive, small_mlp(), plugins=[GPMPlugin(**EXACT), protocol], train_epochs=20)
    assert drift_of_first_task(strategy, benchmark.train_stream) < 1e-4


def test_a_plugins_state_loads_before_it_has_a_model():
    stream, first = tiny_benchmark().train_stream, build(GPM, small_mlp(), **EXACT)
    first.train(stream[0])
    inputs = torch.stack([example[0] for example in stream[0].dataset])
    outputs, plugin = predict(first.model, inputs), GPMPlugin(**EXACT)
    plugin.projector.load_state_dict(first.projector.state_dict())
    build(Naive, first.model, plugins=[plugin], train_epochs=10).train(stream[1])
    assert relative_change(predict(first.model, inputs), outputs) < 1e-4


def test_two_projection_plugins_are_refused():
    with pytest.raises(InputError, match="Drop one"):
        build(GPM, small_mlp(), plugins=[GPMPlugin()]).train(tiny_benchmark().train_stream)
