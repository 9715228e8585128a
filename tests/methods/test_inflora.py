"""InfLoRA against its formulas, and its guarantee after real steps."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from avalanche_sd import InputError, Projector, SpaceDecoupling
from avalanche_sd.methods import Constraint, Covariance, GPMMethod, InfLoRAMethod, Position
from tests.support.algebra import assert_same_space, decaying_rows, orthonormal, seeds
from tests.support.training import (
    EXACT,
    learn,
    loss_on,
    predict,
    random_task,
    relative_change,
    small_mlp,
    weights,
)
from tests.support.zoo import Lambda

HARD = SpaceDecoupling(
    stability_epsilon=1, plasticity_epsilon=1, stability_zeta=0, plasticity_zeta=0
)


@given(seeds, st.integers(6, 30), st.integers(0, 3), st.booleans())
def test_the_adapter_holds_the_leading_singular_vectors_of_the_residual(seed, count, old, is_soft):
    torch.manual_seed(seed)
    rows, basis = decaying_rows(count, 12), orthonormal(12, old)
    strengths = torch.rand(old).double() if is_soft else torch.ones(old).double()
    free = torch.eye(12).double() - basis * strengths @ basis.T
    expected = torch.linalg.svd(free @ rows.T @ rows).U[:, :3].T @ free
    method, constraint = InfLoRAMethod(adapter_rank=3), Constraint(basis, strengths)
    down = method.down_projection(Covariance.of(rows), constraint)
    torch.testing.assert_close(down.T @ down, expected.T @ expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("left", [0, 2])
def test_it_takes_no_direction_that_holds_only_noise(left):
    axes = orthonormal(12, 12)
    rows = (torch.randn(40, 9 + left).double() @ axes[:, : 9 + left].T).float().double()
    constraint = Constraint(axes[:, :9], torch.ones(9))
    down = InfLoRAMethod(adapter_rank=4).down_projection(Covariance.of(rows), constraint)
    assert down.norm(dim=1).tolist() == pytest.approx([1] * left + [0] * (4 - left))


@given(seeds, st.floats(0.5, 0.999))
def test_the_basis_covers_squared_eigenvalues_by_a_rising_threshold(seed, threshold):
    torch.manual_seed(seed)
    method = InfLoRAMethod(threshold=threshold)
    memory, basis = method.empty(16), orthonormal(16, 0)
    for task in range(3):
        rows = decaying_rows(40, 16, 0.8)
        whole, share = rows.T @ rows, threshold + (1 - threshold) * task / 5
        for vector in torch.linalg.svd(whole - basis @ basis.T @ whole).U.T:
            if (basis.T @ whole).square().sum() >= share * whole.square().sum():
                break
            basis = torch.column_stack([basis, vector])
        memory = method.remember(memory, Covariance.of(rows), Position("", task, 5))
        assert_same_space(memory["basis"], basis, atol=1e-5)


def test_a_threshold_protects_less_than_under_gpm_but_1_protects_all():
    rows, at = decaying_rows(40, 16, 0.5), Position("", 0)
    ranks = [
        kind(threshold=threshold).task_space(Covariance.of(rows), at).shape[1]
        for threshold in (0.999, 1.0)
        for kind in (InfLoRAMethod, GPMMethod)
    ]
    assert ranks[0] < ranks[1] < ranks[2] == ranks[3] == 16


def multi_head():
    def forward(self, x):
        tokens = self.conv(x.view(-1, 8, 3)).mT
        tokens = self.attention(tokens, tokens, tokens)[0].tanh()
        return self.heads[self.task](self.hidden(tokens.flatten(1)).tanh())

    attention = nn.MultiheadAttention(48, 2, batch_first=True)
    heads = nn.ModuleList(nn.Linear(48, 3) for _ in range(3))
    parts = {"conv": nn.Conv1d(8, 48, 3), "attention": attention, "hidden": nn.Linear(48, 48)}
    return Lambda(forward, **parts, heads=heads)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("decoupling", [None, HARD])
def test_tasks_are_learned_in_low_rank_and_their_outputs_stay(decoupling, is_frozen):
    model, tasks, outputs = multi_head(), [random_task(5) for _ in range(3)], []
    model.requires_grad_(not is_frozen).heads.requires_grad_(True)
    projector = Projector(model, "inflora", decoupling=decoupling, adapter_rank=3, **EXACT)
    for model.task, task in enumerate(tasks):
        before, loss = weights(model), loss_on(model, task)
        optimizer = torch.optim.AdamW(model.parameters(), 0.03)
        learn(projector, optimizer, [[task]], first=model.task, epochs=25)
        assert loss_on(model, task) < loss / 3
        assert weights(model).keys() == before.keys()
        for name in ("conv.weight", "hidden.weight"):
            change = (weights(model)[name] - before[name]).flatten(1)
            assert torch.linalg.matrix_rank(change, rtol=1e-4) == 3
        query, *others = (
            model.attention.in_proj_weight - before["attention.in_proj_weight"]
        ).chunk(3)
        assert not query.any()
        assert others[1].any()
        outputs.append(predict(model, task[0]))
    for model.task, (task, output) in enumerate(zip(tasks, outputs, strict=True)):
        assert relative_change(predict(model, task[0]), output) < 1e-4
    assert not model.hidden._forward_pre_hooks


def test_merging_detaching_and_copying_keep_the_outputs_of_a_task_in_training():
    model, task = small_mlp(), random_task()
    projector, optimizer = Projector(model, "inflora"), torch.optim.Adam(model.parameters(), 0.1)
    projector.attach(optimizer)
    projector.begin_task([task])
    start = predict(model[:3], task[0])
    projector.step(optimizer, loss_on(model, task))
    expected = predict(model[:3], task[0])
    assert relative_change(expected, start) > 0.1
    projector.detach()
    for each in (model, copy.deepcopy(model), projector.export(0)):
        assert torch.equal(predict(each[:3], task[0]), expected)
    for _ in range(2):
        projector.end_task([task])
        assert torch.equal(predict(model[:3], task[0]), expected)


def test_adapt_chooses_the_layers_and_a_bad_choice_is_refused():
    model, task = small_mlp(), [random_task()]
    Projector(model, "inflora", adapt="2").begin_task(task)
    assert [name for name, _ in model.named_parameters()][6:] == ["2.inflora_weight"]
    Projector(model := small_mlp(), "inflora", include=["0", "2"]).begin_task(task)
    assert [name[0] for name, _ in model.named_parameters()][6:] == ["0", "2"]
    with pytest.raises(InputError, match="adapt: no module with parameters matches '7'"):
        Projector(small_mlp(), "inflora", adapt="7").begin_task(task)
    frozen = small_mlp().bfloat16().requires_grad_(False)
    with pytest.raises(InputError, match="half precision"):
        Projector(frozen, "inflora").begin_task([task[0][0].bfloat16()])
    with pytest.raises(InputError, match="no layer to adapt"):
        Projector(small_mlp(), "inflora", adapt="2", include="0").begin_task(task)
