"""The protocol for methods and extensions, and the checks that users run on their own."""

import copy
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from avalanche.models import MTSimpleMLP
from avalanche.training import Naive
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from avalanche_sd import (
    GPM,
    TRGP,
    GPMPlugin,
    InputError,
    NumericalError,
    ProjectionPlugin,
    Projector,
    SpaceDecoupling,
    check_method,
    load_checkpoint,
    save_checkpoint,
)
from avalanche_sd.methods import (
    METHODS,
    Constraint,
    Covariance,
    Extension,
    GPMMethod,
    Method,
    TRGPMethod,
)
from avalanche_sd.streams import permuted_digits
from tests.support.algebra import (
    assert_orthonormal,
    assert_same_space,
    decaying_rows,
    orthonormal,
    seeds,
)
from tests.support.training import (
    assert_equal_weights,
    build,
    learn,
    random_task,
    relative_change,
    small_mlp,
    step_for,
    through_a_file,
    weights,
)

UNCUT = SpaceDecoupling(
    stability_epsilon=1, plasticity_epsilon=1, stability_zeta=0, plasticity_zeta=0
)


class Half(GPMMethod):
    strength: float = 0.5
    speed: float = 1.0

    def constrain(self, memory):
        basis = memory["basis"]
        return Constraint(basis, torch.full((basis.shape[1],), self.strength), self.speed)


class TopOne(Method):
    """A method from scratch, whose memory has entries that are not floating-point tensors."""

    def empty(self, size):
        return {**super().empty(size), "seen": torch.tensor(0), "energy": None}

    def remember(self, memory, covariance, at):
        new = covariance.new_directions(memory["basis"]).vectors[:, :1]
        basis = torch.cat([memory["basis"], new], 1)
        return {"basis": basis, "seen": memory["seen"] + 1, "energy": covariance.trace()}


class Shift(Extension):
    """Gives each task a bias of its own in one layer."""

    layer: str = "hidden"

    def begin_task(self, task):
        bias = task.layers[self.layer].bias
        start = task.stored.get(task.label, torch.zeros_like(bias))
        task.scratch["shift"] = task.add_parameter(self.layer, f"shift_{task.label}", start)

    @contextmanager
    def as_task(self, context, label, folded):
        layer = context.layers[self.layer]
        shift = context.open_tasks.get(label, {}).get("shift", context.stored.get(label))
        if shift is None:
            yield
        elif folded:
            before = layer.bias.data
            layer.bias.data = before + shift.detach().to(before)
            try:
                yield
            finally:
                layer.bias.data = before
        else:
            with layer.module.register_forward_hook(
                lambda _, __, output: output + shift.to(output)
            ):
                yield

    def remember(self, task):
        return {**task.stored, task.label: task.scratch["shift"]}


@pytest.mark.parametrize("decoupling", [None, UNCUT])
@pytest.mark.parametrize(
    "choice",
    [
        {"method": Half(strength=0.25, speed=2, threshold=1)},
        {"method": Half, "strength": 0.25, "speed": 2, "threshold": 1},
        {"method": Half(strength=0.25, speed=7), "speed": 2, "threshold": 1},
    ],
)
def test_a_users_constraint_is_what_the_step_obeys(choice, decoupling):
    model = nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    projector = Projector(model, **choice, decoupling=decoupling)
    projector.remember([torch.tensor([[2.0, 0, 0], [0, 1, 0]])])
    projector.attach(optimizer)
    before = model.weight.detach().clone()
    projector.step(optimizer, model(torch.ones(3)).sum())
    assert (before - model.weight)[0].tolist() == pytest.approx([1.5, 1.5, 2], abs=1e-6)


def test_sd_protects_no_more_than_a_users_constraint_does():
    class First(GPMMethod):
        def constrain(self, memory):
            return Constraint(memory["basis"][:, :1], torch.ones(1))

    inputs, gradient, steps = torch.randn(5, 8), torch.randn(20, 8), []
    for decoupling in (None, UNCUT):
        projector = Projector(nn.Linear(8, 20, bias=False), First, decoupling=decoupling)
        projector.remember([inputs])
        steps.append(step_for(projector, {"weight": gradient})["weight"])
    torch.testing.assert_close(*steps)
    assert torch.linalg.matrix_rank(steps[0], rtol=1e-4) == 7


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])
def test_a_subclass_of_trgp_trains_its_scaling_in_the_one_plugin(decoupling):
    class Twin(TRGPMethod):
        pass

    stream, model = permuted_digits(3, validation=0.95).train_stream, MTSimpleMLP(256, 32)
    twin, plugin = (
        copy.deepcopy(model),
        ProjectionPlugin(method=Twin(trust=0), decoupling=decoupling),
    )
    strategies = [
        build(TRGP, model, trust=0, decoupling=decoupling),
        build(Naive, twin, plugins=[plugin]),
    ]
    for strategy in strategies:
        torch.manual_seed(0)
        strategy.train(stream)
    assert_equal_weights(strategies[0].projector.export(2), plugin.projector.export(2))
    assert (
        relative_change(
            plugin.projector.export(2).features[0].weight, weights(twin)["features.0.weight"]
        )
        > 1e-4
    )


def test_a_memory_comes_back_as_it_was_saved():
    projector, restored = (Projector(nn.Linear(8, 2), TopOne) for _ in range(2))
    projector.remember([torch.ones(1, 8)])
    restored.load_state_dict(through_a_file(projector.state_dict()))
    (memory,) = restored.state_dict()["layers"][""]
    assert (memory["seen"].dtype, int(memory["seen"]), memory["energy"]) == (torch.int64, 1, 9)
    with pytest.raises(InputError, match="saved by 'TopOne', but this projector is 'gpm'"):
        Projector(nn.Linear(8, 2)).load_state_dict(projector.state_dict())


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])
@pytest.mark.parametrize(
    ("hook", "result", "message"),
    [
        ("remember", lambda b: None, "should return a dict"),
        ("remember", lambda b: {"basis": b, "extra": 1}, "'extra'"),
        ("remember", lambda b: {"basis": b.T}, "do not fit each other"),
        ("remember", lambda b: {"basis": b.numpy()}, "numpy.ndarray"),
        ("constrain", lambda b: b, "should return a Constraint"),
        ("constrain", lambda b: Constraint(b, 0.5), "a tensor of k strengths"),
        ("constrain", lambda b: Constraint(b, torch.full([2], 1.5)), "between 0 and 1"),
        ("constrain", lambda b: Constraint(b, torch.full([2], torch.nan)), "between 0 and 1"),
        ("constrain", lambda b: Constraint(2 * b, torch.ones(2)), "orthonormal"),
        ("constrain", lambda b: Constraint(b[:4], torch.ones(2)), "8 inputs"),
        ("constrain", lambda b: Constraint(b, torch.ones(2), -1), "gain"),
    ],
)
def test_a_mistake_in_a_method_is_named_and_changes_nothing(hook, result, message, decoupling):
    basis = torch.eye(8, dtype=torch.float64)[:, :2]
    kind = type("Broken", (GPMMethod,), {hook: lambda *_: result(basis), "__module__": __name__})
    projector = Projector(nn.Linear(8, 2, bias=False), kind, decoupling=decoupling)
    with pytest.raises(InputError, match=message):
        projector.remember([basis.T.float()])
    assert projector.tasks == 0


@pytest.mark.parametrize(
    ("stored", "error", "message"),
    [
        ({"mean": np.float64(1)}, InputError, "numpy.float64"),
        ({"mean": torch.tensor(torch.inf)}, NumericalError, "NaN or infinity"),
        ([1], InputError, "should return a dict"),
    ],
)
def test_an_extension_stores_only_what_will_load(stored, error, message):
    class Keeper(Extension):
        def remember(self, task):
            return stored

    projector = Projector(small_mlp(), extensions=[Keeper])
    with pytest.raises(error, match=f"Keeper.remember.*{message}"):
        projector.remember([random_task()])
    assert projector.tasks == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": GPM}, "GPM is no method.*GPMMethod"),
        ({"method": Shift()}, "Shift is no method"),
        ({"extensions": [Half()]}, "Half is no extension"),
        ({"extensions": ["flat"]}, "unknown extension 'flat'"),
        ({"method": Half(), "strenght": 1}, "Did you mean 'strength'"),
    ],
)
def test_a_wrong_choice_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        ProjectionPlugin(**arguments)


def test_a_named_plugin_takes_no_other_method():
    with pytest.raises(InputError, match="Use ProjectionPlugin"):
        GPMPlugin(method="sgp")


def test_the_hooks_run_in_the_documented_order():
    calls = []

    class Spy(Extension):
        def begin_task(self, task):
            calls.append(f"begin {task.label} after {task.tasks}")

        @contextmanager
        def around_step(self, step):
            calls.append("enter")
            yield
            gradients = [each.grad for each in step.parameters().values()]
            calls.append(f"exit with gradient: {gradients[0] is not None}")

        def penalty(self, step):
            calls.append(f"penalty for {len(step.output)} of {len(step.batch[0])}")

        def end_task(self, task):
            calls.append(f"end with {sum(len(batch[0]) for batch in task.batches)}")

        def watch_outputs(self, task):
            return lambda output: calls.append(f"output with graph: {output.requires_grad}")

        def remember(self, task):
            calls.append("remember")
            return task.stored

    experience = permuted_digits(1, validation=0.99).train_stream[0]
    build(GPM, MTSimpleMLP(256, 32), extensions=[Spy]).train(experience)
    count = len(experience.dataset)
    assert calls == [
        "begin 0 after 0",
        "enter",
        f"penalty for {count} of {count}",
        "exit with gradient: True",
        f"end with {count}",
        "output with graph: True",
        "remember",
    ]


@pytest.mark.parametrize("decoupling", [None, SpaceDecoupling()])
@pytest.mark.parametrize("kind", [GPM, TRGP])
def test_a_users_parameters_train_are_routed_by_task_and_are_stored(kind, decoupling, tmp_path):
    benchmark = permuted_digits(3, validation=0.95)

    def make():
        torch.manual_seed(0)
        extensions = [Shift(layer="features.0")]
        options = {"extensions": extensions, "decoupling": decoupling, "train_epochs": 5}
        return build(kind, MTSimpleMLP(256, 32), criterion=criterion, **options)

    def criterion(output, y):
        outputs.append(output.detach())
        return nn.functional.cross_entropy(output, y)

    strategy, resumed, outputs = make(), make(), []
    strategy.train(benchmark.train_stream)
    save_checkpoint(strategy, tmp_path / "strategy.pt")
    load_checkpoint(resumed, tmp_path / "strategy.pt", benchmark.train_stream)
    assert not any("shift" in name for name in strategy.model.state_dict())
    shifts = strategy.projector.state_dict()["Shift"]
    assert min(shifts[task].abs().max() for task in range(3)) > 1e-3

    for task, experience in enumerate(benchmark.test_stream):
        x, _, labels = experience.dataset.collate_fn(list(experience.dataset))
        expected = strategy.projector.export(task).eval()(x, labels)
        plain = strategy.model.eval()(x, labels)
        resumed.eval_mb_size = len(x)
        outputs.clear()
        resumed.eval(experience)
        torch.testing.assert_close(outputs, [expected], atol=1e-5, rtol=0)
        assert (plain - expected).abs().max() > 1e-3


def test_a_task_that_fails_to_begin_leaves_no_parameter_behind():
    class Failing(Extension):
        def begin_task(self, task):
            task.add_parameter("0", "extra", torch.zeros(3))
            task.add_parameter("0", "weight", torch.zeros(3))

    model = small_mlp()
    with pytest.raises(InputError, match="already has an attribute 'weight'"):
        Projector(model, extensions=[Failing]).begin_task([random_task()])
    assert list(model.state_dict()) == list(small_mlp().state_dict())


def test_distillation_acts_under_autocast():
    model, tasks = small_mlp(), [[random_task(32)] for _ in range(2)]
    projector = Projector(model, "adns", head_epochs=0, ratio=1e6)
    learn(projector, torch.optim.Adam(model.parameters()), tasks[:1])
    projector.begin_task(tasks[1])
    model[4].weight.data.mul_(8)
    ((x, _),), gradients = tasks[1], []
    for autocast in (False, True):
        with torch.autocast("cpu", enabled=autocast):
            gradients += torch.autograd.grad(projector.penalty(x, model(x)), model[4].weight)
    assert relative_change(gradients[1], gradients[0]) < 0.1


@pytest.mark.parametrize(
    ("method", "extensions"),
    [(method, ["flat-minima", "weight-merging", Shift]) for method in METHODS]
    + [("gpm", []), (Half, []), (TopOne, [Shift])],
)
def test_sound_methods_pass_the_conformance_checks(method, extensions):
    generator = torch.get_rng_state()
    assert check_method(method, extensions) is None
    assert torch.equal(torch.get_rng_state(), generator)


class Editing(GPMMethod):
    def remember(self, memory, covariance, at):
        memory.update(super().remember(memory, covariance, at))
        return memory


class Random(Half):
    def remember(self, memory, covariance, at):
        return {"basis": torch.linalg.qr(torch.randn(covariance.size, 2).double()).Q}


class Forgetful(Extension):
    _anchor = None

    def penalty(self, step):
        return (
            None
            if self._anchor is None
            else (step.model.hidden.weight - self._anchor).square().sum()
        )

    def remember(self, task):
        self._anchor = task.model.hidden.weight.detach().clone()
        return {}


class Leaky(Extension):
    @contextmanager
    def around_step(self, step):
        step.model.hidden.weight.data.add_(1e-4)
        yield


class Unfoldable(Shift):
    def as_task(self, context, label, folded):
        return super().as_task(context, -1 if folded else label, folded)


class Amnesic(Method):
    def remember(self, memory, covariance, at):
        return {"basis": covariance.spectrum().leading(2).vectors}


class Detached(Extension):
    def penalty(self, step):
        return step.output.detach().square().mean()


class Littering(Extension):
    def begin_task(self, task):
        task.model.register_buffer(f"count{task.label}", torch.zeros(1))


@pytest.mark.parametrize(
    ("method", "extension", "message"),
    [
        (Editing, None, "Editing, without Space Decoupling: remember edits its arguments"),
        (Random, None, "another result"),
        (Half(strength=0), None, "protects no direction"),
        (Half(strength=2), None, "between 0 and 1"),
        (Amnesic, None, "lacks the first task's strongest direction"),
        ("gpm", Detached, "penalty has no gradient"),
        ("gpm", Forgetful, "differently after saving and loading"),
        ("gpm", Leaky, "moved along protected directions"),
        ("gpm", Unfoldable, "export gives other outputs"),
        ("gpm", Littering, "other parameters after remember"),
    ],
)
def test_the_conformance_checks_name_what_is_wrong(method, extension, message):
    with pytest.raises(AssertionError, match=message):
        check_method(method, [extension] if extension else [])


def test_a_field_may_not_hide_a_function():
    with pytest.raises(InputError, match=r"LowRank\.rank would hide"):

        class LowRank(GPMMethod):
            rank: int = 4


def test_every_hook_gets_the_strategys_criterion_and_task_labels():
    seen = {}

    class Spy(Extension):
        def penalty(self, step):
            seen["labels"] = step.task_labels.unique().tolist()

        def remember(self, task):
            seen["loss"] = task.loss(next(iter(task.batches))).item()
            return {}

    strategy = build(
        GPM, MTSimpleMLP(256, 32), extensions=[Spy], criterion=lambda x, y: 0 * x.sum() + 7
    )
    strategy.train(permuted_digits(2, validation=0.99).train_stream)
    assert seen == {"labels": [1], "loss": 7}


def test_a_parameter_that_is_added_to_a_frozen_layer_trains():
    model = small_mlp()
    model[0].requires_grad_(False)
    projector = Projector(model, extensions=[Shift(layer="0")])
    learn(projector, torch.optim.SGD(model[2:].parameters(), lr=1), [[random_task()]])
    assert projector.state_dict()["Shift"][0].abs().max() > 1e-3


def test_two_extensions_cannot_report_under_one_key():
    class First(Extension):
        def report(self, context):
            return {"steps": 1}

    class Second(First):
        pass

    with pytest.raises(InputError, match="another extension reports 'steps'"):
        Projector(small_mlp(), extensions=[First, Second]).extension_reports()


@pytest.mark.parametrize("name", ["weight", "gains", "checks", "smallest_value"])
def test_a_name_near_an_undocumented_function_is_no_misspelling(name):
    kind = type("Mine", (GPMMethod,), {name: lambda self: 3, "__module__": __name__})
    assert getattr(kind(), name)() == 3


@pytest.mark.parametrize(
    ("base", "name", "function", "message"),
    [
        (GPMMethod, "constraint", lambda self, memory: None, "Did you mean 'constrain'"),
        (Extension, "penality", lambda self, step: None, "Did you mean 'penalty'"),
        (Extension, "before_task", lambda self, task: None, "overrides no hook"),
        (Extension, "penalty", lambda self, step: step.output, "a scalar tensor"),
        (Extension, "around_step", lambda self, step: (yield), "contextmanager"),
        (Extension, "begin_task", lambda self, task: setattr(self, "old", 1), "task.scratch"),
        (Extension, "begin_task", lambda _, t: t.add_parameter(t.layers["0"], "a", 0), "s name"),
    ],
)
def test_a_newcomers_mistake_is_named(base, name, function, message):
    def use():
        kind, (x, y) = (
            type("Mine", (base,), {name: function, "__module__": __name__}),
            random_task(),
        )
        projector = Projector(small_mlp(), extensions=[kind])
        projector.begin_task([(x, y)])
        with projector.task(0, batch=(x, y)):
            projector.penalty(x, projector.model(x))

    with pytest.raises(InputError, match=message):
        use()


@given(seeds, st.integers(0, 8), st.integers(1, 12))
def test_new_directions_complete_a_basis_to_the_span_of_the_inputs(seed, rank, count):
    torch.manual_seed(seed)
    basis, rows = orthonormal(8, rank), decaying_rows(count, 8)
    grown = torch.cat([basis, Covariance.of(rows).new_directions(basis).vectors], 1)
    assert_orthonormal(grown)
    assert_same_space(grown, torch.cat([basis, rows.T], 1))


@pytest.mark.parametrize("left_out", ["begin_task", "task", "penalty"])
def test_a_loop_that_leaves_out_an_extensions_call_is_refused_before_the_step(left_out):
    class Penalised(Shift):
        def penalty(self, step):
            return None

    model, (x, y) = small_mlp(), random_task()
    projector, before = Projector(model, extensions=[Penalised(layer="0")]), model[0].weight.clone()
    projector.attach(optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    if left_out != "begin_task":
        projector.begin_task([(x, y)])
    with nullcontext() if left_out == "task" else projector.task(0):
        loss = nn.functional.cross_entropy(model(x), y)
    loss = loss if left_out == "penalty" else loss + projector.penalty()
    with pytest.raises(InputError, match=rf"Penalised must .*projector\.{left_out}\("):
        projector.step(optimizer, loss)
    assert torch.equal(model[0].weight, before)
