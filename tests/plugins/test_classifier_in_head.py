"""After class-incremental training, a model's parameters alone predict."""

import copy
import io
import shutil

import pytest
import torch
from avalanche.benchmarks import ni_benchmark, split_online_stream
from avalanche.core import SupervisedPlugin
from avalanche.models.cosine_layer import CosineIncrementalClassifier
from avalanche.training import Naive, Replay
from torch import nn

from avalanche_sd import (
    GPM,
    GPMSD,
    AdamNSCL,
    ClassIncrementalPlugin,
    GPMPlugin,
    InputError,
    SpaceDecoupling,
    WeightMerging,
    load_checkpoint,
    load_run,
    save_checkpoint,
)
from avalanche_sd.maths.class_statistics import ClassStatistics, ridge_classifier
from avalanche_sd.methods import Constraint, GPMMethod
from avalanche_sd.plugins import ProjectionPlugin
from avalanche_sd.plugins.class_incremental.plugin import classifier_of
from tests.support import ROOT
from tests.support.algebra import randn
from tests.support.scenarios import accuracy, blobs, network, split
from tests.support.training import (
    EXACT,
    assert_equal_weights,
    build,
    predict,
    relative_change,
    traces,
)

pytestmark = pytest.mark.filterwarnings("ignore:These layers are full")
STORED = ROOT / "tests/stored/format-2/classifier-1"
HEADS = {
    "linear": lambda: nn.Linear(20, 6),
    "no bias": lambda: nn.Linear(20, 6, bias=False),
    "cosine": lambda: CosineIncrementalClassifier(20),
}


def with_head(kind):
    return nn.Sequential(
        nn.Sequential(nn.Linear(12, 20), nn.BatchNorm1d(20), nn.Tanh()), HEADS[kind]()
    )


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("head", ["linear", "no bias"])
@pytest.mark.parametrize("kind", [GPM, GPMSD])
def test_saved_copied_exported_and_scripted_models_agree_with_eval(kind, head):
    data, model, loaded = blobs(), with_head(head), with_head(head)
    benchmark, strategy, x = split(data), build(kind, model), data.tensors[0]
    strategy.train(benchmark.train_stream[:2])
    assert set(predict(model, x).argmax(1).tolist()) == classifier_of(strategy).classes
    strategy.train(benchmark.train_stream[2])
    loaded.load_state_dict(model.state_dict())
    exported = strategy.projector.export(2)
    assert traces(model) == traces(loaded)
    torch.save(exported, file := io.BytesIO())
    assert b"avalanche" not in file.getvalue()
    model.train()[1](torch.randn(2, 20, requires_grad=True)).sum().backward()  # as for saliency
    strategy.eval(benchmark.test_stream)
    for other in (loaded, exported, copy.deepcopy(model), torch.jit.script(exported)):
        assert torch.equal(other.eval()(x), predict(model, x))
    assert accuracy(loaded, data) > 0.95


def test_evaluation_keeps_weights_that_were_loaded_since():
    benchmark, strategy = split(blobs()), build(GPM, network())
    strategy.train(benchmark.train_stream[0])
    earlier = copy.deepcopy(strategy.model)
    strategy.train(benchmark.train_stream[1])
    strategy.model.load_state_dict(earlier.state_dict())
    strategy.eval(benchmark.test_stream)
    assert_equal_weights(strategy.model, earlier)


@pytest.mark.parametrize("head", HEADS)
def test_evaluation_and_resuming_change_no_result(head, tmp_path):
    data, path = blobs(), tmp_path / "state.pt"
    benchmark = split(data)  # its classes are shuffled
    whole, resumed = (build(GPMSD, with_head(head)) for _ in range(2))
    for experience in benchmark.train_stream[:2]:
        whole.train(experience)
        whole.eval(benchmark.test_stream)
    save_checkpoint(whole, path)
    whole.train(benchmark.train_stream[2])
    resumed.train(benchmark.train_stream[load_checkpoint(resumed, path, benchmark.train_stream) :])
    assert_equal_weights(whole.model, resumed.model)
    assert accuracy(whole.model, data) > 0.95


@pytest.mark.parametrize("kind", [GPM, GPMSD])
def test_batch_norm_goes_on_normalising_batches_and_keeps_its_statistics(kind):
    stream, model, means = split(blobs(2)).train_stream, with_head("linear"), []
    x = torch.stack([example[0] for example in stream[0].dataset])
    strategy = build(kind, model, train_epochs=5, **EXACT)
    strategy.train(stream[0])
    norm, before = model[0][1], predict(model[0], x)
    stored = norm.running_mean.clone()

    def record(_, __, output):
        means.extend([output.mean(0) - norm.bias] * model.training)

    with norm.register_forward_hook(record):
        strategy.train(stream[1])
    assert torch.stack(means).abs().max() < 1e-5
    assert torch.equal(norm.running_mean, stored)
    assert kind is GPMSD or relative_change(predict(model[0], x), before) < 1e-4


def test_running_statistics_stay_where_norm_layers_go_on_learning():
    stream, model = split(blobs()).train_stream, with_head("linear")
    strategy = build(AdamNSCL, model)
    strategy.train(stream[0])
    before = copy.deepcopy(model[0][1])
    strategy.train(stream[1])
    assert torch.equal(model[0][1].running_var, before.running_var)
    assert not torch.equal(model[0][1].weight, before.weight)


@pytest.mark.filterwarnings("ignore:.*are not protected")
@pytest.mark.parametrize("projection", [[], [GPMPlugin]])
def test_by_default_the_statistics_follow_features_that_move(projection):
    class Doubling(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            strategy.model[0].weight.data *= 2

    data, errors = blobs(), []
    for options in ({}, {"drift_ridge": None}):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 3, bias=False), nn.Linear(3, 3), nn.Linear(3, 6))
        own = [kind(exclude=["0"]) for kind in projection]
        plugins = [Doubling(), plugin := ClassIncrementalPlugin(**options), *own]
        build(Naive, model, plugins=plugins).train(split(data).train_stream)
        true = ClassStatistics.of(predict(model[:2], data.tensors[0]), data.tensors[1])
        errors.append(relative_change(plugin.state_dict()["statistics"]["means"], true.means))
    assert errors[0] < 0.9 * errors[1]


class Halved(GPMMethod):
    def constrain(self, memory):
        return Constraint(memory["basis"], super().constrain(memory).strengths / 2)


class OwnMerging(WeightMerging):
    pass


@pytest.mark.filterwarnings("ignore:.*are not protected")
@pytest.mark.parametrize(
    ("settings", "ridge"),
    [
        ({}, None),
        ({"softness": 0.1}, 0.1),
        ({"decoupling": SpaceDecoupling()}, 0.1),
        ({"hold_norms": False}, 0.1),
        ({"method": "sgp", "alpha": 1}, 0.1),
        ({"method": Halved}, 0.1),
        ({"extensions": [WeightMerging(coefficient="1/t")]}, 0.1),
        ({"extensions": [OwnMerging(coefficient="1/t")]}, 0.1),
    ],
)
def test_drift_is_corrected_unless_a_hard_projection_holds_every_layer(settings, ridge):
    tasks, means = split(blobs()).train_stream, {}
    for choice in ("auto", None, 0.1):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 6))
        plugin = ClassIncrementalPlugin(drift_ridge=choice)
        projection = ProjectionPlugin(threshold=0.8, **settings)
        build(Naive, model, plugins=[plugin, projection]).train(tasks)
        means[choice] = plugin.state_dict()["statistics"]["means"]
    assert torch.equal(means["auto"], means[ridge])
    assert not torch.equal(means[None], means[0.1])


def test_the_ridge_classifier_is_a_regression_with_rows_of_equal_length():
    labels = torch.arange(3).repeat(2000)
    x = randn(6000, 5) @ randn(5, 5) + 2 * randn(3, 5)[labels]
    ours = ridge_classifier(ClassStatistics.of(x, labels), 1e-12).weight
    regression = torch.linalg.lstsq(x, torch.eye(3).double()[labels]).solution
    expected = nn.functional.normalize(regression, dim=0)
    torch.testing.assert_close(ours / ours[:, 0].norm(), expected, atol=1e-3, rtol=0)


class TwoHeads(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.other, self.head = nn.Linear(12, 6), nn.Linear(12, 6)
        for parameter in self.other.parameters():
            parameter.data *= start

    def forward(self, x):
        return self.other(x) + self.head(x)


class Flipped(nn.Sequential):
    def forward(self, x):
        return super().forward(x).flip(1)


class IdleBias(nn.Linear):
    def forward(self, x):
        return 16 * nn.functional.normalize(x) @ nn.functional.normalize(self.weight).T


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "make",
    [
        lambda: TwoHeads(1),
        lambda: TwoHeads(0),
        lambda: Flipped(*network()),
        lambda: IdleBias(12, 6),
    ],
)
def test_logits_from_elsewhere_are_refused_before_training(make, seed):
    torch.manual_seed(seed)
    start = copy.deepcopy(model := make())
    with pytest.raises(InputError, match="does not predict by the output"):
        build(GPM, model).train(split(blobs(2)).train_stream)
    assert_equal_weights(model, start)


def test_a_model_of_one_layer_gets_the_classifier_without_a_warning():
    data, model = blobs(), nn.Linear(12, 6)
    strategy = build(GPM, model)
    for experience in split(data).train_stream:
        strategy.train(experience)
    assert accuracy(model, data) > 0.95


@pytest.mark.parametrize("kind", [Naive, GPM])
def test_saved_weights_can_be_trained_on(kind):
    build(GPM, model := network()).train(split(blobs(3)).train_stream)
    data = blobs()
    data.tensors[0].copy_(data.tensors[0].flip(1))
    (loaded := network()).load_state_dict(model.state_dict())
    assert loaded[1].weight.norm() < 5
    build(kind, loaded, train_epochs=30).train(split(data, 1).train_stream)
    assert accuracy(loaded, data) > 0.95


def test_training_starts_from_the_learned_head_unless_the_user_has_set_another():
    class Watching(SupervisedPlugin):
        def before_training(self, strategy, **kwargs):
            seen.append(strategy.model[1].weight.clone())

        after_training_exp = before_training

    seen, stream = [], split(blobs()).train_stream
    strategy = build(GPM, network(), plugins=[Watching()])
    for experience in stream[:2]:
        strategy.train(experience)
    assert torch.equal(seen[1], seen[2])
    strategy.model[1].weight.data.fill_(0.25)
    strategy.train(stream[2])
    assert (seen[4] == 0.25).all()


def test_a_projection_plugin_takes_the_classifier_to_the_next_strategy():
    data, model, plugin = blobs(), network(), GPMPlugin()
    for experience in split(data).train_stream:
        build(Naive, model, plugins=[plugin]).train(experience)
    assert accuracy(model, data) > 0.95


def test_the_plugins_add_it_unless_the_strategy_replays():
    stream, models = split(blobs()).train_stream, []
    for kind, plugins in ((GPM, []), (Naive, [GPMPlugin()])):
        torch.manual_seed(0)
        models.append(network())
        build(kind, models[-1], plugins=plugins).train(stream)
    assert_equal_weights(*models)
    replay = build(Replay, network(), plugins=[GPMPlugin()])
    replay.train(stream)
    assert classifier_of(replay) is None


def test_a_stream_that_follows_another_keeps_its_classes_too():
    data, strategy = blobs(), build(GPM, network())
    first, *later = split(data, shuffle=False).train_stream
    base = torch.utils.data.TensorDataset(*data[data.tensors[1] < 2])
    base.targets = base.tensors[1].tolist()
    strategy.train(ni_benchmark(base, base, 2, seed=0).train_stream)
    assert not classifier_of(strategy).is_active
    strategy.train(later)
    assert first.classes_in_this_experience == [0, 1]
    assert accuracy(strategy.model, data) > 0.95


@pytest.mark.filterwarnings("ignore:This online stream hides")
@pytest.mark.parametrize("size", [8, 10, 100])
@pytest.mark.parametrize("one_by_one", [False, True])
def test_all_of_a_short_online_stream_is_remembered(one_by_one, size):
    data, strategy = blobs(), build(GPMSD, network())
    pieces = split_online_stream(split(data).train_stream, size)
    for each in pieces if one_by_one else [pieces]:
        strategy.train(each)
    assert strategy.projector.tasks == (3 if one_by_one and size == 100 else 1)
    assert classifier_of(strategy).state_dict()["statistics"]["counts"].tolist() == [16] * 6
    assert accuracy(strategy.model, data) > 0.95
    assert traces(strategy.model) == traces(network())


@pytest.mark.parametrize("head", ["linear", "no bias"])
def test_what_format_1_stored_predicts_as_it_did(head, tmp_path):
    torch.manual_seed(0)
    data, name = blobs(), head.replace(" ", "-")
    stream, x = split(data).train_stream, data.tensors[0]
    stored = torch.load(STORED / f"{name}-parts.pt", weights_only=True)
    is_seen = (stored["scores"] > -1000).any(0)

    def assert_as_it_was(model):
        logits, scores = predict(model, x)[:, is_seen], stored["scores"][:, is_seen]
        assert torch.equal(logits.argsort(1)[:, -2:], scores.argsort(1)[:, -2:])
        assert torch.equal(predict(model, x).argmax(1), stored["scores"].argmax(1))

    assert_as_it_was(torch.load(STORED / f"{name}-model.pt", weights_only=False))
    model, plugin = with_head(head), ClassIncrementalPlugin()
    model.load_state_dict(stored["model"])
    plugin.load_state_dict(stored["plugin"])
    plugin.attach(model)
    assert_as_it_was(model)

    path = shutil.copy(STORED / f"{name}-checkpoint.pt", tmp_path)
    for _ in range(2):  # as it was stored, and saved again
        strategy = build(GPM, with_head(head))
        assert load_checkpoint(strategy, path, stream) == 2
        assert_as_it_was(strategy.model)
        save_checkpoint(strategy, path)
    strategy.train(stream[2])
    assert traces(strategy.model) == traces(with_head(head))
    assert accuracy(strategy.model, data) > 0.95


def test_a_run_of_format_1_predicts_as_it_did():
    x, scores = torch.load(STORED / "run/expected.pt", weights_only=True)
    torch.testing.assert_close(load_run(STORED / "run")(x), scores, atol=1e-3, rtol=1e-4)
