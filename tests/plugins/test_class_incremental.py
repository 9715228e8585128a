"""Learning without task labels, against scikit-learn's classifiers and hand-written loops."""

import copy
import warnings

import pytest
import torch
from avalanche.benchmarks import split_online_stream, with_task_labels
from avalanche.benchmarks.scenarios import benchmark_from_datasets
from avalanche.benchmarks.utils import (
    _make_taskaware_classification_dataset as as_classification_dataset,
)
from avalanche.evaluation.metrics import (
    accuracy_metrics,
    confusion_matrix_metrics,
    forgetting_metrics,
)
from avalanche.logging import BaseLogger
from avalanche.training import Cumulative, Naive
from avalanche.training.plugins import EvaluationPlugin, LwFPlugin, ReplayPlugin
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy

from avalanche_sd import (
    GPM,
    GPMSD,
    TRGP,
    AdamNSCLSD,
    AdNS,
    ClassIncrementalPlugin,
    GPMPlugin,
    InputError,
    ProjectionWarning,
    load_checkpoint,
    save_checkpoint,
)
from avalanche_sd.maths.class_statistics import ClassStatistics, drift_map, linear_discriminant
from avalanche_sd.plugins.class_incremental import features
from avalanche_sd.plugins.class_incremental.criteria import MASKED, smoothed_over_unmasked
from avalanche_sd.plugins.class_incremental.plugin import classifier_of
from avalanche_sd.protocol import TrainingProtocol, validate
from avalanche_sd.streams.scenario import scenario_of
from tests.support.algebra import randn
from tests.support.fake_device import FAKE, FakeDevice, WaitCounter
from tests.support.scenarios import MultiHead, accuracy, blobs, network, online, split
from tests.support.training import (
    EXACT,
    assert_equal_weights,
    build,
    predict,
    relative_change,
    through_a_file,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:These layers are full")


def statistics(strategy):
    return classifier_of(strategy).state_dict()["statistics"]


def class_means(model, x, y):
    return torch.stack([predict(model[0], x[y == label]).mean(0) for label in y.unique()]).double()


def test_merged_statistics_give_scikit_learns_discriminant():
    labels = torch.randint(4, (90,)) * 2
    points = randn(90, 5) @ randn(5, 5) + labels[:, None] + 100
    parts = [ClassStatistics.of(points[rows], labels[rows]) for rows in torch.arange(90).split(40)]
    ours = linear_discriminant(parts[0].merged(parts[1]).merged(parts[2]), 1e-12)
    theirs = LinearDiscriminantAnalysis(priors=[0.25] * 4).fit(points.numpy(), labels.numpy())
    assert ours.labels.tolist() == theirs.classes_.tolist()
    expected = torch.from_numpy(theirs.predict_proba(points.numpy()))
    # Its versions differ in whether they divide the scatter by 90 or by 86.
    errors = [((ours.scores(points) * k).softmax(1) - expected).abs().max() for k in (1, 90 / 86)]
    assert min(errors) < 1e-6


def test_a_linear_drift_is_undone_exactly():
    old, new, change, labels = randn(30, 4), randn(50, 4), randn(4, 4), torch.arange(30) % 3
    moved = ClassStatistics.of(old, labels).mapped(drift_map(new, new @ change, 1e-12))
    torch.testing.assert_close(vars(moved), vars(ClassStatistics.of(old @ change, labels)))


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (GPMSD, {}),
        (AdamNSCLSD, {}),
        (AdNS, {"head_epochs": 1}),
        (GPMSD, {"extensions": ["weight-merging", "flat-minima"]}),
    ],
)
def test_our_strategies_need_no_argument_and_stock_metrics_see_it(kind, options, grows):
    data, model = blobs(), network(grows)
    benchmark = split(data, per_exp_classes={0: 4})
    evaluator = EvaluationPlugin(
        accuracy_metrics(stream=True),
        forgetting_metrics(stream=True),
        confusion_matrix_metrics(num_classes=6, save_image=False, stream=True),
        loggers=BaseLogger(),
    )
    strategy = build(kind, model, train_epochs=2, evaluator=evaluator, **options)
    for experience in benchmark.train_stream:
        strategy.train(experience)
        metrics = strategy.eval(benchmark.test_stream)
    assert accuracy(model, data) > 0.95
    stream = "eval_phase/test_stream"
    assert metrics[f"Top1_Acc_Stream/{stream}/Task000"] == pytest.approx(accuracy(model, data))
    assert metrics[f"ConfusionMatrix_Stream/{stream}"].trace() == round(96 * accuracy(model, data))
    assert metrics[f"StreamForgetting/{stream}"] < 0.05
    assert "ClassIncrementalPlugin writes its classifier" in strategy.projector.report()
    assert list(strategy.projector.dimensions()) == ["0.0"]


def test_the_guarantee_holds_for_the_features_that_the_classifier_reads():
    stream, model = split(blobs(2)).train_stream, network()
    x = torch.stack([example[0] for example in stream[0].dataset])
    strategy = build(GPM, model, train_epochs=5, **EXACT)
    strategy.train(stream[0])
    before, start = predict(model[0], x), weights(model)
    strategy.train(stream[1])
    assert relative_change(predict(model[0], x), before) < 1e-4
    assert relative_change(model[0][0].weight, start["0.0.weight"]) > 1e-2


def test_a_step_is_that_of_a_loss_over_the_current_classes():
    experience, model = split(blobs()).train_stream[1], network()
    x, y, _ = experience.dataset.collate_fn(list(experience.dataset))
    classes, local = y.unique(return_inverse=True)
    expected = copy.deepcopy(model)
    cross_entropy(expected(x)[:, classes], local).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    build(Naive, model, plugins=[plugin := ClassIncrementalPlugin()]).train(experience)
    plugin.detach()
    torch.testing.assert_close(weights(model), weights(expected))


@pytest.mark.parametrize("scenario", ["task", "task, one head", "domain", "off"])
@pytest.mark.parametrize("lazy", [False, True])
def test_other_scenarios_are_left_as_they_were(scenario, lazy, monkeypatch):
    if lazy:
        monkeypatch.setattr(
            "avalanche_sd.plugins.class_incremental.automatic.whole_stream", lambda _: None
        )
    data = blobs(4, size=64)
    from_zero = {"class_ids_from_zero_in_each_exp": scenario in ("task", "domain")}
    stream = split(data, task_labels="task" in scenario, **from_zero).train_stream
    outputs = []
    for kind in (GPM, Naive):
        torch.manual_seed(0)
        model = MultiHead() if scenario == "task" else nn.Linear(64, 6)
        plain = {"plugins": [GPMPlugin(class_incremental=False)]}
        own = {"class_incremental": scenario != "off"} if kind is GPM else plain
        build(kind, model, **own).train(stream)
        outputs.append(model.eval()(data.tensors[0], *[0] * (scenario == "task")))
    assert torch.equal(*outputs)


def test_experiences_that_arrive_one_by_one_get_it_when_new_classes_come(tmp_path):
    data = blobs()
    streams = [
        benchmark_from_datasets(train=[each.dataset]).train_stream
        for each in split(data).train_stream
    ]
    first = build(GPMSD, network())
    first.train(streams[0])
    assert not classifier_of(first).is_active
    save_checkpoint(first, tmp_path / "state.pt")
    strategy = build(GPMSD, network())
    load_checkpoint(strategy, tmp_path / "state.pt", streams[0])
    strategy.train([stream[0] for stream in streams[1:]])
    assert accuracy(strategy.model, data) > 0.95


@pytest.mark.parametrize("per_class", [1, 2])
@pytest.mark.parametrize("classifier", ["lda", "nearest-mean"])
def test_few_examples_and_no_training(classifier, per_class):
    data, model = blobs(per_class), network()
    plugin, before = ClassIncrementalPlugin(classifier), weights(model)
    strategy = build(GPM, model, train_epochs=0, plugins=[plugin])
    strategy.train(split(data).train_stream)
    assert [each for each in strategy.plugins if type(each) is type(plugin)] == [plugin]
    assert accuracy(model, data) == 1
    if classifier == "nearest-mean":
        x = torch.randn(50, 12)
        cosines = cosine_similarity(predict(model[0], x)[:, None], class_means(model, *data[:]), -1)
        assert torch.equal(predict(model, x).argmax(1), cosines.argmax(1))
    plugin.detach()
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)


def test_classes_that_return_are_pooled_and_old_examples_count_once(monkeypatch):
    monkeypatch.setattr(features, "CHUNK", 10)
    first, second, model = blobs(4), blobs(8), network()
    model[0].requires_grad_(False)
    strategy = build(Naive, model, train_mb_size=4, plugins=[ClassIncrementalPlugin()])
    strategy.train([*split(first).train_stream, *split(second, 2).train_stream])
    x, y = map(torch.cat, zip(first.tensors, second.tensors, strict=True))
    means = class_means(model, x, y)
    deviations = predict(model[0], x) - means[y]
    stored = statistics(strategy)
    torch.testing.assert_close(stored["means"], means, atol=1e-6, rtol=0)
    torch.testing.assert_close(stored["scatter"], deviations.T @ deviations, atol=1e-4, rtol=0)

    strategy = build(Cumulative, network(), plugins=[ClassIncrementalPlugin()])
    strategy.train(split(first).train_stream)
    assert statistics(strategy)["counts"].tolist() == [4] * 6
    expected = class_means(strategy.model, *first.tensors)
    torch.testing.assert_close(statistics(strategy)["means"], expected, atol=1e-6, rtol=0)


def test_statistics_follow_the_best_and_merged_weights_and_validation_the_masked_loss():
    data, model = blobs(), network()
    benchmark, scores = split(data), []

    class Validating(TrainingProtocol):
        def after_training_epoch(self, strategy, **kwargs):
            super().after_training_epoch(strategy, **kwargs)
            dataset = strategy.experience.dataset
            x, y, _ = dataset.collate_fn(list(dataset))
            classes, local = y.unique(return_inverse=True)
            expected = cross_entropy(model[1].forward(model[0](x))[:, classes], local).item()
            scores.append(validate(strategy, dataset).loss == pytest.approx(expected, rel=1e-4))
            if not strategy.clock.train_exp_counter:
                model[0][0].bias.data += 0.5  # so that the best weights are not the last ones

    plugins = [ClassIncrementalPlugin(), Validating(benchmark.test_stream, keep="best")]
    strategy = build(GPMSD, model, plugins=plugins, extensions=["weight-merging"])
    for experience in benchmark.train_stream[:2]:
        strategy.train(experience)
        last = sorted(experience.classes_in_this_experience)
        rows = torch.isin(statistics(strategy)["labels"], torch.tensor(last))
        expected = class_means(model, *data.tensors)[last]
        torch.testing.assert_close(statistics(strategy)["means"][rows], expected, atol=1e-6, rtol=0)
    assert scores == [True] * 3


def test_periodic_evaluation_knows_the_current_classes_and_changes_nothing():
    benchmark, results = split(blobs()), []
    for every in (-1, 1):
        torch.manual_seed(0)
        evaluator = EvaluationPlugin(accuracy_metrics(stream=True), loggers=BaseLogger())
        options = {"eval_every": every, "evaluator": evaluator, "train_epochs": 2}
        strategy = build(GPMSD, network(), **options)
        for experience in benchmark.train_stream:
            strategy.train(experience)
        results.append(statistics(strategy))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    _, values = evaluator.get_all_metrics()["Top1_Acc_Stream/eval_phase/train_stream/Task000"]
    assert min(values[-2:]) > 0.9


@pytest.mark.parametrize("boundaries", [True, False])
def test_an_online_stream(boundaries):
    data = blobs()
    benchmark = split(data)
    pieces = split_online_stream(benchmark.train_stream, 8, access_task_boundaries=boundaries)
    strategy = build(GPMSD, network(), rebuild_every=None if boundaries else 40)
    strategy.train(with_task_labels(pieces))
    strategy.eval(benchmark.test_stream)
    assert statistics(strategy)["counts"].tolist() == [16] * 6
    assert accuracy(strategy.model, data) > 0.95


def test_replay_and_lwf_keep_their_effect():
    stream, trained = split(blobs()).train_stream, []
    for others in ([], [LwFPlugin()], [ReplayPlugin(12)], [LwFPlugin(), ReplayPlugin(12)]):
        torch.manual_seed(0)
        model, plugins = network(), [*others, ClassIncrementalPlugin(), TrainingProtocol()]
        strategy = build(Naive, model, train_mb_size=4, plugins=plugins)
        losses, backward = [], strategy.backward
        strategy.backward = lambda s=strategy, x=losses, b=backward: x.append(s.loss.item()) or b()
        strategy.train(stream[0])
        classifier_of(strategy).detach()
        old = model[1].weight[stream[0].classes_in_this_experience].clone()
        strategy.train([stream[1]])
        classifier_of(strategy).detach()
        trained.append(not torch.equal(model[1].weight[stream[0].classes_in_this_experience], old))
        strategy.train([stream[0]])
        assert max(losses) < 5
    assert trained == [False, True, True, True]


@pytest.mark.parametrize("boundaries", [True, False])
def test_drift_is_corrected_on_an_online_stream(boundaries):
    data, model = blobs(), nn.Sequential(nn.Linear(12, 12, bias=False), nn.Linear(12, 6))
    own = [GPMPlugin(threshold=0.5, rebuild_every=32), ClassIncrementalPlugin(drift_ridge=1e-9)]
    strategy = build(Naive, model, plugins=own)
    for piece in online(split(data).train_stream, 8, boundaries):
        strategy.train(piece)
    means = class_means(model, *data.tensors)  # the drift of linear features is linear
    torch.testing.assert_close(statistics(strategy)["means"], means, atol=1e-4, rtol=0)


def test_imprinting_and_drift_correction():
    data, model = blobs(), nn.Sequential(nn.Linear(12, 12, bias=False), nn.Linear(12, 6))
    plugin = ClassIncrementalPlugin(imprint_scale=4, drift_ridge=1e-9)
    strategy = build(Naive, model, plugins=[plugin])
    strategy.train(split(data).train_stream)  # the drift of linear features is linear
    means = class_means(model, *data.tensors)
    torch.testing.assert_close(statistics(strategy)["means"], means, atol=1e-4, rtol=0)

    optimizer = torch.optim.SGD(model.parameters(), 0)
    strategy = build(GPM, model, optimizer, plugins=[ClassIncrementalPlugin(imprint_scale=4)])
    strategy.train(split(data, 1).train_stream)
    classifier_of(strategy).detach()
    length = predict(model[0], data.tensors[0]).norm(dim=1).mean()
    torch.testing.assert_close(model[1].weight, 4 / length * nn.functional.normalize(means).float())


@pytest.mark.parametrize("grows", [False, True])
def test_a_checkpoint_resumes_bit_for_bit_and_the_state_predicts_alone(grows, tmp_path):
    data, path = blobs(), tmp_path / "state.pt"
    stream, whole = split(data).train_stream, build(GPMSD, network(grows))
    whole.train(stream[:2])
    save_checkpoint(whole, path)
    whole.train(stream[2])
    resumed = build(GPMSD, network(grows))
    resumed.train(stream[load_checkpoint(resumed, path, stream) :])
    assert_equal_weights(whole.model, resumed.model)
    expected = predict(whole.model, data.tensors[0])
    assert torch.equal(predict(resumed.model, data.tensors[0]), expected)

    model, plugin = copy.deepcopy(whole.model), ClassIncrementalPlugin()
    plugin.load_state_dict(through_a_file(classifier_of(whole).state_dict()))
    plugin.attach(model)
    assert torch.equal(predict(model, data.tensors[0]), expected)
    for each in (plugin, classifier_of(whole)):
        each.detach()
    assert_equal_weights(model, whole.model)
    assert not torch.equal(predict(model, data.tensors[0]), expected)
    for options in ({"class_incremental": False}, {"plugins": [type(plugin)(shrinkage=1)]}):
        with pytest.raises(InputError, match=r"(?i)does not fit.*class"):
            load_checkpoint(build(GPMSD, network(grows), **options), path, stream)


def test_a_checkpoint_from_before_the_classifier_goes_on_without_it(tmp_path):
    stream, path = split(blobs()).train_stream, tmp_path / "state.pt"
    whole = build(Naive, network(), plugins=[GPMPlugin(class_incremental=False)])
    whole.train(stream[0])
    save_checkpoint(whole, path)
    whole.train(stream[1])
    resumed = build(GPM, network())
    load_checkpoint(resumed, path, stream)
    with pytest.warns(ProjectionWarning, match="trained without ClassIncrementalPlugin"):
        resumed.train(stream[1])
    assert_equal_weights(whole.model, resumed.model)


def test_trgp_takes_it_only_with_task_labels():
    data, model = blobs(), network()
    with pytest.raises(InputError, match="needs task labels"):
        build(TRGP, network()).train(split(data).train_stream)
    strategy = build(TRGP, model, trust=0.0, plugins=[ClassIncrementalPlugin()])
    benchmark = split(data, task_labels=True)
    for experience in benchmark.train_stream:
        strategy.train(experience)
    strategy.experience = benchmark.test_stream[1]
    assert validate(strategy, strategy.experience.dataset).accuracy > 90


def test_the_head_of_a_vision_transformer_is_found():
    timm = pytest.importorskip("timm")
    vit = timm.models.VisionTransformer(4, 2, 1, 6, embed_dim=8, depth=1, num_heads=1)
    vit.cls_token.requires_grad = vit.pos_embed.requires_grad = False
    model = nn.Sequential(nn.Unflatten(1, (1, 4, 4)), vit, nn.LogSoftmax(1))
    strategy = build(GPMSD, model)
    strategy.train(split(blobs(4, size=16)).train_stream)
    assert classifier_of(strategy).state_dict()["head"] == "1.head"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (network, {"classifier": "knn"}, "classifier: should be 'lda' or"),
        (network, {"shrinkage": 0}, "shrinkage: should be greater than 0"),
        (network, {"head": "2"}, "no module named '2'"),
        (network, {"head": "0.0"}, "does not predict by the output of '0.0'"),
        (network, {"head": ""}, "cannot hold the classifier"),
        (lambda: nn.Linear(12, 2), {}, "The head has 2 outputs"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(InputError, match=message):
        build(Naive, model(), plugins=[ClassIncrementalPlugin(**options)]).train(
            split(blobs(2)).train_stream
        )


@pytest.mark.parametrize(("kind", "for_drift"), [(GPM, 0), (GPMSD, 2 * 32)])
def test_no_step_waits_and_a_task_costs_one_pass_and_one_for_drift(kind, for_drift):
    benchmark, rows = split(blobs()), []
    with FakeDevice() as device:
        counter, model = WaitCounter(device), network().to(FAKE)
        model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
        strategy = build(kind, model, device=FAKE, samples=5, plugins=[counter])
        strategy.train(benchmark.train_stream)
        assert counter.waits == []
        strategy.eval(benchmark.test_stream)
    # Finding the head, the bases, and a pass each for training, the statistics and evaluation.
    assert sum(rows) == 4 * 2 + 3 * 5 + 3 * 96 + for_drift


def test_a_model_that_was_compiled_and_evaluated_first_gets_the_classifier():
    data, model = blobs(), torch.compile(network(), backend="eager")
    predict(model, data.tensors[0])
    build(GPM, model).train(split(data).train_stream)
    assert accuracy(model, data) > 0.95


def test_resuming_without_the_statistics_is_refused():
    stream, first = split(blobs()).train_stream, build(GPM, network())
    first.train(stream[0])
    second = build(GPM, network())
    second.projector.load_state_dict(first.projector.state_dict())
    with pytest.raises(InputError, match=r"statistics are missing.*load_checkpoint"):
        second.train(stream[1])


@pytest.mark.parametrize(
    "adapters",
    [{"target_modules": ["0.0"], "modules_to_save": ["1"]}, {"target_modules": r"0\.0|1"}],
    ids=["saved head", "adapted head"],
)
def test_the_classifier_outlives_unloading(adapters):
    from peft import LoraConfig, get_peft_model

    data, model = blobs(), get_peft_model(network(), LoraConfig(**adapters))
    strategy = build(GPM, model, threshold=0.5)
    with warnings.catch_warnings(action="ignore"):  # that the trained adapter is full
        strategy.train(split(data).train_stream)
    x, lda = data.tensors[0], linear_discriminant(ClassStatistics(**statistics(strategy)), 0.05)
    before, plain = predict(model, x), model.merge_and_unload()
    scores = lda.scores(predict(plain[0], x)).float()
    expected = scores - scores.mean(1, keepdim=True)
    for logits in (before, predict(plain, x)):
        assert relative_change(logits * expected.norm() / logits.norm(), expected) < 1e-3
    assert accuracy(plain, data) > 0.95


@pytest.mark.parametrize("weight", [None, torch.arange(1.0, 7)])
def test_labels_are_smoothed_over_the_current_classes_only(weight):
    logits, labels = torch.randn(5, 6), torch.tensor([2, 3, -100, 4, 2])
    masked = logits + torch.tensor([MASKED] * 2 + [0] * 3 + [MASKED])
    ours = smoothed_over_unmasked(nn.CrossEntropyLoss(weight, label_smoothing=0.2), masked, labels)
    own, shifted = None if weight is None else weight[2:5], labels.where(labels < 0, labels - 2)
    torch.testing.assert_close(
        ours, cross_entropy(logits[:, 2:5], shifted, own, label_smoothing=0.2)
    )


def test_a_loss_is_fitted_to_the_mask_or_refused():
    def trained(criterion):
        strategy = build(GPM, network())
        strategy._criterion = criterion
        strategy.train(split(blobs()).train_stream[:2])
        return strategy

    assert trained(nn.CrossEntropyLoss(label_smoothing=0.1)).loss < 2
    with pytest.raises(InputError, match="this loss reads their values"):
        trained(lambda logits, labels: (logits - torch.eye(6)[labels]).square().mean())


def test_a_rare_class_does_not_make_a_stream_class_incremental():
    def stream(*label_lists):
        datasets = []
        for labels in label_lists:
            data = torch.utils.data.TensorDataset(torch.zeros(len(labels), 1), torch.tensor(labels))
            datasets.append(as_classification_dataset(data, targets=labels))
        return benchmark_from_datasets(train=datasets).train_stream

    assert scenario_of(stream([0, 1] * 20, [0, 1] * 20 + [2])) == "domain-incremental"
    assert scenario_of(stream([0, 1] * 20, [0, 1, 2] * 20)) == "class-incremental"
