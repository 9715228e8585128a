"""The networks that the papers use."""

from avalanche_sd.models.alexnet import AlexNet
from avalanche_sd.models.mlp import MLP
from avalanche_sd.models.resnets import PreActResNet18, ReducedResNet18

__all__ = ["MLP", "AlexNet", "PreActResNet18", "ReducedResNet18"]
