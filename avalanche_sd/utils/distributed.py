"""Collective operations for distributed training. In a single process they are no-ops."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from avalanche_sd.errors import InputError, NumericalError


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Peers:
    """The processes that train one model together, and collective operations among them.

    It uses the process group of the model's ``DistributedDataParallel``, or else the default group.
    A device can be passed in place of a model. Every rank must make the same calls in the same
    order.

    Attributes:
        rank: This process's rank in the group.
        count: The number of processes, which is 1 outside distributed training.
    """

    def __init__(self, model: nn.Module | torch.device) -> None:
        self.rank, self.count = 0, 1
        if is_distributed():
            kind = nn.parallel.DistributedDataParallel
            modules = model.modules() if isinstance(model, nn.Module) else ()
            groups = (module.process_group for module in modules if isinstance(module, kind))
            self._group = next(groups, None) or dist.group.WORLD
            self.rank, self.count = dist.get_rank(self._group), dist.get_world_size(self._group)
            on_cpu = "gloo" in dist.get_backend(self._group)
            own = next(model.parameters()).device if isinstance(model, nn.Module) else model
            self._device = torch.device("cpu") if on_cpu else own

    def broadcast(self, rank: int, value: Any) -> Any:
        """Return the ``value`` of rank ``rank`` on every rank.

        It may hold tensors and plain Python data. The other ranks receive the tensors on the CPU.
        """
        if self.count == 1:
            return value
        # PyTorch's object collectives are avoided: they unpickle tensors with a loader that
        # Avalanche replaces.
        file = io.BytesIO()
        if rank == self.rank:
            torch.save(value, file)
        size = torch.tensor([file.tell()], device=self._device)
        dist.broadcast(size, group=self._group, group_src=rank)
        if rank == self.rank:
            content = torch.frombuffer(file.getbuffer(), dtype=torch.uint8).to(self._device)
        else:
            content = torch.empty(int(size), dtype=torch.uint8, device=self._device)
        dist.broadcast(content, group=self._group, group_src=rank)
        if rank == self.rank:
            return value
        return torch.load(io.BytesIO(content.cpu().numpy().data), "cpu", weights_only=True)

    def all_gather(self, value: Any) -> Iterator[Any]:
        """Yield every rank's ``value`` in rank order.

        Each item is broadcast only when it is requested, so every rank must exhaust the iterator.
        """
        return (self.broadcast(rank, value) for rank in range(self.count))

    def summed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Sum numbers or CPU tensors over all ranks, by key. A rank need not have every key."""
        totals: dict[str, Any] = {}
        for theirs in self.all_gather(dict(values)):
            for key, value in theirs.items():
                totals[key] = totals[key] + value if key in totals else value
        return totals

    @torch.no_grad()
    def average(self, tensors: list[Tensor]) -> None:
        """Average the tensors over all ranks in place, with a single all-reduce."""
        if self.count > 1 and tensors:
            flat = torch.cat([tensor.flatten().to(self._device) for tensor in tensors])
            dist.all_reduce(flat.div_(self.count), group=self._group)
            means = flat.split([tensor.numel() for tensor in tensors])
            for tensor, mean in zip(tensors, means, strict=True):
                tensor.copy_(mean.view(tensor.shape))

    @torch.no_grad()
    def share_buffers(self, model: nn.Module) -> None:
        """Copy rank 0's buffers to all ranks, as DDP would at the next training forward pass."""
        if self.count > 1:
            own = dict(model.named_buffers())
            for name, first in self.broadcast(0, own).items():
                if name in own and own[name].shape == first.shape:
                    own[name].data.copy_(first)

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """Raise on every rank if the block raises on any, so that no rank hangs in a collective."""
        try:
            yield
        except Exception as error:
            list(
                self.all_gather(
                    (isinstance(error, NumericalError), f"{type(error).__name__}: {error}")
                )
            )
            raise
        for rank, failure in enumerate(list(self.all_gather(None))):
            if failure is not None:
                is_numerical, message = failure
                raise (NumericalError if is_numerical else InputError)(f"Rank {rank}: {message}")
