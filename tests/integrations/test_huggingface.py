"""The Trainer runs the same method as the manual's full loop, or refuses."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from avalanche_sd import InputError, Projector, SpaceDecoupling
from tests.support.training import random_task, small_mlp, weights

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'|These layers are full")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LayerNorm(24), small_mlp())

    def forward(self, x, labels=None):
        logits = self.body(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def batch():
    return dict(zip(["x", "labels"], random_task(16), strict=True))


def train(projector, data, folder, resume=None, **options):
    from transformers import Trainer, TrainingArguments

    from avalanche_sd.huggingface import ProjectionCallback

    options = {"save_strategy": "no", "max_grad_norm": 0, "lr_scheduler_type": "constant"} | options
    arguments = TrainingArguments(
        folder, max_steps=6, per_device_train_batch_size=16, report_to=[], use_cpu=True, **options
    )
    rows = [{"x": x, "labels": y} for x, y in zip(*data.values(), strict=True)]
    optimizers = torch.optim.SGD(projector.model.parameters(), lr=0.2), None
    callbacks = [ProjectionCallback(projector)]
    Trainer(
        projector.model, arguments, train_dataset=rows, optimizers=optimizers, callbacks=callbacks
    ).train(resume_from_checkpoint=resume)


METHODS = [("trgp", {"trust": 0}), ("adam-nscl", {}), ("adns", {})]


@pytest.mark.parametrize(
    ("method", "settings", "decoupling"),
    [
        *((*each, decoupling) for each in METHODS for decoupling in (None, SpaceDecoupling())),
        ("trgp", {"trust": 0, "softness": 0.01, "two_sided": True}, None),
    ],
)
def test_the_callback_equals_the_full_loop(method, settings, decoupling, tmp_path):
    model = Net()
    by_trainer, by_loop = (
        Projector(copy.deepcopy(model), method, decoupling=decoupling, **settings) for _ in "ab"
    )
    for task, data in enumerate([batch(), batch()]):
        train(by_trainer, data, tmp_path)
        by_loop.attach(optimizer := torch.optim.SGD(by_loop.model.parameters(), lr=0.2))
        by_loop.begin_task([data])
        for _ in range(6):
            optimizer.zero_grad()
            with by_loop.task(task):
                output = by_loop.model(**data)
                by_loop.step(optimizer, output["loss"] + by_loop.penalty(data, output))
        for projector in (by_trainer, by_loop):
            projector.remember([data])
    results = [weights(projector.export(1)) for projector in (by_trainer, by_loop)]
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)


def test_resuming_needs_the_projectors_state(tmp_path):
    model, data = Net(), batch()
    start, projector = copy.deepcopy(model), Projector(model)
    projector.remember([batch()])
    train(projector, data, tmp_path, save_strategy="steps", save_steps=3)
    resumed, checkpoint = Projector(start), str(tmp_path / "checkpoint-3")
    with pytest.raises(InputError, match=r"1 remembered task.*load it before resuming"):
        train(resumed, data, tmp_path, checkpoint)
    resumed.load_state_dict(projector.state_dict())
    train(resumed, data, tmp_path, checkpoint)
    torch.testing.assert_close(weights(start), weights(model))


def test_what_the_trainer_cannot_run_is_refused(tmp_path):
    from avalanche_sd.huggingface import ProjectionCallback

    with pytest.raises(InputError, match="FlatMinima needs control of the training loop"):
        train(Projector(Net(), extensions=["flat-minima"]), batch(), tmp_path)
    callback = ProjectionCallback(Projector(model := Net()))
    with pytest.raises(InputError, match=r"nn\.DataParallel.*torchrun"):
        callback.on_train_begin(SimpleNamespace(n_gpu=2), None, None, model=model)


def test_distillation_is_refused_if_the_trainer_computes_the_loss(tmp_path):
    class Unlabelled(Net):
        config = SimpleNamespace()

        def forward(self, x, labels=None):
            return {"logits": self.body(x)}

    projector = Projector(Unlabelled(), "adns")
    projector.remember([batch()])
    with pytest.raises(InputError, match=r"Distillation.*without label_smoothing_factor"):
        train(projector, batch(), tmp_path, label_smoothing_factor=0.1)
