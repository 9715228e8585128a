"""Mixes the evaluation data of a model that normalises by each batch's own statistics.

Avalanche sorts test data by class. Most batches would then hold a single class, so their statistics
would differ from those seen in training, and accuracy would drop.
"""

import hashlib
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.engine.layers.norms import uses_batch_statistics
from avalanche_sd.utils.nested import tensors_in


def mix_if_needed(strategy: SupervisedTemplate) -> None:
    """Sort the examples by a hash of their values, so that any order gives the same batches."""
    dataset = strategy.adapted_dataset
    is_ours = getattr(dataset, "examples", None) is not None  # these have a fixed, mixed order
    if is_ours or len(dataset) <= strategy.eval_mb_size:
        return
    if uses_batch_statistics(strategy.model):
        # Examples without a tensor all have one hash, and so stay in this order.
        order = torch.randperm(
            len(dataset), generator=torch.Generator().manual_seed(0), device="cpu"
        ).tolist()
        with torch.random.fork_rng(devices=[]):  # a transform may draw random numbers
            order.sort(key=lambda index: _digest(dataset[index][0]))
        strategy.adapted_dataset = dataset.subset(order)


def _digest(inputs: Any) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors_in(inputs):
        values = tensor.detach().cpu().to_dense().contiguous().reshape(-1)
        digest.update(values.view(torch.uint8).numpy().tobytes())
    return digest.digest()
