import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from avalanche_sd import SpaceDecoupling
from avalanche_sd.engine.method import Method, Position
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.ranks import ratio_rank
from avalanche_sd.methods.decoupling import Decoupled
from avalanche_sd.methods.gpm import GPMMethod
from tests.support.algebra import (
    assert_inside,
    assert_orthonormal,
    assert_same_space,
    decaying_rows,
    onto,
    orthonormal,
    randn,
    removed_by,
    seeds,
)

SIZE = 24


class Soft(GPMMethod):
    """A base method with strengths below 1."""

    def constrain(self, memory):
        basis = memory["basis"]
        return Constraint(basis, torch.linspace(1, 0.2, basis.shape[1]).double())


class NullSpace(Method):
    """A base method whose space is recomputed and not nested, with a gain and another rank rule."""

    epsilons = (5, 12)

    def empty(self, size):
        return {**super().empty(size), "sum": randn(size, size) * 0}

    def remember(self, memory, covariance, at):
        total = Covariance(memory["sum"]) + covariance
        spectrum = total.spectrum()
        kept = spectrum.leading(self.rank(spectrum.values, 50, total))
        return {"basis": kept.vectors, "sum": total.matrix}

    def rank(self, values, epsilon, whole):
        return ratio_rank(values, epsilon, float(whole.spectrum().values[-1]))

    def gain(self, strengths, size):
        return float(size - len(strengths) + (1 - strengths).square().sum()) ** -0.5


def related_tasks(seed, count=4):
    """Tasks that share some strong directions, and differ in the rest."""
    torch.manual_seed(seed)
    common = orthonormal(SIZE, 3)
    return [
        randn(200, 3) * torch.tensor([8.0, 4.0, 1.0]) @ common.T + decaying_rows(200, SIZE, 0.6)
        for _ in range(count)
    ]


def memories(method, tasks):
    memory = method.empty(SIZE)
    for task, rows in enumerate(tasks):
        memory = method.remember(memory, Covariance.of(rows), Position("layer", task))
        yield memory


def leading(covariance, share):
    values, vectors = torch.linalg.eigh(covariance)
    values, vectors = values.flip(0), vectors.flip(1)
    rank = next(k for k in range(SIZE + 1) if values[:k].sum() >= share * values.sum() - 1e-14)
    return values[:rank], vectors[:, :rank]


def literal_operators(tasks, historic_spaces, settings):
    """The reconstruction of docs/methods.md, with dense matrices and SVDs."""
    old, stability, covariances = randn(SIZE, 0), randn(SIZE, 0), []
    for rows, historic in zip(tasks, historic_spaces, strict=True):
        covariances.append(rows.T @ rows / rows.square().sum())
        _, task_space = leading(covariances[-1], 0.995)
        min_cosine, freed = settings.min_cosine, 1
        if min_cosine is None:
            min_cosine = min(0.999, (rows @ task_space).norm() / rows.norm())
            freed = float((rows @ old).norm() / rows.norm()) ** 2 if old.shape[1] else 1
        left, cosines, _ = torch.linalg.svd(old.T @ task_space, full_matrices=False)
        shared = old @ left[:, cosines >= min_cosine]
        if settings.accumulate:
            rest = shared - onto(stability) @ shared
            left, sines, _ = torch.linalg.svd(rest, full_matrices=False)
            shared = torch.cat([stability, left[:, sines**2 > 1 - min_cosine**2]], dim=1)
        old, stability = historic, shared

        mean, operator = sum(covariances) / len(covariances), 0
        for part, epsilon, zeta, share in (
            (onto(stability), 0.99, settings.stability_zeta, 1),
            (onto(historic) - onto(stability), 0.92, settings.plasticity_zeta, freed),
        ):
            size = round(float(part.trace()))
            kept = size - round(share * (size - len(leading(part @ mean @ part, epsilon)[0])))
            values, vectors = torch.linalg.eigh(part @ mean @ part)
            values, vectors = values[SIZE - kept :], vectors[:, SIZE - kept :]
            strengths = values / (values + zeta) if settings.strength == "ridge" else 1 - zeta
            operator = operator + vectors * strengths @ vectors.T
        yield operator


@given(
    seeds,
    st.sampled_from(
        [
            SpaceDecoupling(),
            SpaceDecoupling(accumulate=True),
            SpaceDecoupling(min_cosine=0.999),
            SpaceDecoupling(min_cosine=0.9, stability_zeta=0.01, plasticity_zeta=0.001),
            SpaceDecoupling(min_cosine=0.9, accumulate=True),
            SpaceDecoupling(strength="constant", stability_zeta=0.1, plasticity_zeta=0.5),
        ]
    ),
)
def test_the_operator_equals_a_literal_transcription(seed, settings):
    tasks, base = related_tasks(seed), GPMMethod(threshold=0.995)
    method = Decoupled(base=base, settings=settings)
    historic = [memory["basis"] for memory in memories(base, tasks)]
    expected = literal_operators(tasks, historic, settings)
    for memory, operator in zip(memories(method, tasks), expected, strict=True):
        constraint = method.constrain(memory)
        torch.testing.assert_close(removed_by(constraint), operator)
    # Only examples in which both parts exist, and one is cut, count.
    assume(constraint.spaces["I_hat"] and 0 < constraint.spaces["R_hat"] < constraint.spaces["R"])


@pytest.mark.parametrize(("base", "keep_all"), [(GPMMethod(), 1), (Soft(), 1), (NullSpace(), 0)])
@given(seeds)
def test_with_nothing_cut_and_no_slack_it_equals_its_base(base, keep_all, seed):
    tasks = related_tasks(seed)
    settings = SpaceDecoupling(
        stability_epsilon=keep_all, plasticity_epsilon=keep_all, stability_zeta=0, plasticity_zeta=0
    )
    method = Decoupled(base=base, settings=settings)
    for own, plain in zip(memories(method, tasks), memories(base, tasks), strict=True):
        torch.testing.assert_close(
            removed_by(method.constrain(own)), removed_by(base.constrain(plain))
        )
        assert method.constrain(own).gain == pytest.approx(base.constrain(plain).gain)


@pytest.mark.parametrize("base", [GPMMethod(threshold=0.995), Soft(), NullSpace()])
@given(seeds, st.booleans())
def test_i_and_r_split_the_historic_space(base, seed, accumulate):
    method = Decoupled(base=base, settings=SpaceDecoupling(accumulate=accumulate))
    for task, memory in enumerate(memories(method, related_tasks(seed))):
        constraint, historic = method.constrain(memory), memory["basis"]
        spaces = constraint.spaces
        assert task > 0 or spaces["I"] == 0
        assert spaces["I"] + spaces["R"] == historic.shape[1]
        assert spaces["I_hat"] + spaces["R_hat"] == constraint.basis.shape[1]
        assert ((constraint.strengths >= 0) & (constraint.strengths <= 1)).all()
        for basis in (memory["stability"], constraint.basis):
            assert_orthonormal(basis)
            assert_inside(basis, historic)


@pytest.mark.parametrize(("forced", "expected"), [(True, 3), (False, 1)])
def test_directions_that_two_large_spaces_must_share_can_be_left_out(forced, expected):
    """Two spaces of 5 in 8 dimensions share two exactly. A third is near, and the rest is not."""
    axes = orthonormal(8, 8).T
    tilted = [axes[2] + 0.02 * axes[5], axes[3] + axes[6], axes[4] + axes[7]]
    base = GPMMethod(threshold=1.0)
    method = Decoupled(base=base, settings=SpaceDecoupling(min_cosine=0.999, forced=forced))
    memory = method.empty(8)
    for task, rows in enumerate([axes[:5], torch.stack([*axes[:2], *tilted])]):
        memory = method.remember(memory, Covariance.of(rows), Position("layer", task))
    torch.testing.assert_close(onto(memory["stability"]), onto(axes[3 - expected : 3].T))


def test_the_stability_space_is_where_tasks_meet_and_it_can_accumulate():
    axes = orthonormal(SIZE, 7)
    tasks = [randn(50, 3) @ axes[:, used].T for used in ([0, 1, 2], [0, 3, 4], [3, 5, 6])]
    for accumulate, expected in ((True, [0, 3]), (False, [3])):
        settings = SpaceDecoupling(accumulate=accumulate)
        *_, memory = memories(Decoupled(base=GPMMethod(threshold=1.0), settings=settings), tasks)
        assert_same_space(memory["stability"], axes[:, expected])


@given(seeds)
def test_without_the_split_one_epsilon_cuts_the_whole_space(seed):
    tasks, settings = related_tasks(seed), SpaceDecoupling(split=False)
    method = Decoupled(base=GPMMethod(threshold=0.995), settings=settings)
    *_, memory = memories(method, tasks)
    mean = sum(rows.T @ rows / rows.square().sum() for rows in tasks) / len(tasks)
    values, vectors = leading(onto(memory["basis"]) @ mean @ onto(memory["basis"]), 0.92)
    expected = vectors * (values / (values + 5e-5)) @ vectors.T
    torch.testing.assert_close(removed_by(method.constrain(memory)), expected)


def test_a_soft_base_is_restricted_to_the_kept_directions():
    tasks, settings = related_tasks(0), SpaceDecoupling(plasticity_zeta=0.01)
    hard = Decoupled(base=GPMMethod(threshold=0.995), settings=settings)
    soft = Decoupled(base=Soft(threshold=0.995), settings=settings)
    *_, memory = memories(hard, tasks)
    kept = hard.constrain(memory)
    root = kept.basis * kept.strengths.sqrt() @ kept.basis.T
    expected = root @ removed_by(soft.base.constrain(memory)) @ root
    torch.testing.assert_close(removed_by(soft.constrain(memory)), expected)


def test_the_defaults_are_those_of_appendix_d():
    settings = SpaceDecoupling()
    assert Decoupled(base=GPMMethod(), settings=settings).epsilons == (0.99, 0.92)
    assert (settings.stability_zeta, settings.plasticity_zeta) == (1e-6, 5e-5)
