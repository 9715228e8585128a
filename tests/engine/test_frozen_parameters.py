"""Every parameter and buffer is projected, frozen or named, and the report says which."""

import re
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from avalanche_sd import InputError, ProjectionWarning, Projector, register_layer
from tests.support.training import EXACT, predict, random_task, relative_change, train, weights
from tests.support.zoo import Lambda


def network():
    parts = {
        "body": nn.Sequential(nn.Linear(24, 40), nn.BatchNorm1d(40), nn.Tanh(), nn.Linear(40, 32)),
        "gate": nn.PReLU().requires_grad_(False),
        "head": nn.Linear(32, 3),
        "spare": nn.Linear(32, 3),
    }
    return Lambda(lambda self, x: self.head(self.gate(self.body(x))), **parts)


def changed_by_training(model, projector):
    optimizer, before = AdamW(model.parameters(), lr=0.01), weights(model)
    projector.attach(optimizer)
    train(model, optimizer, random_task(), steps=5)
    after = weights(model)
    return {key.rpartition(".")[0] for key in before if not torch.equal(before[key], after[key])}


def rows_of(report):
    cells = (re.split(r"\s{2,}", line.strip()) for line in report.split("\n\n")[0].splitlines()[2:])
    return {name: rest for name, *rest in cells}


def test_include_projects_these_layers_and_holds_the_rest_still():
    model, old = network(), random_task()
    model.body.append(nn.PReLU())  # no layer, so include has not decided on it
    projector, outputs = Projector(model, include="body.[3]", **EXACT), predict(model, old[0])
    with pytest.warns(ProjectionWarning, match=r"^body\.\d\.weight will not learn"):
        projector.remember([old])
    assert changed_by_training(model, projector) == {"body.3"}
    assert list(projector.dimensions()) == ["body.3"]
    assert relative_change(predict(model, old[0]), outputs) < 1e-4


def test_exclude_frees_these_modules_and_names_them():
    model, old = network(), random_task()
    projector, features = Projector(model, exclude=["head"], **EXACT), predict(model.body, old[0])
    outputs = predict(model, old[0])
    with pytest.warns(ProjectionWarning, match=r"^head\.weight, head\.bias are not protected"):
        projector.remember([old])
    assert changed_by_training(model, projector) == {"body.0", "body.3", "head"}
    assert relative_change(predict(model.body, old[0]), features) < 1e-4
    assert relative_change(predict(model, old[0]), outputs) > 1e-2

    stricter = Projector(model, **EXACT)
    projector.detach()
    with pytest.warns(ProjectionWarning, match="head.bias will not learn"):
        stricter.load_state_dict(projector.state_dict())
    assert "head" not in changed_by_training(model, stricter)


def test_norm_layers_follow_hold_norms():
    model = network()
    projector = Projector(model, hold_norms=False)
    with pytest.warns(ProjectionWarning, match=r"running_mean.* are not protected"):
        projector.remember([random_task()])
    assert "body.1" in changed_by_training(model, projector)

    model = network()
    projector = Projector(model, "adam-nscl", hold_norms=True)
    projector.remember([random_task()])
    assert "body.1" not in changed_by_training(model, projector)
    assert projector.state_dict()["anchors"] == {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"include": "haed"}, "include: no module with parameters matches 'haed'. .*'head'"),
        ({"exclude": ["head", "*.attn"]}, r"exclude: no module with parameters matches '\*.attn'"),
        ({"exclude": "*.bias"}, "matches half of layer 'body.0'"),
        ({"include": "gate"}, r"matches only gate \(PReLU\), which cannot .*register_layer"),
        ({"include": "head", "exclude": "h*"}, "leave no layer"),
        ({"include": []}, "leave no layer"),
        ({"exclude": [3]}, "exclude: no module with parameters matches '3'"),
        ({"exclude": [1.5]}, "exclude.0: should be a valid string"),
    ],
)
def test_a_bad_pattern_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        Projector(network(), **settings)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_an_unsupported_model_is_named():
    with pytest.raises(InputError, match=r"0 \(LSTM\), 1 \(ConvTranspose1d\)"):
        Projector(nn.Sequential(nn.LSTM(2, 2), nn.ConvTranspose1d(2, 2, 2)))
    with pytest.raises(InputError, match="module '1' is TorchScript"):
        Projector(nn.Sequential(nn.Linear(2, 2), torch.jit.script(nn.Linear(2, 2))))
    with pytest.raises(InputError, match=r"'0\.weight' is lazy"):
        Projector(nn.Sequential(nn.LazyLinear(2))).remember([torch.ones(2, 2)])


def test_the_report_has_each_tensor_and_the_directions():
    model = network()
    projector = Projector(model, **EXACT)
    assert {row[-1] for row in rows_of(projector.report()).values()} == {"free"}
    projector.remember([random_task(8)])
    rows = rows_of(projector.report())
    assert list(rows) == list(model.state_dict())
    assert rows["body.0.weight"] == ["40 × 24", "projected", "8", "17", "1.6 kB"]  # 25 × 8 doubles
    assert rows["body.0.bias"] == ["40", "projected"]
    assert rows["body.1.running_var"] == ["40", "frozen"]
    assert rows["spare.weight"] == ["3 × 32", "free"]
    assert "Memory held on the CPU: 6.34 kB" in projector.report()  # (25 + 41 + 33) × 8 doubles


def test_the_report_of_a_null_space_method_shows_its_norm_layers():
    projector = Projector(network(), "adam-nscl")
    projector.remember([random_task()])
    rows = rows_of(projector.report())
    assert rows["body.1.weight"][1] == "penalised"
    assert rows["body.1.running_mean"][1] == "not protected"


def test_a_full_layer_is_named_once():
    model = network()
    projector = Projector(model, **EXACT)
    with pytest.warns(ProjectionWarning, match=r"can no longer learn: body\.0\. "):
        projector.remember([random_task(28)])
    projector.attach(SGD(model.parameters()))
    assert rows_of(projector.report())["body.0.weight"][1:4] == ["projected, full", "25", "0"]


def test_a_warning_that_is_an_error_leaves_the_projector_as_it_was():
    projector = Projector(network(), **EXACT)
    with pytest.raises(ProjectionWarning):
        projector.remember([random_task(28)])
    assert projector.state_dict()["tasks"] == 0


class Cached(nn.Module):
    """Evaluation reads a cache that training fills. ``spare`` is for a later task."""

    def __init__(self):
        super().__init__()
        self.a, self.cache = nn.Linear(24, 3), torch.ones(3)
        self.scale, self.spare = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.zeros(3))

    def forward(self, x):
        if not self.training:
            return self.a(x) * self.cache
        self.cache = self.scale.detach().exp()
        return self.a(x) * self.scale.exp()


class Folding(nn.Module):
    """It adds a low-rank term to its weight in ``eval``, and takes it out again in ``train``."""

    def __init__(self):
        super().__init__()
        self.a, self.base = nn.Linear(24, 24), nn.Linear(24, 3).requires_grad_(False)
        self.down, self.up = nn.Linear(24, 2, bias=False), nn.Linear(2, 3, bias=False)
        self.spare = nn.Parameter(torch.zeros(3))

    def train(self, mode=True):
        if mode != self.training:
            self.base.weight.data += (-1 if mode else 1) * (self.up.weight @ self.down.weight).data
        return super().train(mode)

    def forward(self, x):
        x = self.a(x)
        return self.base(x) + (self.up(self.down(x)) if self.training else 0)


@pytest.mark.parametrize("starts_training", [False, True])
@pytest.mark.parametrize(("kind", "hidden"), [(Cached, "scale"), (Folding, "down.weight")])
def test_a_use_that_evaluation_hides_is_found_and_frozen(kind, hidden, starts_training):
    model, old = kind(), random_task()
    outputs, projector = predict(model, old[0]), Projector(model, **EXACT)
    model.train(starts_training)
    with pytest.warns(ProjectionWarning, match=rf"^{hidden}.* will not learn"):
        projector.remember([old])
    assert "a" in changed_by_training(model, projector)
    assert relative_change(predict(model, old[0]), outputs) < 1e-4
    assert rows_of(projector.report())["spare"][1] == "free"


def test_casts_and_borrowed_shapes_do_not_cost_a_layer_its_learning():
    def forward(self, x):
        zeros = self.a.weight.new_zeros(3) + torch.zeros_like(self.a.bias)
        return nn.functional.linear(x, self.a.weight.to(x.dtype), self.a.bias.float()) + zeros

    projector = Projector(Lambda(forward, a=nn.Linear(24, 3)), **EXACT)
    projector.remember([random_task()])
    assert projector.basis("a").shape == (25, 8)


def count_calls(self, x):
    self.counts += self.training
    return self.a(x) + self.counts


def average_through_data(self, x):
    self.centre.data.add_(0.01 * self.training)
    return self.a(x) - self.centre


def bypass_the_call(self, x):
    return self.norm.forward(self.a(x))


@pytest.mark.parametrize(
    ("forward", "name"),
    [(count_calls, "counts"), (average_through_data, "centre"), (bypass_the_call, "running_mean")],
)
def test_what_cannot_be_held_is_named_within_a_hundred_steps(forward, name):
    centre = nn.Parameter(torch.ones(3), requires_grad=False)
    model = Lambda(forward, a=nn.Linear(24, 3), centre=centre, norm=nn.BatchNorm1d(3))
    model.register_buffer("counts", torch.zeros(3, dtype=torch.long))
    optimizer, projector = SGD(model.parameters()), Projector(model)
    projector.remember([random_task()])
    projector.attach(optimizer)
    with pytest.warns(ProjectionWarning, match=rf"{name}\b.* changed outside the step"):
        train(model, optimizer, random_task(), steps=100)


def test_steps_after_detach_are_noticed_at_the_next_remember():
    model = network()
    projector = Projector(model, **EXACT)
    projector.remember([random_task()])
    projector.detach()
    train(model, SGD(model.parameters(), lr=0.1), random_task(), steps=3)
    with pytest.warns(
        ProjectionWarning, match=r"^body\.0, body\.3, head, body\.1\..* Attach every"
    ):
        projector.remember([random_task()])


def test_a_layer_that_is_unfrozen_too_late_is_refused():
    model = network()
    model.head.requires_grad_(False)
    optimizer, projector = SGD(model.parameters()), Projector(model)
    projector.remember([random_task()])
    projector.attach(optimizer)
    model.head.requires_grad_(True)
    before = weights(model)
    with pytest.raises(InputError, match=r"head\.bias cannot learn: they were frozen"):
        train(model, optimizer, random_task(), steps=1)
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)


def test_a_complex_layer_is_held_still():
    complex_part = nn.Linear(24, 24, bias=False, dtype=torch.cfloat)
    model = Lambda(lambda s, x: s.b(s.a(x.cfloat()).abs()), a=complex_part, b=nn.Linear(24, 3))
    with pytest.warns(ProjectionWarning, match=r"^a\.weight will not learn"):
        Projector(model).remember([random_task()])


def test_a_registered_layer_may_make_its_own_rows():
    class Quadratic(nn.Linear):
        def forward(self, x, *, gain):
            return (gain * torch.cat([x, x * x], -1)) @ self.weight.T + self.bias

    model = Lambda(lambda self, x: self.a(x, gain=2.0), a=Quadratic(48, 3))
    old = random_task()
    register_layer(Quadratic)
    with pytest.raises(InputError, match=r"'a' does not fit .* length 48, and got \[8, 24\]"):
        Projector(model).remember([old])
    register_layer(Quadratic, weight="wieght")
    with pytest.raises(InputError, match="Did you mean 'weight'"):
        Projector(model)

    register_layer(Quadratic, rows=lambda module, x, gain: gain * torch.cat([x, x * x], -1))
    projector, outputs = Projector(model, **EXACT), predict(model, old[0])
    projector.remember([old])
    assert changed_by_training(model, projector) == {"a"}
    assert relative_change(predict(model, old[0]), outputs) < 1e-4


def test_a_covariance_that_cannot_fit_is_refused_before_it_is_made():
    """The patches overlap, so that a small image has a million rows of a million inputs."""
    model = nn.Sequential(nn.Conv1d(1, 1, 10**6, bias=False))
    image = torch.ones(1, 1, 2 * 10**6)
    projector = Projector(model)
    with pytest.raises(InputError, match=r"layer '0', with 1000000 inputs, takes 8\.0 TB.*Freeze"):
        projector.remember([image])
    assert projector.state_dict()["tasks"] == 0


def test_few_rows_of_a_wide_layer_fit_unless_the_method_needs_the_whole_matrix():
    layer, inputs = nn.Linear(10**6, 1, bias=False), torch.randn(3, 10**6)
    projector = Projector(layer, **EXACT)
    projector.remember([inputs])
    assert projector.basis("").shape == (10**6, 3)
    with pytest.raises(InputError, match=r"takes 8\.0 TB"):
        Projector(layer, "adns").remember([inputs])


def test_the_budget_counts_all_layers(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=800_000))
    model = nn.Sequential(*(nn.Linear(99, 99) for _ in range(4)))
    Projector(model[:2]).remember([torch.randn(125, 99)])
    with pytest.raises(InputError, match=r"layer '2'.* 800 kB are free"):
        Projector(model).remember([torch.randn(125, 99)])


def test_the_budget_counts_the_gradients_at_the_outputs(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=800_000))
    model, batches = nn.Sequential(nn.Linear(3, 200)), [torch.randn(125, 3)]
    Projector(model, softness=0.01).remember(batches)
    with pytest.raises(InputError, match=r"layer '0', with 200 outputs, takes 320 kB"):
        Projector(model, softness=0.01, two_sided=True).remember(batches)


def test_a_model_that_trains_in_its_own_way_is_projected_as_usual():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.token = nn.Linear(24, 3), nn.Parameter(torch.zeros(24))

        def train(self, mode=True):  # which returns nothing
            super().train(mode)
            self.a.weight.requires_grad_(True)

        def forward(self, x, mask=None):
            return self.a(x.where(mask, self.token) if self.training else x)

    projector = Projector(Masked())
    projector.remember([random_task()])
    rows = rows_of(projector.report())
    assert (rows["a.weight"][1], rows["token"][1]) == ("projected", "free")
