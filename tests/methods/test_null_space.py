import copy

import pytest
import torch
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import Adam

from avalanche_sd import AdamNSCL, AdNS, InputError, ProjectionWarning, Projector, SpaceDecoupling
from avalanche_sd.engine.method import Position
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.methods import adam_nscl, adns
from avalanche_sd.protocol import TrainingProtocol, parameter_groups
from avalanche_sd.streams import permuted_digits
from tests.support.algebra import (
    assert_inside,
    assert_orthonormal,
    assert_same_space,
    decaying_rows,
    orthonormal,
    randn,
    seeds,
)
from tests.support.training import (
    build,
    learn,
    loss_on,
    random_task,
    relative_change,
    small_mlp,
    weights,
)


def protected(eigenvalues, **settings):
    size = len(eigenvalues)
    projector = Projector(nn.Linear(size, 2, bias=False).double(), "adam-nscl", **settings)
    projector.remember([torch.tensor(eigenvalues).double().sqrt().diag() @ orthonormal(size, size)])
    return projector.basis("").shape[1]


def test_eigenvalues_up_to_the_ratio_times_the_smallest_are_free():
    values = [1000, 13, 11, 9, 6, 4, 1]
    assert protected(values) == 3
    assert protected(values, ratio=3) == 6
    # Under SD, S̄ is built with 5, and before a second task all of it is R, which is cut at 12.
    assert protected(values, decoupling=SpaceDecoupling(plasticity_epsilon=0)) == 5
    assert protected(values, decoupling=SpaceDecoupling()) == 2


def test_the_floor_stands_in_for_a_smallest_eigenvalue_that_is_noise():
    assert protected([1, 1e-5, 1e-7, 1e-15, 0]) == 2
    assert protected([1, 1e-5, 1e-7, 1e-15, 0], floor=1e-10) == 3


@pytest.mark.parametrize("method", ["adam-nscl", "adns"])
def test_float32_and_float64_pick_the_same_space_in_a_wide_layer(method, device):
    model = nn.Sequential(nn.Linear(12, 64), nn.Linear(64, 2))
    tasks, bases = [decaying_rows(200, 12) for _ in range(3)], []
    for dtype, where in ((torch.float64, "cpu"), (torch.float32, device)):
        projector = Projector(copy.deepcopy(model).to(where, dtype), method)
        for rows in tasks:
            projector.remember([rows.to(dtype)])
        bases.append(projector.basis("1").double().cpu())
    assert_same_space(*bases, atol=1e-3)


@pytest.mark.parametrize("gain", [True, False])
def test_the_finished_step_is_projected_and_divided_by_the_root_of_the_free_dimensions(gain):
    model = nn.Linear(24, 3, bias=False).double()
    twin, task = copy.deepcopy(model), (randn(8, 24), torch.randint(3, (8,)))
    start, old = model.weight.detach().clone(), randn(8, 24)
    projector = Projector(model, "adam-nscl", frobenius_gain=gain)
    projector.remember([old])
    for each in (model, twin):
        optimizer = Adam(each.parameters(), lr=0.1, weight_decay=0.1)
        if each is model:
            projector.attach(optimizer)
        loss_on(each, task).backward()
        optimizer.step()
    expected = (twin.weight - start) @ (torch.eye(24) - old.pinverse() @ old) / (4 if gain else 1)
    torch.testing.assert_close(model.weight - start, expected)


def test_with_nothing_free_the_step_is_zero():
    model = nn.Linear(4, 3, bias=False)
    projector, optimizer = (
        Projector(model, "adns", ratio=1, distillation=0),
        Adam(model.parameters()),
    )
    with pytest.warns(ProjectionWarning, match="can no longer learn: the model"):
        learn(projector, optimizer, [[random_task(20, (4,))]] * 2)
    before = weights(model)
    learn(projector, optimizer, [[random_task(20, (4,))]], first=2)
    assert projector.dimensions()[""]["free"] == 0
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)


def test_averaged_batches_count_as_one_example_each():
    model, batches = nn.Conv1d(3, 2, 4, bias=False), [torch.randn(8, 3, 5) for _ in range(2)]
    averaged, plain = (
        Projector(model, "adam-nscl", average_batches=True),
        Projector(model, "adam-nscl"),
    )
    averaged.remember(batches)
    plain.remember([batch.mean(0, keepdim=True) for batch in batches])
    assert averaged.basis("").shape[1] == 4
    assert_same_space(averaged.basis(""), plain.basis(""), atol=1e-5)


def normed():
    return nn.Sequential(nn.Linear(24, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))


def test_norm_layers_keep_training_and_the_penalty_holds_them_back():
    tasks, moved = [[random_task(32)], [random_task(32)]], {}
    for weight in (0, 100, 10_000):
        torch.manual_seed(1)
        model = normed()
        projector = Projector(model, "adam-nscl", norm_penalty=weight)
        optimizer = Adam(model.parameters(), lr=0.01)
        learn(projector, optimizer, tasks[:1], epochs=5)
        assert not optimizer.state
        before = weights(model)
        learn(projector, optimizer, tasks[1:], first=1, epochs=50)
        moved[weight] = relative_change(model[1].weight, before["1.weight"])
        assert relative_change(model[1].running_mean, before["1.running_mean"]) > 0.01
    assert 0 < 3 * moved[10_000] < moved[100] < moved[0]


def test_remember_reads_an_iterator_once_and_leaves_no_gradient():
    model, batches = normed(), [random_task(), random_task()]
    once, twice = Projector(model, "adam-nscl"), Projector(model, "adam-nscl")
    once.remember(iter(batches))
    twice.remember(batches)
    torch.testing.assert_close(once.state_dict()["anchors"], twice.state_dict()["anchors"])
    assert list(once.state_dict()["anchors"]) == ["1.weight", "1.bias"]
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("finish", [lambda output: None, torch.Tensor.detach])
def test_a_forward_that_hides_the_logits_is_named(finish):
    model = normed()
    with pytest.raises(InputError, match="logits"):
        Projector(model, "adam-nscl").remember(
            [random_task()], forward=lambda b: finish(model(b[0]))
        )


@pytest.mark.parametrize(
    ("settings", "stream", "expected"),
    [
        ({}, 3, [160, 155, 150, 150]),
        ({}, None, [160] * 4),
        ({"ratio": 20, "last_ratio": 5, "tasks": 4}, 100, [20, 15, 10, 5]),
        ({"ratio": 20}, 4, [20] * 4),
    ],
)
def test_the_ratio_tightens_over_the_stream(settings, stream, expected):
    method = adns.AdNSMethod(**settings)
    assert [method.ratio_at(Position("", task, stream)) for task in range(4)] == expected


def test_the_plugin_reads_the_length_of_a_sliced_stream():
    stream, free = permuted_digits(3, validation=0.8).train_stream, []
    for tasks in (None, 3, 2):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(256, 10))
        settings = {"ratio": 1e5, "last_ratio": 1, "tasks": tasks, "distillation": 0}
        strategy = build(AdNS, model, **settings)
        strategy.train(stream[:2])
        free.append(strategy.projector.dimensions()["1"]["free"])
    assert free[0] == free[1] > free[2]


@given(seeds, st.integers(3, 40), st.floats(0.3, 1))
def test_the_shared_null_space_is_a_best_low_rank_approximation(seed, count, share):
    torch.manual_seed(seed)
    method, plain = adns.AdNSMethod(ratio=30, shared_rank=share), adam_nscl.AdamNSCLMethod(ratio=30)
    first, second = (Covariance.of(decaying_rows(count, 16, 0.8)) for _ in range(2))
    before = method.remember(method.empty(16), first, Position("", 0))
    after = method.remember(before, second, Position("", 1))["basis"]
    current = plain.remember(before, second, Position("", 1))["basis"]

    def null(basis):
        return torch.linalg.svd(basis).U[:, basis.shape[1] :]

    both = torch.cat([null(before["basis"]), null(current)], dim=1)
    rank = int(share * both.shape[1] / 2 + 1e-9)
    best = torch.linalg.svdvals(both)[:rank].square().sum()
    assert_orthonormal(after)
    assert after.shape[1] == 16 - rank
    torch.testing.assert_close((null(after).T @ both).square().sum(), best, atol=1e-4, rtol=0)


def test_ties_in_the_shared_null_space_are_broken_without_regard_to_energy():
    size, tasks = 200, 5
    energies = torch.cat([torch.full((1,), 1e4), torch.linspace(10, 1, size - 1)]).double()
    rows = energies.sqrt()[:, None] * orthonormal(size, size).T
    bases = []
    for noise in (0, 1e-12):
        projector = Projector(nn.Linear(size, 2, bias=False).double(), "adns", ratio=20)
        for _ in range(tasks):
            projector.remember([rows + noise * torch.randn_like(rows)])
        bases.append(projector.basis(""))
    assert_same_space(*bases)
    assert_inside(rows[:1].T / 100, bases[0])
    # A random subspace holds its share of the energy. The strongest directions would hold 1.7 times
    # as much.
    share = (rows[1:] @ bases[0]).square().sum() / energies[1:].sum()
    assert share == pytest.approx((bases[0].shape[1] - 1) / (size - 1), rel=0.1)


def test_a_shared_head_is_fitted_in_the_teacher_only():
    model, task = small_mlp(), random_task()
    projector = Projector(model, "adns", head_epochs=200, head_lr=1.0, distillation=1.0)
    projector.remember([random_task()])
    before, x = weights(model), task[0]
    projector.begin_task([task])
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)
    right, wrong = (9.0 * nn.functional.one_hot(y % 3, 3) for y in (task[1], task[1] + 1))
    assert projector.penalty(x, right) < projector.penalty(x, wrong) / 2
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)


def test_adns_names_the_calls_that_it_lacks():
    projector, task = Projector(small_mlp(), "adns"), random_task()
    projector.remember([task])
    with pytest.raises(InputError, match="begin_task"):
        projector.penalty(task, torch.zeros(8, 3))
    with pytest.raises(InputError, match="Pass a loader"):
        projector.begin_task(iter([task]))
    with pytest.raises(InputError, match="No example"):
        projector.begin_task([])


class Growing(MultiTaskModule):
    """Avalanche makes its heads as tasks arrive."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(256, 16), nn.BatchNorm1d(16), nn.ReLU())
        self.heads = MultiHeadClassifier(16)

    def forward_single_task(self, x, task_label):
        return self.heads(self.body(x), task_label)


@pytest.mark.parametrize("kind", [AdamNSCL, AdNS])
def test_separate_rates_survive_from_task_to_task(kind):
    model, seen = Growing(), []
    groups = parameter_groups(model, head_lr=0.03, norm_lr=0.02)
    optimizer = Adam(groups, lr=0.01, weight_decay=1e-4)

    def note(optimizer, *_):
        rates = {
            id(part): (group["lr"], group["weight_decay"])
            for group in optimizer.param_groups
            for part in group["params"]
        }
        head = model.heads.classifiers[str(strategy.experience.task_labels[0])].classifier
        seen.append([rates[id(layer.weight)] for layer in (model.body[1], head, model.body[2])])

    optimizer.register_step_pre_hook(note)
    protocol = TrainingProtocol(schedule="steps", milestones=[1], later_lr=0.004)
    strategy = build(kind, model, optimizer, plugins=[protocol], train_epochs=2, train_mb_size=999)
    strategy.train(permuted_digits(3, validation=0.8).train_stream)
    assert seen == [
        [(backbone * factor, 1e-4), (0.03 * factor, 0), (0.02 * factor, 1e-4)]
        for backbone in (0.01, 0.004, 0.004)
        for factor in (1, 0.5)
    ]
