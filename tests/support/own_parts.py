"""The text of a user's file with a model, a benchmark and a plugin, and ways to edit it."""

import importlib
import sys
from pathlib import Path

SOURCE = """
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.models import MultiHeadClassifier, MultiTaskModule


class Net(MultiTaskModule):
    def __init__(self, inputs, width=16):
        super().__init__()
        self.body = torch.nn.Sequential(
            torch.nn.Flatten(), torch.nn.Linear(inputs, width), torch.nn.Dropout(0.1)
        )
        self.heads = MultiHeadClassifier(width)

    def forward(self, x, tasks):
        return self.heads(self.body(x), tasks)


def blobs(noise, seed):
    labels = torch.arange(6).repeat(20)
    points = torch.eye(12)[labels] + noise * torch.randn(120, 12)
    data = torch.utils.data.TensorDataset(points, labels)
    data.targets = labels.tolist()
    return nc_benchmark(data, data, 3, True, seed=seed, class_ids_from_zero_in_each_exp=True)


class Shrink(SupervisedPlugin):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def after_training_exp(self, strategy, **kwargs):
        for parameter in strategy.model.parameters():
            parameter.data.mul_(self.factor)
"""


def forget_modules_in(folder):
    """Make the next command import these files again, as a new process would."""
    prefix = f"{Path(folder).resolve()}/"
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        # A package without __init__.py has only a search path.
        if prefix in str(attributes.get("__file__") or attributes.get("__path__")):
            del sys.modules[name]
    importlib.invalidate_caches()


def edit(file, text):
    """Change a file of the working folder between two commands."""
    Path(file).write_text(text)
    forget_modules_in(Path.cwd())
