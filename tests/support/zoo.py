"""Small models of every kind, each with a maker of inputs. The real classes get tiny configs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from avalanche_sd import register_layer
from avalanche_sd.engine.batches.runner import logits_of

WIDTH = 48


class Animal(NamedTuple):
    build: Callable
    inputs: Callable


def run(model, inputs):
    return logits_of(model(**inputs) if isinstance(inputs, dict) else model(inputs))


def noise(*shape):
    return partial(torch.randn, *shape)


def tokens(count=2, length=5):
    return lambda: {"input_ids": torch.randint(3, 50, (count, length))}


class Lambda(nn.Module):
    """``function(self, x)``, with the given parts as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Einsum(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.shift = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return (torch.einsum("...i,io->...o", x, self.kernel) + self.shift).tanh()


register_layer(Einsum, weight="kernel", bias="shift", transposed=True)


class RunningMean(nn.Module):
    """A norm layer that PyTorch does not know, with both ways of updating a buffer."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    def forward(self, x):
        if self.training:
            self.mean.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
            self.spread = 0.9 * self.spread + 0.1 * (x.detach().abs().mean(0) + 0.5)
        return (x - self.mean) / self.spread


def between(*middle):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *middle, nn.Tanh(), nn.Linear(WIDTH, 4))


def tied(part):
    model = between(nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    setattr(model[2], part, getattr(model[0], part))
    return model


def aliased():
    model = between(nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    model[2].weight = nn.Parameter(model[0].weight.T)
    return model


def attention(**options):
    keys, values = options.get("kdim", WIDTH), options.get("vdim", WIDTH)
    return Lambda(
        lambda self, x: self.attention(x, x[:2, :, :keys].sin(), x[:2, :, :values].cos())[0],
        attention=nn.MultiheadAttention(WIDTH, 4, **options),
    )


def with_class_token(self, x):
    sequence = x.new_zeros(len(x), 2, WIDTH)
    sequence[:, 0], sequence[:, 1] = self.token, x
    return self.head(self.body(sequence).tanh().sum(1))


def transformer():
    return Lambda(
        lambda self, x: self.both(x, x[:, :2].cos()),
        both=nn.Transformer(WIDTH, 4, 1, 1, 64, dropout=0.0, batch_first=True),
    )


def torchvision(name, *args, **options):
    from torchvision import models

    model = getattr(models, name)(*args, **options)
    if hasattr(model, "heads"):  # it starts at zero
        nn.init.normal_(model.heads.head.weight, std=0.1)
    return model


def timm(name, **options):
    from timm import create_model

    return create_model(name, num_classes=4, **options)


def hugging_face(model, config, **options):
    import transformers

    return getattr(transformers, model)(getattr(transformers, config)(vocab_size=50, **options))


SIZES = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 4}
ENDS = {"bos_token_id": 1, "eos_token_id": 2}
gpt2 = partial(
    hugging_face, "GPT2LMHeadModel", "GPT2Config", n_embd=WIDTH, n_layer=1, n_head=4, **ENDS
)
llama = partial(hugging_face, "LlamaForCausalLM", "LlamaConfig", num_hidden_layers=1, **SIZES)
bert = partial(
    hugging_face, "BertForSequenceClassification", "BertConfig", num_hidden_layers=1, **SIZES
)
t5 = partial(
    hugging_face,
    "T5ForConditionalGeneration",
    "T5Config",
    d_model=WIDTH,
    d_kv=12,
    d_ff=64,
    num_layers=1,
    num_heads=4,
)


def lora(model, **options):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=4, **options))


ROWS, IMAGES = noise(4, WIDTH), noise(2, 3, 16, 16)
TOYS = {
    "any rank": Animal(between, noise(2, 2, 2, WIDTH)),
    "conv1d": Animal(partial(nn.Conv1d, 24, 8, 3, groups=2, dilation=2), noise(2, 24, 7)),
    "conv3d": Animal(partial(nn.Conv3d, 4, 4, 3, stride=2, padding=1), noise(2, 4, 3, 4, 3)),
    "batch norm": Animal(lambda: between(nn.BatchNorm1d(WIDTH), nn.PReLU()), ROWS),
    "own norm": Animal(lambda: between(RunningMean(WIDTH)), ROWS),
    "spectral norm": Animal(
        lambda: between(nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))), ROWS
    ),
    "tied weights": Animal(partial(tied, "weight"), ROWS),
    "tied biases": Animal(partial(tied, "bias"), ROWS),
    "aliased weights": Animal(aliased, ROWS),
    "reused": Animal(
        lambda: Lambda(lambda self, x: self.a(self.a(x).tanh()), a=nn.Linear(WIDTH, WIDTH)), ROWS
    ),
    "reused transposed": Animal(
        lambda: Lambda(lambda self, x: self.a(F.linear(x, self.a[0].weight.T)), a=between()), ROWS
    ),
    "assigned token": Animal(
        lambda: Lambda(
            with_class_token,
            token=nn.Parameter(torch.randn(WIDTH)),
            body=nn.Linear(WIDTH, WIDTH),
            head=nn.Linear(WIDTH, 4),
        ),
        ROWS,
    ),
    "recurrent": Animal(
        lambda: between(Lambda(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(WIDTH, WIDTH))), ROWS
    ),
    "registered": Animal(lambda: nn.Sequential(Einsum(WIDTH, 40), Einsum(40, 4)), ROWS),
    "attention": Animal(attention, noise(3, 2, WIDTH)),
    "bare attention": Animal(partial(attention, bias=False), noise(3, 2, WIDTH)),
    "narrow keys": Animal(
        partial(attention, kdim=20, vdim=30, add_bias_kv=True), noise(3, 2, WIDTH)
    ),
    "transformer": Animal(transformer, noise(2, 3, WIDTH)),
}
REAL = {
    "torchvision resnet": Animal(partial(torchvision, "resnet18", num_classes=4), IMAGES),
    "torchvision vit": Animal(
        partial(torchvision, "VisionTransformer", 16, 8, 1, 4, WIDTH, 64, num_classes=4), IMAGES
    ),
    "timm vit": Animal(
        partial(timm, "vit_tiny_patch16_224", img_size=16, patch_size=8, embed_dim=WIDTH, depth=1),
        IMAGES,
    ),
    "timm convnext": Animal(partial(timm, "test_convnext"), noise(2, 3, 32, 32)),
    "timm efficientnet": Animal(partial(timm, "test_efficientnet"), noise(2, 3, 32, 32)),
    "gpt2": Animal(gpt2, tokens()),
    "llama": Animal(llama, tokens()),
    "bert": Animal(bert, tokens()),
    "t5": Animal(t5, lambda: tokens()() | {"decoder_input_ids": torch.randint(50, (2, 3))}),
    "lora llama": Animal(lambda: lora(llama(), target_modules="all-linear"), tokens()),
    "lora gpt2": Animal(lambda: lora(gpt2(), fan_in_fan_out=True), tokens()),
}
ZOO = TOYS | REAL
