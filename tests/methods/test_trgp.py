import copy

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.scenarios import benchmark_from_datasets
from avalanche.benchmarks.scenarios.task_aware import with_task_labels
from avalanche.models import MTSimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin
from avalanche.training.plugins.evaluation import default_evaluator
from hypothesis import given
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from avalanche_sd import TRGP, InputError, NumericalError, Projector, SpaceDecoupling, TRGPPlugin
from avalanche_sd.engine.method import Position
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.methods import TRGPMethod
from avalanche_sd.methods.trgp import scaling
from avalanche_sd.metrics import TrustRegions
from avalanche_sd.models import MLP
from avalanche_sd.protocol import TrainingProtocol, validate
from avalanche_sd.streams import permuted_digits
from tests.support.algebra import assert_orthonormal, decaying_rows, seeds
from tests.support.training import (
    build,
    learn,
    loss_on,
    predict,
    random_task,
    relative_change,
    small_mlp,
    through_a_file,
    train,
    weights,
)

EXACT = {"threshold": 1.0, "samples": None, "trust": 0.0}


def trained_on(tasks, model=None, optimizer=None, **settings):
    model = model or small_mlp()
    projector = Projector(model, "trgp", **EXACT | settings)
    learn(projector, optimizer or SGD(model.parameters(), lr=0.1), [[t] for t in tasks], epochs=20)
    return projector


def as_task(projector, task, inputs):
    with projector.task(task):
        return predict(projector.model, inputs)


@pytest.fixture(scope="module")
def digits():
    return permuted_digits(3, validation=0.85)


@given(seeds)
def test_each_tasks_space_covers_its_threshold_with_no_direction_to_spare(seed):
    torch.manual_seed(seed)
    method = TRGPMethod(threshold=0.9)
    memory = method.empty(16)
    for task in range(3):
        rows = decaying_rows(10 + 10 * task, 16)
        memory = method.remember(memory, Covariance.of(rows), Position("layer", task))
        shares = (rows @ memory["basis"][:, memory["columns"][task]]).square().sum(
            0
        ) / rows.square().sum()
        assert shares.sum() - shares.min() < 0.9 <= shares.sum()
    assert_orthonormal(memory["basis"])


def test_a_layer_reuses_the_old_tasks_that_its_gradient_lies_in():
    axes, model = torch.eye(8), nn.Linear(8, 3, bias=False)
    projector = Projector(model, "trgp", threshold=1.0, trust=0.3)
    for label, axis in ((7, 0), (5, 1), (9, 2), (4, 3)):
        projector.remember([axes[[axis]]], task=label)
    for task, row in enumerate(([2, 3, 1.8, 0], [1, 0, 0, 0.2], [0.2, 0, 0, 0])):
        x = torch.tensor([[*row, 0, 0, 0, 1.0]])
        projector.begin_task([(x, torch.tensor([0]))], task=task)
    regions = projector.trust_regions()
    assert [regions[task][""] for task in range(3)] == [[5, 7], [7], []]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [SGD, Adam])
def test_scaling_learns_what_projection_forbids_and_forgets_nothing(bias, kind, device):
    """The same inputs with other labels: no free direction can help."""
    x, y = random_task(device=device)
    tasks, model = [(x, y), (x, (y + 1) % 3), (x, (y + 2) % 3)], small_mlp(bias).to(device)
    optimizer = kind(model.parameters(), lr=0.2 if kind is SGD else 0.01)
    projector, outputs = Projector(model, "trgp", **EXACT), []
    for task, batch in enumerate(tasks):
        learn(projector, optimizer, [[batch]], first=task, epochs=60)
        outputs.append(as_task(projector, task, x))
    for task, (_, labels) in enumerate(tasks):
        assert torch.equal(outputs[task].argmax(1), labels)
        assert relative_change(as_task(projector, task, x), outputs[task]) < 1e-4
    assert len(optimizer.param_groups[0]["params"]) == len(list(model.parameters()))


@pytest.mark.filterwarnings("ignore:These layers are full")
def test_an_export_is_a_plain_model_that_computes_as_its_task():
    def make():
        convolutions = nn.Conv2d(4, 8, 3, groups=2), nn.Tanh(), nn.Conv2d(8, 4, 2, bias=False)
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(16, 3, bias=False))

    tasks = [random_task(2, (4, 5, 5)) for _ in range(3)]
    projector = trained_on(tasks, make())
    projector.begin_task([tasks[0]])
    before = weights(projector.model)
    for task, (x, _) in enumerate(tasks):
        with projector.task(2):
            exported = projector.export(task)
        fresh = make()
        fresh.load_state_dict(exported.state_dict())
        torch.testing.assert_close(predict(fresh, x), as_task(projector, task, x))
    assert relative_change(predict(projector.model, x), predict(fresh, x)) > 0.01
    torch.testing.assert_close(weights(projector.model), before, atol=0, rtol=0)
    with pytest.raises(InputError, match="label 8"):
        projector.export(8)


def test_a_scope_may_span_many_steps_and_remember():
    tasks = [random_task() for _ in range(2)]
    narrow = trained_on(tasks[:1])
    wide = copy.deepcopy(narrow)
    learn(narrow, SGD(narrow.model.parameters(), lr=0.1), [tasks[1:]], first=1, epochs=5)
    with wide.task(1):
        learn(wide, SGD(wide.model.parameters(), lr=0.1), [tasks[1:]], first=1, epochs=5)
        outputs = predict(wide.model, tasks[1][0])
    torch.testing.assert_close(outputs, as_task(narrow, 1, tasks[1][0]))
    assert wide.dimensions() == narrow.dimensions()


def test_an_interrupt_inside_a_layer_leaves_the_model_whole():
    projector = trained_on([random_task(), random_task()])
    parameters = list(projector.model.parameters())

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), projector.task(1):  # noqa: PT012
        projector.model[2].register_forward_pre_hook(interrupt)
        projector.model(torch.randn(1, 24))
    assert list(map(id, projector.model.parameters())) == list(map(id, parameters))


def test_a_weight_that_its_parent_uses_too_is_scaled_in_both_uses():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.outer = nn.Linear(24, 24, bias=False), nn.Linear(24, 3)

        def forward(self, x):
            return self.outer(nn.functional.linear(self.inner(x).tanh(), self.inner.weight))

    tasks = [random_task(4), random_task(4)]
    projector, x = trained_on(tasks, Model()), tasks[1][0]
    assert projector.trust_regions()[1] == {"inner": [0], "outer": [0]}
    torch.testing.assert_close(predict(projector.export(1), x), as_task(projector, 1, x))


def test_a_task_that_comes_again_goes_on_with_its_own_scaling():
    tasks = [random_task(), random_task()]
    projector, x = trained_on(tasks), tasks[1][0]
    outputs = as_task(projector, 1, x)
    projector.begin_task([tasks[1]], task=1)
    torch.testing.assert_close(as_task(projector, 1, x), outputs)
    projector.remember([tasks[1]])
    torch.testing.assert_close(as_task(projector, 1, x), outputs)
    assert list(projector.trust_regions()) == [0, 1]


def test_bad_input_to_the_plain_calls_is_named():
    projector = trained_on([random_task()])
    x, y = random_task()
    with pytest.raises(InputError, match="needs labels"):
        projector.begin_task([x])
    with pytest.raises(InputError, match="No example"):
        projector.begin_task([])
    with pytest.raises(NumericalError, match="'0'"):
        projector.begin_task([(x * torch.nan, y)])
    with pytest.raises(InputError, match="once for each"):
        projector.task(y)
    assert list(projector.model.state_dict()) == list(small_mlp().state_dict())


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matrices_are_stored_exactly_as_they_were_trained_and_no_larger(dtype, decoupling):
    model = small_mlp().to(dtype)
    projector = Projector(model, "trgp", decoupling=decoupling, **EXACT)
    projector.attach(optimizer := SGD(model.parameters(), lr=0.1))
    old, new = ((x.to(dtype), y) for x, y in (random_task(), random_task()))
    projector.remember([old])
    projector.begin_task([new])
    with projector.task(1):
        train(model, optimizer, new)
    matrix = model[0].scaling_1_0
    trained = matrix.detach().clone()
    projector.remember([new])
    matrix.data.zero_()
    stored = through_a_file(projector.state_dict())["scalings"][1]["0"][0]
    assert trained.any()
    assert torch.equal(stored, trained)
    assert stored.untyped_storage().nbytes() == trained.nbytes


@pytest.mark.parametrize("part", ["columns", "scalings"])
def test_a_state_whose_parts_do_not_fit_is_refused(part):
    state = trained_on([random_task(), random_task()]).state_dict()
    if part == "columns":
        state["layers"]["0"][0]["columns"][0][0] = 1000
    else:
        state["scalings"][1]["0"][0] = torch.zeros(1, 2, 2)
    with pytest.raises(InputError, match="damaged"):
        Projector(small_mlp(), "trgp").load_state_dict(state)


def outputs_of(strategy, experience, batch):
    strategy.experience, strategy.mbatch = experience, batch
    strategy.model.eval()
    return strategy.forward().detach()


@pytest.mark.parametrize("make", [lambda: MLP(256), lambda: MTSimpleMLP(256, 64)])
def test_each_row_of_a_mixed_batch_runs_as_its_own_task(digits, make):
    strategy = build(TRGP, make(), trust=0.0, train_epochs=3)
    strategy.train(digits.train_stream)
    x, tasks = torch.randn(7, 1, 16, 16), torch.tensor([2, 0, 1, 2, 2, 0, 1])
    mixed = outputs_of(strategy, digits.test_stream[0], [x, tasks, tasks])
    for row, task in enumerate(tasks.tolist()):
        model = strategy.projector.export(task).eval()
        alone = model(x, task) if isinstance(model, MTSimpleMLP) else model(x)
        torch.testing.assert_close(mixed[row], alone[row].detach())
    assert relative_change(mixed, outputs_of(strategy, digits.test_stream[0], [x, 0, 0 * tasks]))


def test_batch_statistics_see_the_whole_of_a_mixed_batch(digits):
    norm = nn.BatchNorm1d(32, track_running_stats=False)
    model = nn.Sequential(nn.Flatten(), nn.Linear(256, 32), norm, nn.Linear(32, 10))
    strategy = build(TRGP, model, trust=0.0)
    strategy.train(digits.train_stream[:2], drop_last=True)
    x, tasks = torch.randn(4, 1, 16, 16), torch.tensor([0, 0, 1, 0])
    mixed = outputs_of(strategy, digits.test_stream[0], [x, tasks, tasks])
    torch.testing.assert_close(mixed[2], predict(strategy.projector.export(1), x)[2])


def test_the_best_epochs_scaling_is_restored(digits):
    # Against another permutation's images the loss only rises, so an early epoch is the best.
    wrong = permuted_digits(3, seed=5).valid_stream
    evaluator = EvaluationPlugin()
    plugins = [TrainingProtocol(wrong, keep="best")]
    strategy = build(
        TRGP, MLP(256), trust=0.0, train_epochs=6, plugins=plugins, evaluator=evaluator
    )
    strategy.train(digits.train_stream[:2])
    losses = evaluator.get_all_metrics()["validation/loss"][1][6:]
    strategy.experience = wrong[1]
    assert min(losses) < losses[-1] - 0.01
    assert validate(strategy, wrong[1].dataset).loss == pytest.approx(min(losses), abs=1e-5)


def test_avalanches_early_stopping_keeps_the_scaling_with_the_weights(digits):
    stopper = EarlyStoppingPlugin(patience=1, val_stream_name="valid_stream")
    options = {"evaluator": default_evaluator}
    strategy = build(TRGP, MLP(256), trust=0.0, plugins=[stopper], eval_every=1, **options)
    for experience, valid in zip(digits.train_stream[:2], digits.valid_stream, strict=False):
        strategy.evaluator.reset_last_metrics()
        strategy.train(experience, eval_streams=[valid])
    assert "fc1.scaling_1_0" in stopper.best_state


def test_a_loaded_plugin_evaluates_with_its_scaling(digits):
    first = build(TRGP, MLP(256), trust=0.0)
    first.train(digits.train_stream[:2])
    plugin = TRGPPlugin()
    plugin.projector.load_state_dict(through_a_file(first.projector.state_dict()))
    second = build(Naive, copy.deepcopy(first.model), plugins=[plugin])
    for strategy in (first, second):
        strategy.eval(digits.test_stream[1])
    batch = [torch.randn(3, 1, 16, 16), None, torch.ones(3).long()]
    outputs = [outputs_of(each, digits.test_stream[1], batch) for each in (first, second)]
    torch.testing.assert_close(*outputs)
    assert relative_change(predict(first.model, batch[0]), outputs[0]) > 1e-3


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_training(digits, reentrant):
    class Checkpointed(MLP):
        def forward(self, x):
            x = self.fc1(x.flatten(1)).relu()
            if not self.training:
                return self.fc3(self.fc2(x).relu())
            return self.fc3(checkpoint(self.fc2, x, use_reentrant=reentrant).relu())

    results = []
    for kind in (MLP, Checkpointed):
        torch.manual_seed(0)
        strategy = build(TRGP, kind(256), trust=0.0)
        strategy.train(digits.train_stream[:2])
        results.append(weights(strategy.projector.export(1)))
    torch.testing.assert_close(*results)


def test_scaled_layers_keep_the_fast_path(digits, fast_steps):
    results = []
    for fast in (True, False):
        torch.manual_seed(0)
        fast_steps.clear()
        model = MLP(256)
        if not fast:  # a hook expects the raw gradient
            for parameter in model.parameters():
                parameter.register_hook(lambda gradient: gradient)
        strategy = build(TRGP, model, trust=0.0, train_mb_size=8, decoupling=SpaceDecoupling())
        strategy.train(digits.train_stream[:2])
        assert any(fast_steps) == fast
        results.append(weights(strategy.projector.export(1)))
    torch.testing.assert_close(*results)


def test_the_choices_are_logged(digits):
    evaluator = EvaluationPlugin(TrustRegions())
    strategy = build(TRGP, MLP(256), trust=0.0, evaluator=evaluator)
    strategy.train(digits.train_stream)
    curves, (best, second) = (
        evaluator.get_all_metrics(),
        strategy.projector.trust_regions()[2]["fc2"],
    )
    assert curves["trusted_1/fc2"] == ([2, 3], [0, best])
    assert curves["trusted_2/fc2"] == ([2, 3], [-1, second])


def test_without_task_labels_it_says_so_before_training():
    dataset = TensorDataset(torch.randn(24, 24), torch.arange(24) % 3)
    dataset.targets = dataset.tensors[1].tolist()
    strategy = build(TRGP, small_mlp())
    before = weights(strategy.model)
    with pytest.raises(InputError, match=r"needs task labels.*return_task_id=True"):
        strategy.train(nc_benchmark(dataset, dataset, 3, task_labels=False).train_stream[0])
    torch.testing.assert_close(weights(strategy.model), before)


def test_an_experience_may_hold_several_tasks(digits):
    first, *rest = (experience.dataset for experience in digits.train_stream)
    benchmark = with_task_labels(benchmark_from_datasets(train=[first, rest[0].concat(rest[1])]))
    strategy = build(TRGP, MLP(256), trust=0.0)
    strategy.train(benchmark.train_stream)
    scalings = strategy.projector.state_dict()["scalings"]
    assert [strategy.projector.trust_regions()[task]["fc1"] for task in (1, 2)] == [[0], [0]]
    assert relative_change(scalings[1]["fc1"][0], scalings[2]["fc1"][0]) > 0.1


@pytest.mark.parametrize("labels", [[0, 1, 1], [0, 1, 2, 1]])
def test_a_task_that_comes_again_keeps_its_remembered_outputs(labels):
    model, kept = small_mlp(), []
    projector = Projector(model, "trgp", threshold=1.0, samples=None, trust=0)
    projector.attach(optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    for label in labels:
        task = random_task(4)
        projector.begin_task([task], task=label)
        with projector.task(label):
            train(model, optimizer, task)
        projector.remember([task], task=label)
        kept.append((label, task[0], projector.export(label)(task[0]).detach()))
    assert projector.state_dict()["scalings"][1]["0"][0].abs().max() > 1e-3
    for label, inputs, outputs in kept:
        assert relative_change(projector.export(label)(inputs), outputs) < 1e-4


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])
@pytest.mark.parametrize("pairing", ["parameters", "state_dict"])
def test_an_average_that_pairs_tensors_by_position_still_works(pairing, decoupling):
    model, tasks = small_mlp(), [random_task() for _ in range(3)]
    average, expected = copy.deepcopy(model), weights(model)
    projector = Projector(model, "trgp", trust=0, decoupling=decoupling)

    def tensors(module):
        return module.parameters() if pairing == "parameters" else module.state_dict().values()

    def update(*_):
        assert len(list(tensors(model))) > 6 or not projector.tasks
        for mean, tensor in zip(tensors(average), tensors(copy.deepcopy(model)), strict=False):
            mean.data.lerp_(tensor.data, 0.5)
        for name, mean in expected.items():
            mean.lerp_(model.get_parameter(name).data, 0.5)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    projector.attach(optimizer)
    optimizer.register_step_post_hook(update)
    attached = set(vars(model))
    learn(projector, optimizer, [[task] for task in tasks], epochs=2)
    torch.testing.assert_close(weights(average), expected, atol=0, rtol=0)
    projector.begin_task(tasks)
    assert vars(projector.export(3)).keys() == vars(average).keys()
    projector.remember(tasks)
    assert vars(model).keys() == attached
    projector.detach()
    assert vars(model).keys() == vars(average).keys()


@pytest.mark.parametrize("hold_norms", [True, False])
@pytest.mark.filterwarnings("ignore:.*are not protected")
def test_the_scalings_gradient_is_clipped_only_under_frozen_statistics(hold_norms):
    model, task = small_mlp().insert(1, nn.BatchNorm1d(48)), random_task()
    projector = Projector(model, "trgp", trust=0, hold_norms=hold_norms)
    projector.attach(optimizer := torch.optim.SGD(model.parameters(), lr=1))
    projector.remember([random_task()])
    projector.begin_task([task])
    matrices = [each for name, each in model.named_parameters() if "scaling" in name]
    with projector.task(1):
        (100 * loss_on(model, task)).backward()
    gradient = torch.cat([each.grad.flatten() for each in matrices])
    optimizer.step()
    expected = gradient * (scaling.MAX_NORM / gradient.norm() if hold_norms else 1)
    assert gradient.norm() > 10
    torch.testing.assert_close(torch.cat([each.data.flatten() for each in matrices]), -expected)


def test_each_optimizer_clips_only_its_own_matrices():
    model, task = small_mlp().insert(1, nn.BatchNorm1d(48)), random_task()
    projector = Projector(model, "trgp", trust=0)
    first, second = (SGD(part.parameters(), lr=1) for part in (model[:2], model[2:]))
    projector.remember([random_task()])
    projector.attach(first), projector.attach(second)
    projector.begin_task([task])
    with projector.task(1):
        (1000 * loss_on(model, task)).backward()
    gradient = model[3].scaling_1_0.grad.clone()
    first.step()
    assert model[0].scaling_1_0.norm().item() == pytest.approx(scaling.MAX_NORM)
    assert torch.equal(model[3].scaling_1_0.grad, gradient)
