"""Padding, LoRA and Hugging Face's Trainer."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import AdamW

from avalanche_sd import InputError, ProjectionWarning, Projector
from tests.support.algebra import assert_same_space
from tests.support.training import EXACT, relative_change, through_a_file, weights
from tests.support.zoo import WIDTH, Lambda, bert, gpt2, llama, lora, run, t5, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*will not learn")


def padded(lengths, total=6):
    mask = torch.arange(total) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(3, 50, mask.shape), "attention_mask": mask.long()}


def logits(model, batch):
    with torch.no_grad():
        return run(model.eval(), batch)


def fit(model, projector, batch, steps=30):
    """Returns how far the language model's loss fell."""
    optimizer = AdamW([part for part in model.parameters() if part.requires_grad], lr=0.01)
    projector.attach(optimizer)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(model.eval()(**batch, labels=batch["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
    return (losses[0] - losses[-1]).item()


def assert_same_bases(first, second):
    assert first.dimensions() == second.dimensions()
    for name in first.dimensions():
        assert_same_space(first.basis(name), second.basis(name), atol=1e-6)


@pytest.mark.parametrize("build", [gpt2, llama, bert])
@pytest.mark.parametrize("samples", [None, 125])
def test_padding_takes_no_directions(build, samples):
    model, batch = build(attn_implementation="sdpa").double(), padded([6, 2, 4])
    alone = [
        {"input_ids": ids[None, mask.bool()]} for ids, mask in zip(*batch.values(), strict=True)
    ]
    masked, unpadded = (Projector(model, threshold=1.0, samples=samples) for _ in range(2))
    masked.remember([batch])
    unpadded.remember(alone)
    assert_same_bases(masked, unpadded)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_mask_of_ones_own_for_a_transformer_layer(batch_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=batch_first).double()
    x, real = torch.randn(2, 5, WIDTH).double(), padded([5, 2], 5)["attention_mask"].bool()

    def forward(batch):
        x = batch[0] if batch_first else batch[0].transpose(0, 1)
        return layer(x, src_key_padding_mask=~batch[1])

    masked, unpadded = Projector(layer, **EXACT), Projector(layer, **EXACT)
    masked.remember([(x, real)], forward=forward, mask=lambda batch: batch[1])
    unpadded.remember([x[0], x[1, :2]])
    assert_same_bases(masked, unpadded)
    assert masked.basis("self_attn", group=2).shape == (WIDTH + 1, 7)
    with pytest.raises(InputError, match=r"\[batch, tokens\]"):
        masked.remember([(x, real)], forward=forward, mask=lambda batch: batch[0])


def test_padding_that_reaches_the_output_is_protected_too():
    model = Lambda(lambda self, x: self.a(x).tanh().mean(1), a=nn.Linear(WIDTH, 3))
    projector, real = Projector(model, **EXACT), padded([6, 2])["attention_mask"]
    with pytest.warns(ProjectionWarning, match="padding change the model's other outputs"):
        projector.remember([(torch.randn(2, 6, WIDTH), real)], mask=lambda batch: batch[1])
    assert projector.basis("a").shape[1] == 12


def test_padding_is_tried_through_a_fresh_adapter_and_on_every_output():
    def forward(self, x):
        tokens = self.a(x).tanh()
        return tokens, tokens.mean(1)

    model = lora(Lambda(forward, a=nn.Linear(WIDTH, 3)), target_modules=["a"])
    real = padded([6, 2])["attention_mask"]
    with pytest.warns(ProjectionWarning, match="padding change the model's other outputs"):
        Projector(model).remember([torch.randn(2, 6, WIDTH)], mask=lambda _: real)


def test_a_score_for_each_token_and_a_square_mask():
    model = Lambda(lambda self, x: self.a(x.transpose(0, 1))[..., 0], a=nn.Linear(WIDTH, 1))
    x, real = torch.randn(4, 4, WIDTH), padded([4, 3, 1, 2], 4)["attention_mask"].bool()
    projector = Projector(model, **EXACT)
    projector.remember([x], mask=lambda _: real)
    rows, basis = nn.functional.pad(x[real], (0, 1), value=1), projector.basis("a")
    torch.testing.assert_close(rows @ basis @ basis.T, rows)
    assert basis.shape[1] < 16


def test_an_encoders_mask_is_not_taken_for_the_decoders():
    model, batch = t5(), padded([6, 2]) | {"decoder_input_ids": torch.randint(50, (2, 6))}
    projector, before = Projector(model, **EXACT), logits(model, batch)
    projector.remember([batch])
    assert (
        fit(model, projector, tokens(2, 6)() | {"decoder_input_ids": torch.randint(50, (2, 6))})
        > 0.1
    )
    assert relative_change(logits(model, batch), before) < 1e-4


@pytest.mark.parametrize("options", [{}, {"lora_bias": True}])
@pytest.mark.parametrize("from_a_file", [False, True])
def test_a_fresh_adapter_learns_and_keeps_the_pretrained_outputs(options, from_a_file):
    model = lora(gpt2(), target_modules=["c_fc", "c_attn"], fan_in_fan_out=True, **options)
    old, new, third = (tokens(3, 6)() for _ in range(3))
    projector, before, start = Projector(model, **EXACT), logits(model, old), weights(model)
    projector.remember([old])
    torch.testing.assert_close(weights(model), start, atol=0, rtol=0)
    if from_a_file:
        state, model = through_a_file(projector.state_dict()), copy.deepcopy(model)
        projector = Projector(model, **EXACT)
        projector.load_state_dict(state)
    assert fit(model, projector, new) > 0.1
    assert relative_change(logits(model, old), before) < 1e-4

    learned = logits(model, new)
    with pytest.warns(ProjectionWarning, match=r"no longer learn: .*lora_B"):
        projector.remember([new])
    assert fit(model, projector, third) > 0.01
    assert relative_change(logits(model, old), before) < 1e-4
    assert relative_change(logits(model, new), learned) < 1e-4
    assert "adapter's rank" in projector.report()


def test_an_adapter_is_turned_again_when_its_first_weights_are_reloaded():
    model, old = lora(llama(), target_modules="all-linear"), tokens(3, 6)()
    projector, before, start = Projector(model, **EXACT), logits(model, old), weights(model)
    projector.remember([old])
    optimizer = AdamW(model.parameters(), lr=0.01)
    projector.attach(optimizer)
    model.load_state_dict(start)
    for _ in range(5):
        run(model, tokens()()).square().sum().backward()
        optimizer.step()
    assert relative_change(logits(model, old), before) < 1e-4


def test_an_adapter_with_no_free_direction_is_left_whole():
    model, old = lora(llama(), target_modules=["down_proj"]), tokens(20, 8)()
    projector, start = Projector(model, **EXACT), weights(model)
    with pytest.warns(ProjectionWarning, match=r"no longer learn: .*lora_A"):
        projector.remember([old])
    fit(model, projector, tokens()(), steps=3)
    torch.testing.assert_close(weights(model), start, atol=0, rtol=0)


def test_an_adapter_added_after_remembering_is_refused():
    model = llama()
    projector = Projector(model, **EXACT)
    projector.remember([tokens()()])
    optimizer = AdamW(lora(model).parameters())
    with pytest.raises(InputError, match=r"q_proj.*add adapters before"):
        projector.attach(optimizer)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_the_trainer_keeps_what_was_remembered(adapted, tmp_path):
    from transformers import Trainer, TrainingArguments

    from avalanche_sd.huggingface import ProjectionCallback

    model = (
        lora(llama(), target_modules="all-linear", task_type="CAUSAL_LM") if adapted else llama()
    )
    old, new = tokens(3, 6)(), torch.randint(3, 50, (4, 5))
    projector, before = Projector(model, **EXACT), logits(model, old)
    projector.remember([old])
    first_loss = model(input_ids=new, labels=new).loss
    arguments = TrainingArguments(
        tmp_path,
        max_steps=20,
        learning_rate=0.01,
        weight_decay=0.1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        report_to="none",
        save_strategy="no",
        use_cpu=True,
    )
    data = [{"input_ids": row, "labels": row} for row in new]
    Trainer(model, arguments, train_dataset=data, callbacks=[ProjectionCallback(projector)]).train()
    assert model.eval()(input_ids=new, labels=new).loss < first_loss - 0.05
    assert relative_change(logits(model, old), before) < 1e-4
