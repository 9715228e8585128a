"""The gradient from which TRGP chooses its trust regions."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from avalanche_sd.engine.batches.runner import BatchRunner, nothing_arrived
from avalanche_sd.engine.layers import Layer
from avalanche_sd.engine.override import WeightOverride
from avalanche_sd.errors import NumericalError
from avalanche_sd.maths.tensors import to_cpu_float64
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.eval_mode import evaluating
from avalanche_sd.utils.nested import tensors_in


def probe_gradients(
    layers: Sequence[Layer], runner: BatchRunner, batches: Iterable[Any]
) -> dict[str, Tensor]:
    """Return the loss's gradient as ``[groups, out, d]``, for each layer that can be rescaled.

    A weight is rescaled only during the calls that remembered tasks have used it in. So copies
    stand in for the weights there. A weight that still gets a gradient itself is used elsewhere
    too, and its layer is left out.
    """
    peers = Peers(runner.model)
    with peers.fail_together():
        sums, elsewhere, examples = _summed_gradients(layers, runner, batches)
    sums, examples = peers.summed(sums), sum(peers.all_gather(examples))
    elsewhere = [name for names in peers.all_gather(elsewhere) for name in names]
    if not examples:
        raise nothing_arrived()
    names = [layer.name for layer in layers if layer.name in sums and layer.name not in elsewhere]
    for name in names:
        if not sums[name].isfinite().all():
            raise NumericalError(
                f"The gradient of layer {name!r} holds NaN or infinity, so the task "
                "was not begun. Check the data."
            )
    return {name: sums[name] / examples for name in names}


class _StandIn(WeightOverride):
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.copies = [part.detach().requires_grad_() for part in layer.parameters]

    def effective_parameters(self) -> list[Tensor]:
        return self.copies


def _summed_gradients(
    layers: Sequence[Layer], runner: BatchRunner, batches: Iterable[Any]
) -> tuple[dict[str, Tensor], list[str], int]:
    """Return the copies' gradients, the layers also used elsewhere, and the number of examples."""
    overrides = list(map(_StandIn, layers))
    stand_ins = {each.layer.name: each.copies for each in overrides}
    leaves = [part for layer in layers for part in (*stand_ins[layer.name], layer.weight)]
    sums: dict[int, Tensor] = {}
    examples = 0
    with ExitStack() as stack:
        stack.enter_context(evaluating(runner.model))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for override in overrides:
            stack.enter_context(override.hooked())
        for batch in batches:
            loss, size = runner.loss(batch), len(next(tensors_in(batch)))
            examples += size
            gradients = torch.autograd.grad(loss * size, leaves, allow_unused=True)
            for leaf, gradient in zip(leaves, gradients, strict=True):
                if gradient is not None:
                    sums[id(leaf)] = sums.get(id(leaf), 0) + gradient

    by_layer = {
        layer.name: to_cpu_float64(
            layer.join([sums.get(id(p), torch.zeros_like(p)) for p in parts])
        )
        for layer, parts in zip(layers, stand_ins.values(), strict=True)
        if id(parts[0]) in sums
    }
    return by_layer, [layer.name for layer in layers if id(layer.weight) in sums], examples
