"""LoRA adapters that are added or reset after a task has been remembered."""

import copy
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

from avalanche_sd import InputError, NumericalError, ProjectionWarning, Projector, SpaceDecoupling
from tests.support import ROOT
from tests.support.training import (
    EXACT,
    learn,
    loss_on,
    predict,
    random_task,
    relative_change,
    through_a_file,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*can no longer learn.*lora_B"),
    pytest.mark.filterwarnings("ignore:Already found a `peft_config`"),
]
MANUAL = ROOT / "docs/models.md"
#: With no slack and no truncation, Space Decoupling keeps outputs exactly too.
HARD = SpaceDecoupling(
    stability_epsilon=1, plasticity_epsilon=1, stability_zeta=0, plasticity_zeta=0
)


def add(model, name, **options):
    """Add an adapter, and train it alone beside the older ones."""
    inject_adapter_in_model(LoraConfig(r=4, target_modules=["0", "2"], **options), model, name)
    for layer in (model[0], model[2]):
        layer.set_adapter(list(layer.lora_A))
    train_only(model, name)
    return model


def train_only(model, adapter):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(f".{adapter}." in name)


def network():
    return add(nn.Sequential(nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 3)), "t0")


def merge_and_reset(model):
    for layer in (model[0], model[2]):
        layer.base_layer.weight.data += layer.get_delta_weight("t0")
        layer.reset_lora_parameters("t0", True)


def adam(model):
    return torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.03)


def task():
    return random_task(6, (48,))


@pytest.mark.parametrize("decoupling", [None, HARD])
@pytest.mark.parametrize("method", ["gpm", "trgp", "inflora"])
@pytest.mark.parametrize("way", ["late", "early but frozen", "merged"])
def test_each_task_learns_in_a_fresh_adapter_and_keeps_the_others(way, method, decoupling):
    model, tasks, outputs = network(), [task() for _ in range(3)], []
    if way == "early but frozen":
        add(add(model, "t1"), "t2")
    projector = Projector(model, method, decoupling=decoupling, **EXACT)
    for label, own in enumerate(tasks):
        if way == "early but frozen":
            train_only(model, f"t{label}")
        elif label:
            add(model, f"t{label}") if way == "late" else merge_and_reset(model)
        if (way, method, label) == ("merged", "trgp", 2):
            with pytest.raises(InputError, match="Add a new adapter for each task"):
                learn(projector, adam(model), [[own]], first=label)
            return
        start = loss_on(model, own).item()
        learn(projector, adam(model), [[own]], first=label, epochs=30)
        assert loss_on(projector.export(label), own) < start / 2
        outputs.append(predict(projector.export(label), own[0]))
    for label, before in enumerate(outputs):
        assert relative_change(predict(projector.export(label), tasks[label][0]), before) < 1e-4


@pytest.mark.parametrize("state_first", [False, True])
def test_a_task_with_a_late_adapter_resumes(state_first):
    model, old, new = network(), task(), task()
    projector = Projector(model, **EXACT)
    learn(projector, adam(model), [[old]], epochs=10)
    state, outputs = through_a_file(projector.state_dict()), predict(model, old[0])
    projector.attach(optimizer := adam(add(model, "t1")))
    for _ in range(5):
        optimizer.zero_grad()
        projector.step(optimizer, loss_on(model, new))

    resumed = add(network(), "t1")
    projector, optimizer = Projector(resumed, **EXACT), adam(resumed)
    calls = [
        lambda: resumed.load_state_dict(copy.deepcopy(model.state_dict())),
        lambda: (projector.load_state_dict(state), projector.attach(optimizer)),
    ]
    for call in reversed(calls) if state_first else calls:
        call()
    learn(projector, optimizer, [[new]], first=1, epochs=20)
    assert relative_change(predict(resumed, old[0]), outputs) < 1e-4


def test_a_late_adapter_that_is_not_zero_is_refused_before_it_trains():
    model = network()
    projector = Projector(model, **EXACT)
    learn(projector, adam(model), [[task()]])
    projector.attach(optimizer := adam(add(model, "t1", init_lora_weights=False)))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match=r"lora_A\.t1' took no part.*Activate it before remember"):
        projector.step(optimizer, loss_on(model, task()))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_late_adapter_with_no_free_direction_is_named():
    model = network()
    projector = Projector(model, **EXACT)
    with pytest.warns(ProjectionWarning, match=r"no longer learn: 0\.lora_A\.t0"):
        learn(projector, adam(model), [[random_task(60, (48,))]])
    with pytest.warns(ProjectionWarning, match=r"no longer learn: .*0\.lora_A\.t1"):
        learn(projector, adam(add(model, "t1")), [[task()]], first=1)


def test_the_teacher_does_not_take_a_late_adapter_for_a_new_head():
    model, old, new = network(), task(), task()
    projector = Projector(model, "adns", head_lr=1.0)
    learn(projector, adam(model), [[old]], epochs=5)
    projector.detach()
    outputs = predict(add(model, "t1"), old[0])
    projector.begin_task([new])
    assert torch.equal(predict(model, old[0]), outputs)
    learn(projector, adam(model), [[new]], first=1, epochs=10)
    assert relative_change(predict(model, old[0]), outputs) < 1e-4


@pytest.mark.parametrize("call", ["begin_task", "remember"])
def test_a_call_that_fails_adopts_no_adapter(call):
    model, (x, y) = network(), task()
    projector = Projector(model, "trgp", **EXACT)
    learn(projector, adam(model), [[task()]])
    before = copy.deepcopy(add(model, "t1").state_dict()), projector.dimensions()
    with pytest.raises(NumericalError):
        getattr(projector, call)([(x * torch.nan, y)])
    torch.testing.assert_close(model.state_dict(), before[0], atol=0, rtol=0)
    assert projector.dimensions() == before[1]


@pytest.mark.filterwarnings("ignore:These layers are full")
@pytest.mark.parametrize("decoupling", [None, HARD])
def test_a_switch_of_adapters_is_refused_and_the_manuals_remedy_keeps_a_classifier(decoupling):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=50, initializer_range=0.2, intermediate_size=64, **sizes)
    lora = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
    model = get_peft_model(BertForSequenceClassification(config), lora)
    old, new = (
        {"input_ids": torch.randint(50, (4, 3)), "labels": torch.arange(4) % 2} for _ in "ab"
    )
    projector = Projector(model, decoupling=decoupling, **EXACT)

    def train(batch):
        projector.attach(optimizer := adam(model))
        for _ in range(15):
            optimizer.zero_grad()
            projector.step(optimizer, model.eval()(**batch).loss)

    train(old)
    projector.remember([old])
    outputs, loss = model(**old).logits.detach(), model(**new).loss.item()
    model.add_adapter("second", copy.deepcopy(lora))
    model.set_adapter("second")
    with pytest.raises(InputError, match=r"'default', but it is no longer active.*each LoraLayer"):
        train(new)

    model.set_adapter("default")
    (remedy,) = re.findall(r"```python\n(from peft.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    exec(re.sub("model.add_adapter.*", "", remedy), {"model": model})
    train(new)
    assert model(**new).loss < loss / 2
    assert any(each.any() for name, each in model.named_parameters() if "lora_B.second" in name)
    assert relative_change(model(**old).logits, outputs) < 1e-4


def test_inflora_leaves_the_factors_of_other_adapters_alone():
    model = network()
    Projector(model, "inflora").begin_task([task()])
    added = [name for name, _ in model.named_parameters() if "inflora" in name]
    assert added == ["0.base_layer.inflora_weight"]
