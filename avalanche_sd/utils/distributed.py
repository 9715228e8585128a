"""The processes that train one model together. Alone, each of these calls does nothing."""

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
    """The group of the model's ``DistributedDataParallel``, or else the default group.

    A device may stand in for a model on it. Every rank must make the same calls in the same order.
    """

    def __init__(self, model: nn.Module | torch.device) -> None:
        self.rank, self.count = 0, 1
        if is_distributed():
            kind = nn.parallel.DistributedDataParallel
            parts = model.modules() if isinstance(model, nn.Module) else ()
            groups = (part.process_group for part in parts if isinstance(part, kind))
            self._group = next(groups, None) or dist.group.WORLD
            self.rank, self.count = dist.get_rank(self._group), dist.get_world_size(self._group)
            on_cpu = "gloo" in dist.get_backend(self._group)
            own = next(model.parameters()).device if isinstance(model, nn.Module) else model
            self._device = torch.device("cpu") if on_cpu else own

    def broadcast(self, rank: int, value: Any) -> Any:
        """That rank's ``value``, of tensors and plain data. The others get it on the CPU."""
        if self.count == 1:
            return value
        # PyTorch's own object collectives would unpickle, with a loader that Avalanche replaces.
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
        """Every rank's ``value``, one at a time. Read it to its end."""
        return (self.broadcast(rank, value) for rank in range(self.count))

    def summed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """By key, the sum of numbers or CPU tensors. A rank may lack a key."""
        totals: dict[str, Any] = {}
        for theirs in self.all_gather(dict(values)):
            for key, value in theirs.items():
                totals[key] = totals[key] + value if key in totals else value
        return totals

    @torch.no_grad()
    def average(self, tensors: list[Tensor]) -> None:
        """In place, with one message."""
        if self.count > 1 and tensors:
            flat = torch.cat([tensor.flatten().to(self._device) for tensor in tensors])
            dist.all_reduce(flat.div_(self.count), group=self._group)
            parts = flat.split([tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))

    @torch.no_grad()
    def share_buffers(self, model: nn.Module) -> None:
        """Take the first rank's running statistics now, as the next training step would."""
        if self.count > 1:
            own = dict(model.named_buffers())
            for name, first in self.broadcast(0, own).items():
                if name in own and own[name].shape == first.shape:
                    own[name].data.copy_(first)

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """If the block fails on one rank, it fails on all, and none is left waiting."""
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
