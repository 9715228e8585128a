"""Two-sided strengths, against the dense Kronecker formula, which needs no eigenvector."""

import copy
import warnings

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import IncrementalClassifier
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from torch import nn

from avalanche_sd import (
    GPM,
    TRGP,
    InputError,
    ProjectionWarning,
    Projector,
    SpaceDecoupling,
    check_method,
)
from avalanche_sd.engine.capture import output_gradients
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.methods import (
    METHODS,
    Constraint,
    Covariance,
    GPMMethod,
    Method,
    Position,
    two_sided,
)
from avalanche_sd.streams import TensorBatches, permuted_digits
from avalanche_sd.utils.nested import map_tensors
from tests.support import scenarios
from tests.support.algebra import decaying_rows, seeds
from tests.support.combinations import in_pairs
from tests.support.training import (
    assert_equal_weights,
    build,
    learn,
    predict,
    random_task,
    relative_change,
    small_mlp,
    step_for,
    through_a_file,
    train,
    weights,
)
from tests.support.zoo import ZOO, llama, lora, run

SOFTNESS = 0.02
ON = {"softness": SOFTNESS, "two_sided": True, "samples": None}
pytestmark = pytest.mark.filterwarnings("ignore:.*will not learn")


def by_kronecker(step, inputs, gradients, softness=SOFTNESS):
    """``softness (G ⊗ A + softness)⁻¹ vec(step)``, given each task's rows on both sides."""
    a = sum(rows.T @ rows / rows.square().sum() for rows in inputs)
    g = sum(rows.T @ rows / rows.square().sum(0).mean() for rows in gradients) / len(gradients)
    g = 0.9 * g + 0.1 * torch.eye(len(g)).to(g)
    system = torch.kron(g, a) + softness * torch.eye(step.numel()).to(g)
    return softness * torch.linalg.solve(system, step.flatten()).view_as(step)


def by_definition(step, constraint):
    """What the docstring of ``Constraint`` says."""
    basis, outputs = constraint.basis, constraint.outputs
    outputs = step.new_zeros(len(step), 0) if outputs is None else outputs
    along = outputs.T @ step @ basis
    removed = (step @ basis - outputs @ along) * constraint.strengths
    return constraint.gain * (step - (removed + outputs @ (along * constraint.pairs)) @ basis.T)


def constraint_after(inputs, gradients, **settings):
    method = GPMMethod(**ON | settings)
    memory = method.empty(inputs[0].shape[1])
    for task, (rows, own) in enumerate(zip(inputs, gradients, strict=True)):
        at = Position("layer", task, None, None if own is None else Covariance.of(own))
        memory = method.remember(memory, Covariance.of(rows), at)
    return method.constrain(memory)


@given(seeds, st.integers(1, 7), st.lists(st.integers(1, 12), min_size=1, max_size=3))
def test_the_constraint_is_the_kronecker_formula(seed, outputs, lengths):
    torch.manual_seed(seed)
    inputs = [decaying_rows(length, 6, 0.6) for length in lengths]
    gradients = [decaying_rows(length, outputs, 0.5) for length in lengths]
    step = torch.randn(outputs, 6).double()
    constrained = by_definition(step, constraint_after(inputs, gradients))
    torch.testing.assert_close(constrained, by_kronecker(step, inputs, gradients))


@pytest.mark.parametrize("gradients", [3 * torch.eye(4).double(), None], ids=["even", "unknown"])
def test_outputs_that_all_matter_alike_give_the_input_sides_strengths(gradients):
    inputs = [decaying_rows(9, 6, 0.6) for _ in range(2)]
    both, one = (constraint_after(inputs, [gradients] * 2, two_sided=on) for on in (True, False))
    assert both.outputs is None
    torch.testing.assert_close((both.basis, both.strengths), (one.basis, one.strengths))


def test_beyond_the_leading_directions_the_outputs_share_their_importance(monkeypatch):
    monkeypatch.setattr(two_sided, "DIRECTIONS", 2)
    inputs, step = [decaying_rows(9, 6, 0.6)], torch.randn(5, 6).double()
    turn = torch.linalg.qr(torch.randn(5, 5).double()).Q
    full, evened = (
        torch.tensor(energies).double().sqrt().diag() @ turn
        for energies in ([9, 7, 3, 2, 1], [9, 7, 2, 2, 2])
    )
    constraint = constraint_after(inputs, [full])
    assert constraint.outputs.shape == (5, 2)
    torch.testing.assert_close(
        by_definition(step, constraint), by_kronecker(step, inputs, [evened])
    )


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "decay": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.1),
}


@in_pairs(optimizer=OPTIMIZERS, bias=[False, True], batch=[3, 30], penalised=[False, True])
def test_a_real_step_is_the_free_one_under_that_formula(
    optimizer, bias, batch, penalised, device, fast_steps
):
    """With one output, the gradients need no random signs, and can be written down."""
    start = nn.Sequential(nn.Linear(6, 12, bias), nn.Tanh(), nn.Linear(12, 1)).double().to(device)
    *tasks, new = (torch.randn(count, 6).double().to(device) for count in (4, 20, batch))

    def joined(model):
        return torch.column_stack([each.detach() for each in model[0].parameters()])

    steps = []
    for remembered in (tasks, []):
        model = copy.deepcopy(start)
        projector, stepper = Projector(model, **ON), OPTIMIZERS[optimizer](model.parameters())
        projector.attach(stepper)
        for rows in remembered:
            projector.remember([rows])
        loss = model(new).square().sum() + (model[0].weight.sin().sum() if penalised else 0)
        projector.step(stepper, loss)
        steps.append(joined(model) - joined(start))
    inputs = [nn.functional.pad(rows, (0, int(bias)), value=1) for rows in tasks]
    gradients = [((1 - start[:2](rows) ** 2) * start[2].weight).detach() for rows in tasks]
    torch.testing.assert_close(steps[0], by_kronecker(steps[1], inputs, gradients))
    assert any(fast_steps) == (optimizer == "sgd" and batch == 3 and not penalised)


def test_the_fast_path_is_exact_under_autocast(fast_steps):
    model, (x, y) = small_mlp(), random_task()
    projector, optimizer = Projector(model, **ON), torch.optim.SGD(model.parameters(), 1.0)
    projector.remember([random_task(40)])
    plain = Projector(copy.deepcopy(model), **ON)
    plain.load_state_dict(projector.state_dict())
    projector.attach(optimizer)
    before = weights(model)
    with torch.autocast("cpu", torch.bfloat16):
        (first := model[0](x)).retain_grad()
        loss = nn.functional.cross_entropy(model[1:](first), y)
    projector.step(optimizer, loss)
    deltas, rows = first.grad.float(), x.bfloat16().float()
    expected = step_for(plain, {"0.weight": deltas.T @ rows, "0.bias": deltas.sum(0)})
    assert fast_steps == [True, True]
    for name, step in expected.items():
        assert relative_change(before[name] - model.get_parameter(name), step) < 1e-3


class Masking(Method):
    """Closes the strongest input to the strongest output, and the second to all, with a gain."""

    uses_output_gradients = True

    def empty(self, size):
        return {**super().empty(size), "output": torch.zeros(0, 0)}

    def remember(self, memory, covariance, at):
        output = at.output_gradients.spectrum().vectors[:, :1]
        return {"basis": covariance.spectrum().vectors[:, :2], "output": output}

    def constrain(self, memory):
        strengths, pairs = torch.tensor([0.0, 1.0]), torch.ones(1, 2)
        return Constraint(memory["basis"], strengths, 0.5, {}, memory["output"], pairs)


@pytest.mark.parametrize(
    "name", ["conv1d", "conv3d", "batch norm", "registered", "attention", "gpt2"]
)
def test_every_kind_of_layer_steps_by_its_own_constraint(name, device):
    model = ZOO[name].build().double().to(device)
    inputs = map_tensors(
        lambda x: (x.double() if x.is_floating_point() else x).to(device), ZOO[name].inputs()
    )
    projector = Projector(model, Masking(samples=None))
    projector.remember([inputs])
    state, layers = projector.state_dict()["layers"], find_layers(model)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    gradients = {name: torch.randn_like(each) for name, each in model.named_parameters()}
    steps = step_for(projector, gradients)
    assert state
    for name, memories in state.items():
        own = [names[id(each)] for each in layers[name].parameters]
        free, taken = (
            layers[name].join([by[key] for key in own]).cpu() for by in (gradients, steps)
        )
        for group, memory in enumerate(memories):
            expected = by_definition(free[group], Masking().constrain(memory))
            torch.testing.assert_close(taken[group], expected)


def test_with_a_frozen_bias_the_outputs_are_still_told_apart():
    model, old = (
        nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 1)).double(),
        torch.randn(3, 6).double(),
    )
    projector = Projector(model, **ON)
    projector.remember([old])
    model[0].bias.requires_grad_(False)
    free = torch.randn(9, 6).double()
    step = step_for(projector, {"0.weight": free})["0.weight"]
    share = old.square().sum() / (old.square().sum() + len(old))  # of the energy, without the 1
    expected = by_kronecker(free, [old], [model[1].weight.detach()], SOFTNESS / share)
    torch.testing.assert_close(step, expected)


def moved_and_left(model, old, new, rate, steps, **settings):
    """How far the old outputs move, and the share of the loss that is left on the new inputs."""
    model = copy.deepcopy(model).eval()
    projector, optimizer = (
        Projector(model, **ON | settings),
        torch.optim.SGD(model.parameters(), rate),
    )
    projector.attach(optimizer)
    projector.remember([old])
    torch.manual_seed(1)
    before, start = (run(model, inputs).detach() for inputs in (old, new))
    target = start + 0.1 * start.std() * torch.randn_like(start)
    for _ in range(steps):
        optimizer.zero_grad()
        projector.step(optimizer, (run(model, new) - target).square().mean() / start.var())
    projector.detach()
    left = (run(model, new).detach() - target).norm() / (start - target).norm()
    return relative_change(run(model, old), before), float(left)


def test_it_leaves_more_room_than_the_input_side_for_the_same_change_of_old_outputs():
    """Of the 40 hidden outputs, the old head reads two combinations, and the new one two more."""
    body, heads = nn.Linear(10, 40, bias=False), torch.randn(2, 2, 40)
    old, new, targets = torch.randn(200, 10), torch.randn(50, 10), torch.randn(10, 2)

    def trial(**settings):
        model = copy.deepcopy(body)
        projector, optimizer = (
            Projector(model, **ON | settings),
            torch.optim.SGD(model.parameters(), 0.02),
        )
        projector.attach(optimizer)
        projector.remember([old], forward=lambda x: model(x) @ heads[0].T)
        for _ in range(30):
            optimizer.zero_grad()
            projector.step(
                optimizer, loss := (model(new) @ heads[1].T - new @ targets).square().mean()
            )
        return relative_change(
            model(old) @ heads[0].T, body(old).detach() @ heads[0].T
        ), loss.item()

    (moved, left), (moved_alone, left_alone) = trial(), trial(two_sided=False)
    assert moved < moved_alone / 5
    assert left < left_alone / 5


@pytest.mark.parametrize("name", ["transformer", "torchvision resnet", "gpt2", "lora llama"])
def test_old_outputs_move_less_the_lower_the_softness(name, monkeypatch):
    monkeypatch.setattr(output_gradients, "MOST_PASSES", 4)
    model, old, new = ZOO[name].build(), ZOO[name].inputs(), ZOO[name].inputs()
    rate = 1e-4 if "resnet" in name else 0.01
    (firm, left), (loose, _) = (
        moved_and_left(model, old, new, rate, 3, softness=softness) for softness in (1e-6, 1e3)
    )
    assert firm < loose / 30
    assert left < 1


@in_pairs(method=["gpm", "trgp"], optimizer=OPTIMIZERS)
def test_training_goes_on_bit_for_bit_from_a_saved_state(method, optimizer):
    loaders = [[random_task(12) for _ in range(2)] for _ in range(3)]
    projector = Projector(small_mlp(), method, **ON)
    learn(projector, OPTIMIZERS[optimizer](projector.model.parameters()), loaders[:1])
    resumed = Projector(copy.deepcopy(projector.model), method, **ON)
    resumed.load_state_dict(through_a_file(projector.state_dict()))
    for each in (projector, resumed):
        learn(each, OPTIMIZERS[optimizer](each.model.parameters()), loaders[1:], first=1)
    assert_equal_weights(projector.model, resumed.model)


@pytest.mark.parametrize("kind", [GPM, TRGP])
def test_a_strategy_keeps_the_first_task_that_it_would_otherwise_forget(kind):
    stream, accuracies = permuted_digits(tasks=4), []
    for softness in (1e-3, 1e3):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(256, 16), nn.ReLU(), nn.Linear(16, 10))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"softness": softness, "two_sided": True, "plugins": [TensorBatches()]}
        strategy = build(kind, model, optimizer, train_epochs=4, **options)
        strategy.train(stream.train_stream)
        x, y, _ = next(iter(torch.utils.data.DataLoader(stream.test_stream[0].dataset, 1000)))
        with strategy.projector.task(0):
            accuracies.append(float((predict(model, x).argmax(1) == y).float().mean()))
    assert accuracies[0] > max(0.85, accuracies[1] + 0.05)


def test_an_online_stream_gets_the_output_side_of_each_whole_task():
    tasks, model, memories = scenarios.stream(True, True), scenarios.MultiHead(), []
    model.heads.adaptation(tasks[0])
    for experiences in ([tasks[0]], scenarios.online(tasks[:1], 2, True)):
        own = copy.deepcopy(model)
        own.body[1] = nn.Identity()  # its statistics would depend on the batches
        strategy = build(GPM, own, torch.optim.SGD(own.parameters(), 0), **ON)
        strategy.train(experiences)
        (memory,) = strategy.projector.state_dict()["layers"]["body.0"]
        memories.append(memory["outputs"]["leading"].T @ memory["outputs"]["leading"])
    assert relative_change(*memories) < 0.3  # the random signs differ


def test_a_class_incremental_strategy_keeps_all_features_and_not_only_those_that_its_head_reads():
    """The first head has two classes, but the classifier reads all eight features."""
    data = torch.utils.data.TensorDataset(torch.randn(400, 5), labels := torch.arange(400) % 4)
    data.targets = labels.tolist()
    stream = nc_benchmark(data, data, 2, task_labels=False, shuffle=False).train_stream
    model = nn.Sequential(nn.Linear(5, 8), IncrementalClassifier(8))
    strategy = build(GPM, model, **ON)
    strategy.train(stream[0])
    (memory,) = strategy.projector.state_dict()["layers"]["0"]
    assert memory["outputs"]["even"] > 0.7


def test_a_head_may_grow():
    head = IncrementalClassifier(48, 3, masking=False)
    model = nn.Sequential(*small_mlp()[:4], head)
    projector = Projector(model, **ON | {"softness": 1e-6})
    projector.remember([old := random_task()])
    before = predict(model, old[0])
    for classes in (5, 7):
        smaller, head.classifier = head.classifier, nn.Linear(48, classes)
        for part in ("weight", "bias"):
            getattr(head.classifier, part).data[: smaller.out_features] = getattr(smaller, part)
        projector.attach(optimizer := torch.optim.SGD(model.parameters(), 0.1))
        train(model, optimizer, new := random_task())
        projector.remember([new])
    assert relative_change(predict(model, old[0])[:, :3], before) < 0.01


def test_a_new_adapter_of_another_rank_is_protected_by_its_inputs():
    model, (old, new) = lora(llama()), (ZOO["llama"].inputs() for _ in range(2))
    projector = Projector(model, **ON | {"softness": 1e-7})
    projector.remember([old])
    before = run(model.eval(), old).detach()
    model.add_adapter("second", LoraConfig(r=2))
    model.base_model.set_adapter(["default", "second"])
    projector.attach(optimizer := torch.optim.Adam(model.parameters(), 0.01))
    start = run(model, new).detach()
    for _ in range(5):
        optimizer.zero_grad()
        projector.step(optimizer, run(model, new).sin().sum())
    projector.remember([new])
    assert relative_change(run(model, old), before) < 1e-3 * relative_change(run(model, new), start)


def test_drift_is_a_change_that_reaches_the_models_outputs():
    model = nn.Sequential(nn.Linear(6, 30, bias=False), nn.Linear(30, 1, bias=False))
    read = nn.functional.normalize(model[1].weight.detach()).T
    change = torch.randn(30, 6)

    def warnings_after(change):
        projector = Projector(model, **ON)
        projector.remember([torch.randn(20, 6)])
        projector.attach(torch.optim.SGD(model.parameters()))
        model[0].weight.data += change
        with warnings.catch_warnings(
            record=True, action="always", category=ProjectionWarning
        ) as seen:
            projector.detach()
        return [str(each.message)[:17] for each in seen]

    assert warnings_after(change - read @ read.T @ change) == []
    assert warnings_after(0.01 * read @ read.T @ change) == ["0 changed outside"]


@pytest.mark.parametrize("method", ["gpm", "trgp"])
def test_it_passes_the_checks_for_a_users_method(method):
    check_method(METHODS[method](**ON))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"two_sided": True}, r"Set softness=0.003 too"),
        (ON | {"decoupling": SpaceDecoupling()}, "Space Decoupling .* Turn one of the two off"),
        ({"method": "sgp", "two_sided": True}, "two_sided: SGP has strengths of its own"),
        (ON | {"method": "inflora"}, "two_sided: InfLoRA constrains only"),
    ],
)
def test_what_cannot_be_two_sided_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Projector(None, **arguments)


def test_a_state_says_that_only_one_of_the_two_is_two_sided():
    both, one = (Projector(small_mlp(), **ON | {"two_sided": on}) for on in (True, False))
    for each in (both, one):
        each.remember([random_task()])
    for saver, loader in ((both, one), (one, both)):
        with pytest.raises(InputError, match=r"Only one .* has two-sided strengths"):
            loader.load_state_dict(saver.state_dict())


@pytest.mark.parametrize("damage", [{"even": -1.0}, {"leading": torch.ones(3)}, {"other": 1}])
def test_a_damaged_state_is_refused(damage):
    projector = Projector(small_mlp(), **ON)
    projector.remember([random_task()])
    state = projector.state_dict()
    state["layers"]["0"][0]["outputs"] |= damage
    with pytest.raises(InputError, match="damaged"):
        projector.load_state_dict(state)


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        ({"outputs": torch.eye(3)}, r"r x k pair_strengths, where k is 2. .*\[3, 3\] and NoneType"),
        ({"outputs": torch.eye(3), "pair_strengths": torch.ones(2, 3)}, r"and shape \[2, 3\]"),
        ({"outputs": torch.eye(3), "pair_strengths": 2 * torch.ones(3, 2)}, "between 0 and 1"),
        (
            {"outputs": torch.ones(3, 3), "pair_strengths": torch.ones(3, 2)},
            "outputs should be ortho",
        ),
    ],
)
def test_a_constraint_whose_sides_do_not_fit_is_refused(sides, message):
    with pytest.raises(InputError, match=message):
        Constraint(torch.eye(2), torch.ones(2), **sides)


def test_a_method_that_has_not_asked_cannot_return_pairs():
    class Unasked(GPMMethod):
        def constrain(self, memory):
            pairs = torch.ones(1, memory["basis"].shape[1])
            return Constraint(memory["basis"], pairs[0], 1, {}, torch.eye(48, 1), pairs)

    with pytest.raises(InputError, match="Set uses_output_gradients = True"):
        Projector(small_mlp(), Unasked()).remember([random_task()])
