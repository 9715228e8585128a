"""Small Avalanche benchmarks, with networks that learn them."""

import torch
from avalanche.benchmarks import nc_benchmark, split_online_stream, with_task_labels
from avalanche.models import IncrementalClassifier, MultiHeadClassifier, MultiTaskModule
from torch import nn
from torch.utils.data import TensorDataset

from tests.support.training import predict

FEATURES = 96


def body():
    return nn.Sequential(nn.Linear(64, FEATURES), nn.BatchNorm1d(FEATURES), nn.Tanh())


class MultiHead(MultiTaskModule):
    def __init__(self):
        super().__init__()
        self.body, self.heads = body(), MultiHeadClassifier(FEATURES)

    def forward(self, x, task_labels):
        return self.heads(self.body(x), task_labels)


def stream(task_labels=False, from_zero=False, per_class=(3, 3, 8, 8, 4, 4)):
    """Three tasks of unequal size, with two classes each."""
    labels = torch.repeat_interleave(torch.tensor(per_class))
    data = TensorDataset(torch.randn(len(labels), 64), labels)
    data.targets = labels.tolist()
    options = {"class_ids_from_zero_in_each_exp": from_zero, "shuffle": False}
    return nc_benchmark(data, data, 3, task_labels=task_labels, **options).train_stream


def online(tasks, size, boundaries, **options):
    return with_task_labels(
        split_online_stream(tasks, size, access_task_boundaries=boundaries, seed=0, **options)
    )


def blobs(per_class=16, size=12):
    labels = torch.arange(6).repeat(per_class)
    data = torch.utils.data.TensorDataset(
        2 * torch.eye(size)[labels] + 0.3 * torch.randn(len(labels), size), labels
    )
    data.targets = labels.tolist()
    return data


def split(data, tasks=3, task_labels=False, **options):
    return nc_benchmark(data, data, tasks, task_labels, seed=1, **options)


def network(grows=False):
    head = IncrementalClassifier(20) if grows else nn.Linear(20, 6)
    return nn.Sequential(nn.Sequential(nn.Linear(12, 20), nn.Tanh()), head)


def accuracy(model, data):
    return float((predict(model, data.tensors[0]).argmax(1) == data.tensors[1]).float().mean())
