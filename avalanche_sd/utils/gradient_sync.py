"""Synchronises the gradients of parameters that ``DistributedDataParallel`` does not manage.

These are parameters added after the model was wrapped, such as TRGP's scaling matrices.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import Variable

from avalanche_sd.utils.distributed import Peers


class GradientAverager:
    """All-reduces the gradients of ``parameters`` at the end of each backward pass.

    That is after DDP's own all-reduces, and before any gradient clipping. Every rank must take
    part, even one on which ``parameters`` get no gradient. So ``triggers`` should be parameters
    that get a gradient on every rank.
    """

    def __init__(
        self, peers: Peers, parameters: Sequence[Tensor], triggers: Sequence[Tensor]
    ) -> None:
        self._peers, self._parameters, self._is_due = peers, parameters, False
        self.handles = [
            trigger.register_post_accumulate_grad_hook(self._schedule)
            for trigger in (*parameters, *triggers)
            if trigger.requires_grad
        ]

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
