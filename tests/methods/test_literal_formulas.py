"""Each variant's steps equal those of the slow transcription in ``literal.py``."""

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

from avalanche_sd import Projector, SpaceDecoupling
from tests.support import literal
from tests.support.algebra import decaying_rows

TASKS = 4
# Loose, so that these small random tasks have a stability space.
MIN_COSINE = 0.97
READINGS = {
    "base": None,
    "sd": {"min_cosine": MIN_COSINE},
    "accumulating-sd": {"min_cosine": MIN_COSINE, "accumulate": True},
}
DISTILLATION = {"head_epochs": 3, "head_lr": 0.1}
CASES = {
    "gpm": ({"threshold": 0.9}, lambda size: literal.GPM(size, 0.9)),
    "sgp": ({"threshold": 0.9}, lambda size: literal.SGP(size, 0.9)),
    "trgp": ({"threshold": 0.9, "trust": 0.3}, lambda size: literal.TRGP(size, 0.9)),
    "adam-nscl": ({"ratio": 4}, lambda size: literal.AdamNSCL(size, [4] * TASKS)),
    "adns": (
        {"ratio": 6, "last_ratio": 3, "tasks": TASKS, **DISTILLATION},
        lambda size: literal.AdNS(size, [6, 5, 4, 3]),
    ),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(23, 20), nn.LayerNorm(20)
        self.second = nn.Linear(20, 8, bias=False)
        self.heads = nn.ModuleList(nn.Linear(8, 3, bias=False) for _ in range(TASKS))
        nn.init.constant_(self.norm.bias, 0.5)  # no dead unit, so that the floor plays no part

    def forward(self, x, task):
        return self.heads[task](self.second(self.norm(self.first(x)).relu()).tanh())

    def as_literal(self):
        return {
            "first": torch.cat([self.first.weight, self.first.bias[:, None]], dim=1),
            "second": self.second.weight,
            "scale": self.norm.weight,
            "shift": self.norm.bias,
            **{f"head{task}": head.weight for task, head in enumerate(self.heads)},
        }


@pytest.mark.parametrize("reading", READINGS.values(), ids=READINGS)
@pytest.mark.parametrize("method", CASES)
def test_steps_equal_the_literal_formulas(method, reading):
    settings, make_layer = CASES[method]
    model, shared = Model().double(), decaying_rows(23, 23, 0.5)
    layers = {"first": make_layer(24), "second": make_layer(20)}
    if reading:
        layers = {name: literal.Decoupled(layer, **reading) for name, layer in layers.items()}
    reference = literal.Network(model.as_literal(), layers)

    decoupling = SpaceDecoupling(**reading) if reading else None
    projector = Projector(model, method, samples=None, decoupling=decoupling, **settings)
    if layers["first"].trains_norms:
        optimizer = Adam(model.parameters(), lr=0.02, weight_decay=5e-2)
    else:
        optimizer = SGD(model.parameters(), lr=0.02)
    projector.attach(optimizer)

    inputs = []
    for task in range(TASKS):
        x = 3 * decaying_rows(60, 23, 0.8) + torch.randn(60, 23).double() @ shared / 2
        batch = (x, torch.randint(3, (60,)))
        inputs.append(x)

        def forward(batch, task=task):
            return model(batch[0], task)

        projector.begin_task([batch], forward=forward)
        for _ in range(3):
            optimizer.zero_grad()
            with projector.task(task):
                output = forward(batch)
            penalty = projector.penalty(batch, output, forward=forward)
            projector.step(optimizer, nn.functional.cross_entropy(output, batch[1]) + penalty)
        projector.remember([batch], forward=forward)

        distillation = DISTILLATION if method == "adns" else None
        options = {"trust": settings.get("trust"), "distillation": distillation}
        reference.learn(task, *batch, steps=3, lr=0.02, **options)
        torch.testing.assert_close(model.as_literal(), reference.weights, atol=1e-8, rtol=0)

    for task, x in enumerate(inputs):
        expected, _ = reference.forward(reference.weights, x, task)
        with projector.task(task):
            torch.testing.assert_close(model(x, task), expected, atol=1e-8, rtol=0)

    # The problem must reach the cases that it is there for.
    spaces = projector.dimensions()["first"]
    assert 0 < spaces["free"] < 1
    assert not reading or min(spaces["I_hat"], spaces["R_hat"]) > 0
    assert method != "trgp" or len(projector.trust_regions()[3]["first"]) == 2
