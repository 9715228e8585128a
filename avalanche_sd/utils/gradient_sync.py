"""Averages over ranks the gradients of parameters that ``DistributedDataParallel`` has not met."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import Variable

from avalanche_sd.utils.distributed import Peers


class GradientAverager:
    """Acts when a backward pass ends: after the wrapper's own messages, and before any clipping.

    ``triggers`` are parameters that get a gradient even on a rank where ``parameters`` get none.
    """

    def __init__(
        self, peers: Peers, parameters: Sequence[Tensor], triggers: Sequence[Tensor]
    ) -> None:
        self._peers, self._parameters, self._is_due = peers, parameters, False
        self._handles = [
            trigger.register_post_accumulate_grad_hook(self._schedule)
            for trigger in (*parameters, *triggers)
            if trigger.requires_grad
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _schedule(self, _: Tensor) -> None:
        self._is_due = True
        Variable._execution_engine.queue_callback(self._average)

    def _average(self) -> None:
        if self._is_due:
            self._is_due = False
            gradients = []
            for parameter in self._parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
            self._peers.average(gradients)
