"""BatchNorm that trains on each batch's statistics, and is evaluated with those of the task."""

from contextlib import nullcontext
from operator import index
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.engine.layers.norms import Statistics


class TaskNorm(nn.modules.batchnorm._BatchNorm):
    """A BatchNorm of any dimension. Its running statistics are stored in ``TaskStatistics``."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, track_running_stats=False)
        #: Whether it normalises by the batch's statistics in evaluation too.
        self.batch_statistics = True
        #: Its own columns of the network's moments.
        self.columns = slice(channels)
        #: The means and variances of the present pass, and whether to write them or to read them.
        self.lent: tuple[Tensor, bool] | None = None

    def forward(self, input: Tensor, record: bool = True) -> Tensor:
        moments, writes = self.lent or (None, False)
        mean = variance = None
        if moments is not None and (record or not writes):
            mean, variance = moments[0, self.columns], moments[1, self.columns]
        return nn.functional.batch_norm(
            input, mean, variance, self.weight, self.bias, writes or mean is None, 1.0, self.eps
        )


class TaskStatistics(Statistics):
    """The running means and variances of all of a network's channels, for each task.

    A task that has not trained gets those of the task that trained last. The choice is made on
    the device, so it needs no synchronisation, and follows the values of the buffers.
    """

    latest: Tensor

    def __init__(self, tasks: int, channels: int, momentum: float) -> None:
        super().__init__()
        self.register_buffer("latest", torch.stack([torch.zeros(channels), torch.ones(channels)]))
        # A projector freezes the buffers that a remembered pass used, so each task has its own.
        for task in (*range(tasks), None):
            self.add_module(_name(task), _Average(self.latest.clone(), momentum))

    @property
    def is_trained(self) -> bool:
        return any(average.is_trained for average in self.children())

    def add(self, task: int) -> None:
        """Start the running statistics of a further task."""
        unlabelled: Any = self.get_submodule(_name(None))
        average = _Average(self.latest.clone(), unlabelled.momentum)
        self.add_module(_name(task), average.to(self.latest.device).train(self.training))

    def are_frozen(self, task: int | None) -> bool:
        own: Any = self.get_submodule(_name(task))
        return own.is_frozen

    def update(self, task: int | None, batch: Tensor) -> None:
        self.latest.copy_(self.get_submodule(_name(task))(batch))

    def moments_of(self, task: int | None) -> Tensor:
        own: Any = self.get_submodule(_name(task))
        # A projector freezes each buffer that it sees in use, so hide those that must still train.
        with torch._C.DisableTorchFunction():
            latest = self.latest.detach()
        with nullcontext() if own.is_trained else torch._C.DisableTorchFunction():
            return torch.where(own.steps > 0, own.moments, latest)


class _Average(Statistics):
    """Averages moments: equally over the first batches, and then as a moving average."""

    moments: Tensor
    steps: Tensor

    def __init__(self, moments: Tensor, momentum: float) -> None:
        super().__init__()
        self.momentum, self.is_trained = momentum, False
        self.register_buffer("moments", moments)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, batch: Tensor) -> Tensor:
        self.is_trained = True
        share = self.steps.add_(1).reciprocal().clamp_(min=self.momentum)
        return self.moments.lerp_(batch, share.to(batch.dtype))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.is_trained = bool(self.steps)


def _name(task: int | None) -> str:
    return "unlabelled" if task is None else str(index(task))
