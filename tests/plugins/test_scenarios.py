"""The guarantee in Avalanche: its scenarios, its growing heads, its plugins and online streams."""

import copy

import pytest
import torch
from avalanche.benchmarks import nc_benchmark, split_online_stream
from avalanche.core import SupervisedPlugin
from avalanche.models import IncrementalClassifier, MultiTaskModule
from avalanche.training import ICaRL, Naive
from avalanche.training.plugins import AGEMPlugin, EWCPlugin, LwFPlugin, ReplayPlugin
from torch import nn
from torch.optim import SGD, AdamW

from avalanche_sd import (
    GPM,
    SGP,
    TRGP,
    AdNS,
    GPMPlugin,
    InputError,
    ProjectionPlugin,
    ProjectionWarning,
    SpaceDecoupling,
)
from avalanche_sd.plugins import backlog
from tests.support.scenarios import FEATURES, MultiHead, body, online, stream
from tests.support.training import EXACT, assert_no_leak, build, relative_change, weights

#: The guarantee is about the model's own head, which the class-incremental classifier replaces.
OWN_HEAD = {"class_incremental": False, **EXACT}


SCENARIOS = {
    "task": (MultiHead, {"task_labels": True, "from_zero": True}),
    "task, global classes": (MultiHead, {"task_labels": True}),
    "domain": (lambda: nn.Sequential(body(), nn.Linear(FEATURES, 2)), {"from_zero": True}),
    "class, fixed head": (lambda: nn.Sequential(body(), nn.Linear(FEATURES, 6)), {}),
    "class, growing head": (lambda: nn.Sequential(body(), IncrementalClassifier(FEATURES)), {}),
}


def own_logits(model, experience):
    """The outputs for the experience's classes, and the labels."""
    x, y, tasks = experience.dataset.collate_fn(list(experience.dataset))
    with torch.no_grad():
        output = model.eval()(x, tasks) if isinstance(model, MultiTaskModule) else model.eval()(x)
    return output[:, y.unique()], y - y.min()


def train_and_check(strategy, experiences):
    remembered = []
    for experience in experiences:
        strategy.train(experience)
        for earlier, logits in remembered:
            assert relative_change(own_logits(strategy.model, earlier)[0], logits) < 1e-4
        logits, labels = own_logits(strategy.model, experience)
        assert (logits.argmax(1) == labels).float().mean() > 0.8
        remembered.append((experience, logits))


@pytest.mark.parametrize("optimizer", [lambda p: SGD(p, 0.1), lambda p: AdamW(p, 0.01)])
@pytest.mark.parametrize("name", SCENARIOS)
def test_scenarios_with_unequal_tasks_and_one_seen_twice(name, optimizer):
    make, options = SCENARIOS[name]
    model, tasks = make(), stream(**options)
    strategy = build(GPM, model, optimizer(model.parameters()), train_epochs=10, **OWN_HEAD)
    train_and_check(strategy, [tasks[0], tasks[1], tasks[0], tasks[2]])


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize(
    "other",
    [
        lambda: EWCPlugin(1.0),
        lambda: AGEMPlugin(4, 4),
        lambda: ReplayPlugin(6),
        lambda: LwFPlugin(),
    ],
    ids=["ewc", "agem", "replay", "lwf"],
)
def test_plugins_that_edit_the_loss_or_the_gradients(other, momentum):
    model, tasks = SCENARIOS["class, fixed head"][0](), stream()
    plugin, optimizer = GPMPlugin(**OWN_HEAD), SGD(model.parameters(), 0.05, momentum)
    strategy = build(Naive, model, optimizer, train_epochs=10, plugins=[plugin, other()])
    train_and_check(strategy, tasks)


def test_a_plugin_that_runs_the_model_before_an_experience_moves_no_statistics():
    class Peek(SupervisedPlugin):
        def before_training_exp(self, strategy, **kwargs):
            strategy.model.train()(3 * torch.randn(8, 64))

    model = SCENARIOS["class, fixed head"][0]()
    train_and_check(build(GPM, model, train_epochs=10, plugins=[Peek()], **OWN_HEAD), stream())


def test_a_strategy_that_clips_in_its_own_step_meets_a_soft_constraint_once():
    class Clipping(SGP):
        def optimizer_step(self):
            nn.utils.clip_grad_norm_(self.model.parameters(), 1e6)  # which multiplies by 1
            super().optimizer_step()

    start, tasks = SCENARIOS["class, fixed head"][0](), stream()
    models = [copy.deepcopy(start) for _ in range(2)]
    for kind, model in zip((SGP, Clipping), models, strict=True):
        torch.manual_seed(1)
        build(kind, model, alpha=1.0, train_epochs=3).train(tasks)
    torch.testing.assert_close(*map(weights, models))


@pytest.mark.parametrize("kind", [GPM, TRGP])
def test_a_pretrained_backbone_is_protected_before_any_task(kind):
    model, inputs = MultiHead(), torch.randn(10, 64)
    strategy = build(kind, model, train_epochs=10, **EXACT)
    strategy.projector.remember([inputs], task=-1, forward=model.body)
    features = model.body.eval()(inputs).detach()
    strategy.train(stream(True, True))
    assert relative_change(model.body.eval()(inputs), features) < 1e-4
    assert strategy.projector.state_dict()["tasks"] == 4
    assert list(strategy.projector.trust_regions()) == ([-1, 0, 1, 2] if kind is TRGP else [])


@pytest.mark.parametrize("kind", [GPM, TRGP, AdNS])
@pytest.mark.parametrize(("size", "drop_last"), [(2, False), (6, False), (5, True)])
def test_an_online_stream_is_remembered_at_its_task_boundaries(kind, size, drop_last):
    tasks = stream(True, True)
    strategy = build(kind, MultiHead(), **({} if kind is AdNS else EXACT))
    counts = []
    for experience in online(tasks, size, True, drop_last=drop_last):
        strategy.train(experience)
        counts.append(strategy.projector.state_dict()["tasks"])
    lengths = [n // size if drop_last else -(-n // size) for n in (6, 16, 8)]
    assert counts == [t + (i == n - 1) for t, n in enumerate(lengths) for i in range(n)]
    if kind is GPM:
        assert strategy.projector.basis("body.0").shape[1] == (25 if drop_last else 30)


@pytest.mark.parametrize("kind", [GPM, TRGP])
def test_online_training_keeps_an_earlier_task(kind):
    model, tasks = MultiHead(), stream(True, True)
    strategy = build(kind, model, AdamW(model.parameters(), 0.01), train_epochs=5, **EXACT)
    strategy.train(online(tasks[:1], 2, True))
    logits = own_logits(model, tasks[0])[0]
    strategy.train(online(tasks[1:], 2, True))
    assert relative_change(own_logits(model, tasks[0])[0], logits) < 1e-4
    assert not any("scaling" in name for name in model.state_dict())


def test_without_boundaries_it_is_remembered_every_so_many_examples():
    model, tasks = SCENARIOS["class, fixed head"][0](), stream()
    strategy, ranks = build(GPM, model, rebuild_every=12, **EXACT), []
    for index, experience in enumerate(split_online_stream(tasks, 2)):
        strategy.train(experience)
        ranks.append(strategy.projector.basis("0.0").shape[1])
        if index == 11:
            before = weights(model)
        elif index == 13:
            assert_no_leak(strategy.projector, before)
    assert ranks == [0] * 5 + [12] * 6 + [24] * 3 + [30]  # the rest, as the stream ends


def test_a_stream_that_hides_its_boundaries_gets_a_default_and_a_warning(monkeypatch):
    monkeypatch.setattr(backlog, "DEFAULT_INTERVAL", 14)
    strategy = build(GPM, SCENARIOS["class, fixed head"][0]())
    with pytest.warns(ProjectionWarning, match="every 14 examples. Set rebuild_every") as given:
        strategy.train(split_online_stream(stream(), 2))
    assert sum(warning.category is ProjectionWarning for warning in given) == 1
    assert strategy.projector.state_dict()["tasks"] == 3  # of 14, 14 and 2 examples
    with pytest.raises(InputError, match="rebuild_every: should be greater"):
        GPMPlugin(rebuild_every=0)


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])
@pytest.mark.parametrize(
    "options", [{"method": "adns", "head_epochs": 1}, {"extensions": ["weight-merging"]}]
)
def test_icarl_predicts_without_gradients_and_still_gets_the_whole_method(options, decoupling):
    def trained(**changes):
        torch.manual_seed(0)
        features = nn.Sequential(nn.Linear(24, 64), nn.LayerNorm(64), nn.Tanh())
        head, labels = nn.Linear(64, 4), torch.arange(16) % 4
        data = torch.utils.data.TensorDataset(torch.randn(16, 24), labels)
        data.targets = labels.tolist()
        plugin = ProjectionPlugin(decoupling=decoupling, **options | changes)
        strategy = ICaRL(
            feature_extractor=features,
            classifier=head,
            optimizer=torch.optim.Adam([*features.parameters(), *head.parameters()], 0.01),
            memory_size=4,
            buffer_transform=None,
            fixed_memory=True,
            train_mb_size=4,
            train_epochs=2,
            plugins=[plugin],
            evaluator=None,
        )
        strategy.train(nc_benchmark(data, data, 2, task_labels=False, shuffle=False).train_stream)
        return strategy.model, plugin.projector

    model, projector = trained()
    assert projector.tasks == 2
    if "extensions" in options:
        assert 0 < projector.extension_reports()["merge_coefficients"][1] < 1
    else:
        assert projector.state_dict()["anchors"]["feature_extractor.1.bias"]["importance"].any()
        plain = trained(distillation=0)[0]
        assert not torch.equal(model.train_classifier.weight, plain.train_classifier.weight)
