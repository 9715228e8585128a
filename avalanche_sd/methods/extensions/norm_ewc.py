"""The null-space methods' EWC penalty on the scales and shifts of norm layers.

Each task adds ``F (θ - θ_task)²``. Up to a constant, their sum is one such term, so the state
does not grow with the tasks.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.engine.batches.runner import logits_of
from avalanche_sd.engine.layers.norms import norm_tensors
from avalanche_sd.engine.method import Method
from avalanche_sd.engine.selection import excluded_names
from avalanche_sd.engine.state import Anchors
from avalanche_sd.errors import InputError, NumericalError
from avalanche_sd.maths.linalg import to_cpu_float64
from avalanche_sd.methods.adam_nscl import AdamNSCLMethod
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.nested import map_tensors


class Fisher:
    """Estimates each norm parameter's importance as the authors do.

    That is the mean, over batches, of the batch's size times the squared gradient of its
    cross-entropy with the model's own predictions.
    """

    def __init__(self, model: nn.Module, method: Method) -> None:
        applies = (
            isinstance(method, AdamNSCLMethod) and method.norm_penalty and not method.hold_norms
        )
        excluded = excluded_names(model, method)
        self.parameters = {
            name: tensor
            for name, tensor in norm_tensors(model).items()
            if applies and tensor.requires_grad and name not in excluded
        }
        self._sums: dict[str, Tensor] = {}
        self._batches = 0

    def observe(self, output: Any) -> None:
        logits = logits_of(output)
        if not logits.requires_grad:
            raise InputError(
                "The penalty on norm layers needs an output with gradients. Return the logits "
                "without no_grad, detach or inference_mode, or set norm_penalty=0."
            )
        logits = torch.atleast_2d(logits).flatten(0, -2)
        loss = nn.functional.cross_entropy(logits, logits.argmax(1))
        gradients = torch.autograd.grad(loss, list(self.parameters.values()), allow_unused=True)
        self._batches += 1
        for name, gradient in zip(self.parameters, gradients, strict=True):
            if gradient is not None:
                gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
                self._sums[name] = self._sums.get(name, 0) + len(logits) * gradient**2

    def merged(self, anchors: Anchors, peers: Peers) -> Anchors:
        """``anchors``, with this task's term added."""
        merged = dict(anchors)
        batches = sum(peers.all_gather(self._batches))
        for name, total in peers.summed(map_tensors(to_cpu_float64, self._sums)).items():
            importance, centre = total / batches, to_cpu_float64(self.parameters[name])
            if not importance.isfinite().all():
                raise NumericalError(
                    f"The gradient of {name!r} holds NaN or infinity, so nothing was remembered. "
                    "Check the data, or lower the learning rate if training diverged."
                )
            if name in anchors:
                before = anchors[name]
                importance = importance + before["importance"]
                share = (before["importance"] / importance).nan_to_num()
                centre = centre.lerp(before["centre"], share)
            merged[name] = {"importance": importance, "centre": centre.clone()}
        return merged


class AnchorPenalty:
    """``Σ importance (θ - centre)²``, with the anchors kept flat on the parameters' device."""

    def __init__(self, anchors: Anchors) -> None:
        self._anchors = anchors
        self._flat: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}

    def __call__(self, parameters: Mapping[str, Tensor]) -> Tensor:
        values = torch.cat([parameters[name].flatten() for name in self._anchors])
        key = values.device, values.dtype
        if key not in self._flat:
            self._flat[key] = [
                torch.cat([anchor[part].flatten() for anchor in self._anchors.values()]).to(values)
                for part in ("importance", "centre")
            ]
        importance, centre = self._flat[key]
        return (importance * (values - centre).square()).sum()
