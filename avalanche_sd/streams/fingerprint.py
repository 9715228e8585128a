"""Tells whether two streams hold the same data, without reading all of it."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch

from avalanche_sd.utils.nested import tensors_in


def fingerprint(experiences: Iterable[Any]) -> str:
    """Return a hash of all labels and a few inputs. Reading all inputs could take hours."""
    digest = hashlib.sha256()
    for experience in experiences:
        dataset = experience.dataset.eval()
        labels = getattr(dataset, "targets", range(len(dataset)))
        digest.update(repr([int(label) for label in labels]).encode())
        for row in range(min(8, len(dataset))):
            inputs = dataset[row][0]
            for tensor in list(tensors_in(inputs)) or [torch.as_tensor(inputs)]:
                digest.update(tensor.detach().cpu().double().numpy().tobytes())
    return digest.hexdigest()
