import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adam, AdamW

from avalanche_sd import InputError, NumericalError, ProjectionWarning, Projector, SpaceDecoupling
from tests.support.algebra import assert_orthonormal, assert_same_space
from tests.support.combinations import in_pairs
from tests.support.training import (
    EXACT,
    assert_equal_weights,
    loss_on,
    predict,
    random_task,
    relative_change,
    small_mlp,
    train,
    weights,
)

OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.2),
    "momentum": partial(SGD, lr=0.05, momentum=0.9),
    "decay": partial(SGD, lr=0.2, weight_decay=0.01),
    "adam": partial(Adam, lr=0.01),
    "adamw": partial(AdamW, lr=0.01, weight_decay=0.1),
}


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(8, 16, 3, stride=2),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 48, 2, groups=2, bias=False),
        nn.GroupNorm(2, 48),
        nn.Flatten(),
        nn.Linear(48, 3),
    )


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(24, 32)
        self.heads = nn.ModuleList([nn.Linear(32, 3), nn.Linear(32, 3)])

    def forward(self, x, task=0):
        return self.heads[task](self.body(x).relu())


@in_pairs(name=OPTIMIZERS, build=[small_mlp, small_cnn], fast=[False, True])
def test_old_outputs_stay_while_new_tasks_are_learned(build, name, fast, device):
    model, shape = build().to(device), (24,) if build is small_mlp else (8, 5, 5)
    optimizer = OPTIMIZERS[name](model.parameters())
    projector = Projector(model, **EXACT)
    projector.attach(optimizer)

    remembered = []
    for task in (random_task(4, shape, device) for _ in range(3)):
        first_loss = loss_on(model.eval(), task).item()
        train(model, optimizer, task, steps=40, through=projector if fast else None)
        assert loss_on(model.eval(), task).item() < first_loss / 2
        for inputs, outputs in remembered:
            assert relative_change(predict(model, inputs), outputs) < 1e-4
        projector.remember([task])
        remembered.append((task[0], predict(model, task[0])))


def test_a_detached_model_forgets_and_its_norm_layers_run_again():
    model, old = small_cnn(), random_task(4, (8, 5, 5))
    optimizer, projector = SGD(model.parameters(), lr=0.2), Projector(model, **EXACT)
    projector.remember([old])
    projector.attach(optimizer)
    outputs = predict(model, old[0])
    projector.detach()
    train(model, optimizer, random_task(4, (8, 5, 5)))
    assert relative_change(predict(model, old[0]), outputs) > 0.1
    assert model[1].num_batches_tracked == 30


def test_an_optimizer_with_a_closure_is_projected():
    model, old, new = small_mlp(), random_task(), random_task()
    optimizer, projector = LBFGS(model.parameters(), max_iter=5), Projector(model, **EXACT)
    projector.remember([old])
    projector.attach(optimizer)
    outputs, first_loss = predict(model, old[0]), loss_on(model, new).item()

    def closure():
        optimizer.zero_grad()
        loss = loss_on(model, new)
        loss.backward()
        return loss

    optimizer.step(closure)
    assert loss_on(model, new) < first_loss
    assert relative_change(predict(model, old[0]), outputs) < 1e-4


@pytest.mark.filterwarnings("ignore:The bias of layer")
@pytest.mark.parametrize("frozen", ["weight", "bias"])
def test_freezing_half_of_a_layer_does_not_open_a_leak(frozen):
    model, old = small_mlp(), random_task()
    optimizer, projector = SGD(model.parameters(), lr=0.2), Projector(model, **EXACT)
    projector.remember([old])
    projector.attach(optimizer)
    getattr(model[2], frozen).requires_grad_(False)
    outputs = predict(model, old[0])
    train(model, optimizer, random_task(), through=projector)
    assert relative_change(predict(model, old[0]), outputs) < 1e-4


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_a_soft_constraint_acts_once(momentum):
    layer, inputs = nn.Linear(24, 3, bias=False).double(), torch.randn(8, 24).double()
    half = SpaceDecoupling(plasticity_epsilon=1, plasticity_zeta=0.5, strength="constant")
    projector = Projector(layer, decoupling=half, **EXACT)
    optimizer = SGD(layer.parameters(), lr=1.0, momentum=momentum)
    projector.remember([inputs])
    projector.attach(optimizer)
    projector.attach(optimizer)

    gradient, before = inputs[:3], layer.weight.detach().clone()
    layer.weight.grad = gradient.clone()
    projector.project_gradients(optimizer)
    projector.project_gradients(optimizer)
    optimizer.step()
    torch.testing.assert_close(before - layer.weight, gradient / 2)


def test_a_head_that_took_no_part_stays_free():
    model, (old, _), (new, _) = TwoHeads(), random_task(), random_task()
    optimizer, projector = SGD(model.parameters(), lr=0.1), Projector(model, **EXACT)
    projector.remember([old])
    projector.attach(optimizer)
    model(new, task=1).sum().backward()
    gradient = model.heads[1].weight.grad.clone()
    optimizer.step()
    assert torch.equal(model.heads[1].weight.grad, gradient)
    assert projector.basis("heads.1").shape == (33, 0)
    assert projector.basis("heads.0").shape == (33, 8)


def test_what_cannot_be_projected_is_held_still_and_named():
    model = nn.Sequential(nn.Embedding(9, 24), nn.Linear(24, 3))
    optimizer, projector = AdamW(model.parameters(), lr=0.1), Projector(model, **EXACT)
    with pytest.warns(ProjectionWarning, match=r"0\.weight will not learn"):
        projector.remember([torch.arange(4)])
    projector.attach(optimizer)
    before = weights(model)
    train(model, optimizer, (torch.arange(4, 9), torch.zeros(5, dtype=torch.long)))
    assert torch.equal(model[0].weight, before["0.weight"])
    assert not torch.equal(model[1].weight, before["1.weight"])


@pytest.mark.parametrize(
    ("wrap", "forward"),
    [
        (lambda x: x, None),
        (lambda x: (x, "label"), None),
        (lambda x: [x, x[:, 0], x[:, 1]], None),
        (lambda x: {"x": x, "task": 0}, None),
        (lambda x: {"image": x}, lambda model, batch: model(batch["image"])),
    ],
)
@pytest.mark.parametrize("samples", [None, 125])
def test_every_form_of_batch_gives_the_span_of_the_inputs(wrap, forward, samples):
    model, inputs = TwoHeads(), torch.randn(9, 24)
    projector = Projector(model, threshold=1.0, samples=samples)
    batches = (wrap(batch) for batch in inputs.split(4))
    projector.remember(batches, forward=forward and partial(forward, model))
    assert_orthonormal(projector.basis("body"), atol=1e-6)
    assert_same_space(projector.basis("body"), nn.functional.pad(inputs, (0, 1), value=1).T, 1e-5)


def test_remembering_leaves_no_trace_on_the_model_or_the_generator():
    model = small_cnn()
    model[4].eval()
    loader = torch.utils.data.DataLoader(torch.randn(20, 8, 5, 5), batch_size=4, shuffle=True)
    twin, generator = copy.deepcopy(model), torch.get_rng_state()
    Projector(model, samples=10).remember(loader)
    assert_equal_weights(model, twin)
    assert [part.training for part in model] == [part.training for part in twin]
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_copy_of_the_model_is_not_constrained():
    model, task = small_cnn(), random_task(4, (8, 5, 5))
    projector = Projector(model, **EXACT)
    projector.remember([task])
    projector.attach(SGD(model.parameters(), lr=0.1))
    twin = copy.deepcopy(model)
    train(twin, SGD(twin.parameters(), lr=0.1), task, steps=2)
    assert twin[1].num_batches_tracked == 2


def test_dimensions_count_the_spaces():
    layer, axes = nn.Linear(10, 2, bias=False), torch.eye(10)
    projector = Projector(layer, decoupling=SpaceDecoupling(plasticity_epsilon=0.5), **EXACT)
    projector.remember([axes[:3]])
    projector.remember([axes[2:5]])
    # The tasks overlap by a third, so of the two directions that ε would cut, one is freed.
    expected = {"S": 5, "I": 1, "I_hat": 1, "R": 4, "R_hat": 3, "free": pytest.approx(0.6)}
    assert projector.dimensions() == {"": expected}


@pytest.mark.filterwarnings("ignore:0 changed outside")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_activation_names_its_layer_and_changes_nothing(poison):
    model = small_mlp()
    projector = Projector(model, decoupling=SpaceDecoupling())
    projector.remember([random_task()])
    before = projector.state_dict()
    model[0].bias.data[5] = poison
    with pytest.raises(NumericalError, match="layer '2'"):
        projector.remember([random_task()])
    torch.testing.assert_close(projector.state_dict()["layers"], before["layers"], atol=0, rtol=0)
    assert projector.state_dict()["tasks"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "gmp"}, "Did you mean 'gpm'"),
        ({"treshold": 0.9}, "Did you mean 'threshold'"),
        ({"threshold": 97}, "threshold: should be less than or equal to 1"),
        ({"threshold": 0}, "threshold: should be greater than 0"),
        ({"threshold": float("nan")}, "threshold: should be a finite number"),
        ({"threshold": [0.9, 0.9]}, "map layer names"),
        ({"threshold": {"fc1": 0.9}}, "no layer matches 'fc1'"),
        ({"samples": 0}, "samples: should be greater than or equal to 1"),
        ({"samples": True}, "samples: should be a number"),
        ({"decoupling": True}, r"SpaceDecoupling\(\) or None"),
        ({"decoupling": SpaceDecoupling(stability_epsilon=5)}, "stability_epsilon .* at most 1"),
    ],
)
def test_bad_settings_name_the_cause(settings, message):
    with pytest.raises(InputError, match=message):
        Projector(small_mlp(), **settings)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda projector: projector.remember([]), "Is the loader empty"),
        (lambda projector: projector.remember(torch.randn(4, 24)), "Wrap it in a list"),
        (lambda projector: projector.basis("1"), "No projectable layer is named '1'"),
        (lambda projector: projector.basis("0", group=1), "groups 0 to 0"),
        (lambda projector: projector.project_gradients(None), "Call attach"),
        (lambda projector: Projector(nn.ReLU()), "no layer that can be projected"),
    ],
)
def test_misuse_names_the_remedy(misuse, message):
    with pytest.raises(InputError, match=message):
        misuse(Projector(small_mlp()))


def test_the_projector_does_not_import_avalanche(forking):
    code = (
        "import sys; from avalanche_sd import Projector, SpaceDecoupling, subspace; "
        "print('avalanche' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
