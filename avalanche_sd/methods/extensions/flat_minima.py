"""The flatness-aware step of DFGP (Yang et al., ICCV 2023): sharpness-aware training with mixup."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from avalanche_sd.errors import InputError, setting
from avalanche_sd.methods import Extension, Step


class _Mixup(NamedTuple):
    #: For each example, the index of the one that it is mixed with, and that one's share γ.
    partners: Tensor
    shares: Tensor


class FlatMinima(Extension):
    """Takes each gradient at the worst weights nearby, and at the worst mixup of the batch.

    The loss is ``L = CE(x, y) + mixup_weight * (g CE(x̃, y) + (1 - g) CE(x̃, y_π))``, where ``π``
    permutes the batch, ``x̃ = (1 - γ) x + γ x_π`` and ``g`` is the mean of ``γ``. A first backward
    pass moves the weights and ``γ`` uphill. The step then uses the gradient of ``L`` at that
    point, and starts from the original weights. Examples are mixed only within their task. ``CE``
    is the strategy's criterion, which must not also be a plugin, as iCaRL's is.
    """

    radius: float = Field(0.05, ge=0)
    """The length of the perturbation of the weights, as one norm over all parameters."""
    mixup_weight: float = Field(0.1, ge=0)
    """The weight of the mixup term. At 0 this is sharpness-aware minimisation, for any inputs.
    The authors take 0.1 for GPM, 1e-3 for SGP and 1e-4 for TRGP."""
    mixup_radius: float = Field(0.05, ge=0)
    """The length of the perturbation of the vector γ."""
    concentration: float = Field(20.0, gt=0)
    """Each γ is drawn from Beta(concentration, concentration)."""

    resumes_within_a_task: ClassVar[bool] = True

    @contextmanager
    def around_step(self, step: Step) -> Iterator[None]:
        parameters = list(step.parameters().values())
        mixup = self._draw_mixup(step) if self.mixup_weight else None
        loss = step.loss(step.batch)
        if mixup is None:
            slopes = torch.autograd.grad(loss, parameters, allow_unused=True)
        else:
            loss = loss + self._mixup_loss(step, mixup)
            *slopes, slope = torch.autograd.grad(  # type: ignore[assignment]
                loss, [*parameters, mixup.shares], allow_unused=True
            )
            (uphill,) = _with_length([slope], self.mixup_radius)
            mixup = _Mixup(mixup.partners, (mixup.shares.detach() + uphill).clamp(0, 1))

        used = {p: slope for p, slope in zip(parameters, slopes, strict=True) if slope is not None}
        perturbations = _with_length([slope.to_dense() for slope in used.values()], self.radius)
        originals = [parameter.detach().clone() for parameter in used]
        step.cache["mixup"] = mixup
        try:
            _assign(list(used), [w + δ for w, δ in zip(originals, perturbations, strict=True)])
            yield
        finally:
            _assign(list(used), originals)  # subtracting would leave rounding errors behind
            unused = step.cache.pop("mixup", None)
        if unused is not None:
            raise InputError(
                "FlatMinima adds its mixup term through projector.penalty(x, output). Add that "
                "to the loss and call backward, both inside `with projector.task(t, batch=...):`."
            )

    def penalty(self, step: Step) -> Tensor | None:
        mixup = step.cache.pop("mixup", None)
        return None if mixup is None else self._mixup_loss(step, mixup)

    def _draw_mixup(self, step: Step) -> _Mixup:
        inputs = step.batch[0] if isinstance(step.batch, list | tuple) else None
        if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
            raise InputError(
                "FlatMinima mixes examples, so it needs (x, y, ...) batches in which x is a "
                "floating-point tensor. For other batches, set "
                f"{setting('method.extensions.flat-minima.mixup_weight', 0)}."
            )
        partners = torch.randperm(len(inputs), device=inputs.device)
        if step.task_labels is not None:  # another task's label would mean nothing to this head
            shuffled = partners[step.task_labels[partners].argsort(stable=True)]
            partners[step.task_labels.argsort(stable=True)] = shuffled
        both = torch.full((len(inputs),), self.concentration, device=inputs.device)
        shares = torch.distributions.Beta(both, both, validate_args=False).sample()
        return _Mixup(partners, shares.to(inputs.dtype).requires_grad_())

    def _mixup_loss(self, step: Step, mixup: _Mixup) -> Tensor:
        inputs, targets, *rest = step.batch
        shares = mixup.shares.view(-1, *[1] * (inputs.ndim - 1))
        mixed = (1 - shares) * inputs + shares * inputs[mixup.partners]
        output, mean = step.forward([mixed, targets, *rest]), mixup.shares.detach().mean()
        own, theirs = (step.criterion(output, y) for y in (targets, targets[mixup.partners]))
        # As in the authors' code, the labels' weights are the reverse of the inputs'.
        return self.mixup_weight * (mean * own + (1 - mean) * theirs)


def _with_length(vector: list[Tensor], length: float) -> list[Tensor]:
    """Scale a vector that is given in pieces to this length. A zero vector stays zero."""
    norm = torch.nn.utils.get_total_norm(vector)
    factor = torch.where(norm > 0, length / norm, 0)
    return [piece * factor for piece in vector]


@torch.no_grad()
def _assign(parameters: list[Tensor], values: list[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)
    torch.clear_autocast_cache()  # or autocast would go on using its casts of the old values
