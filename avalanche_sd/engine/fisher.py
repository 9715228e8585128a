"""Estimates the diagonal of the Fisher information from the gradients of whole batches."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from avalanche_sd.engine.batches.runner import logits_of
from avalanche_sd.errors import InputError, NumericalError
from avalanche_sd.maths.tensors import to_cpu_float64
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.nested import map_tensors


class Fisher:
    """The mean, over batches, of a batch's size times its squared cross-entropy gradient.

    Args:
        parameters: The parameters to estimate it for, by name.
        random: Draws each label from the model's predicted distribution. The examples' gradients
            then have zero mean, so their cross terms cancel, and the estimate is unbiased without
            a backward pass for each example. If ``None``, the label is the most likely class.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], random: np.random.Generator | None = None
    ) -> None:
        self._parameters, self._random = parameters, random
        self._sums: dict[str, Tensor] = {}
        self._batches = 0

    def observe(self, output: Any) -> None:
        """Add one batch, given the model's output for it."""
        logits = logits_of(output)
        if not logits.requires_grad:
            raise InputError(
                "The Fisher information needs an output with gradients. Return the logits "
                "without no_grad, detach or inference_mode."
            )
        if not logits.numel():
            return
        logits = logits.reshape(-1, logits.shape[-1] if logits.ndim > 1 else 1)
        if logits.shape[1] == 1:  # one output is the logit of the second of two classes
            logits = nn.functional.pad(logits, (1, 0))
        loss = nn.functional.cross_entropy(logits, self._labels(logits.detach()))
        gradients = torch.autograd.grad(
            loss, list(self._parameters.values()), allow_unused=True, retain_graph=True
        )
        self._batches += 1
        for name, gradient in zip(self._parameters, gradients, strict=True):
            if gradient is not None:
                gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
                self._sums[name] = self._sums.get(name, 0) + len(logits) * gradient.to_dense() ** 2

    def mean(self, peers: Peers) -> dict[str, Tensor]:
        """Return the estimate from all ranks' batches, for each parameter that got a gradient."""
        batches = sum(peers.all_gather(self._batches))
        sums = peers.summed(map_tensors(to_cpu_float64, self._sums))
        for name, total in sums.items():
            if not total.isfinite().all():
                raise NumericalError(
                    f"The gradient of {name!r} holds NaN or infinity, so nothing was remembered. "
                    "Check the data, or lower the learning rate if training diverged."
                )
        return {name: total / batches for name, total in sums.items()}

    def _labels(self, logits: Tensor) -> Tensor:
        if self._random is None:
            return logits.argmax(1)
        noise = torch.from_numpy(self._random.gumbel(size=tuple(logits.shape)))
        return (logits + noise.to(logits.device, torch.float32)).argmax(1)
