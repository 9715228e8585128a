"""The networks, and how large each layer's spaces are when the last task trains."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import nn
from torchvision.models import VisionTransformer

from avalanche_sd.models import MLP, AlexNet, PreActResNet18, ReducedResNet18

#: By preset, the dimensions of each layer's spaces in the last task of a run with seed 0.
RECORDS = json.loads(Path(__file__).with_name("sizes.json").read_text("utf-8"))


class Sizes(NamedTuple):
    historic: int
    #: SD's I, and what it keeps of I and of R.
    stability: int
    stable: int
    plastic: int
    #: The spaces of the old tasks in TRGP's trust region.
    trusted: list[int]


#: Takes the method, the layer's name, and its number of inputs.
Sizing = Callable[[str, str, int], Sizes]


class Case(NamedTuple):
    #: Takes the number of tasks.
    build: Callable[[int], nn.Module]
    shape: tuple[int, int, int]
    batch: int
    sizing: Sizing
    #: Enough steps in one turn to dwarf the clock's own cost.
    steps: int = 1
    tasks: int = 10
    #: How the names of the methods that it is for begin.
    methods: tuple[str, ...] = ("",)


def recorded(benchmark: str, stand_in: str = "trgp-sd", widening: int = 1) -> Sizing:
    """A method that has no record on this network takes the sizes of ``stand_in``."""

    def sizing(method: str, layer: str, inputs: int) -> Sizes:
        other = RECORDS[f"{benchmark}/{stand_in}"]
        own = RECORDS.get(f"{benchmark}/{method}", other)
        layers = (own if own["model"] == other["model"] else other)["layers"]
        spaces = layers[layer if layer in layers else "fc2"]  # a shared head has as many inputs
        historic, stability, stable, plastic = (
            min(widening * spaces.get(key, 0), inputs - 1) for key in ("S", "I", "I_hat", "R_hat")
        )
        trusted = [historic // 2] * 2
        if stand_in.startswith("trgp"):
            region = other["layers"].get(layer, {}).get("trusted", ())
            trusted = [min(size, historic) for size in region]
        return Sizes(historic, stability, stable, plastic, trusted)

    return sizing


def filled(share: float) -> Sizing:
    def sizing(method: str, layer: str, inputs: int) -> Sizes:
        rank = int(share * inputs)
        return Sizes(rank, 0, 0, rank, [rank // 2] * 2)

    return sizing


def _alexnet(tasks: int) -> nn.Module:
    """Return AlexNet as the presets train it."""
    model = AlexNet(tasks, batch_statistics=True)
    model.gathers_statistics = False
    return model


def _sequential_alexnet(tasks: int) -> nn.Module:
    """Return AlexNet as a user might write it, with PyTorch's own modules and without dropout."""
    ours, model = AlexNet(1), nn.Sequential()
    for name, layer in ours.named_children():
        if name.startswith(("conv", "fc")):
            after: list[nn.Module] = [nn.ReLU()]
            if name.startswith("conv"):
                after = [nn.BatchNorm2d(len(layer.weight)), *after, nn.MaxPool2d(2)]
            if name == "conv3":
                after.append(nn.Flatten())
            model.add_module(name, layer)
            model.add_module(f"after_{name}", nn.Sequential(*after))
    model.add_module("head", nn.Linear(2048, 10, bias=False))
    return model


def _small_vit(tasks: int) -> nn.Module:
    return VisionTransformer(32, 4, 6, num_heads=3, hidden_dim=192, mlp_dim=768, num_classes=10)


CIFAR = (3, 32, 32)
CASES = {
    "mlp": Case(lambda tasks: MLP(), (1, 28, 28), 10, recorded("pmnist-short"), steps=50),
    "alexnet": Case(_alexnet, CIFAR, 64, recorded("cifar100-10-short"), steps=2),
    "sequential-alexnet": Case(_sequential_alexnet, CIFAR, 64, recorded("cifar100-10-short"), 2),
    "reduced-resnet18": Case(
        ReducedResNet18, (3, 84, 84), 64, recorded("miniimagenet-20-short"), tasks=20
    ),
    # The record is of a quarter of the width.
    "preact-resnet18": Case(
        PreActResNet18, CIFAR, 32, recorded("cifar100-10-short", "adam-nscl-sd", widening=4)
    ),
    "preact-resnet18-thin": Case(
        PreActResNet18, CIFAR, 32, filled(0.9), methods=("adam-nscl", "adns")
    ),
    "vit": Case(_small_vit, CIFAR, 64, filled(0.5)),
}
