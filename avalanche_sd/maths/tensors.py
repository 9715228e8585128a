"""Creates tensors on the device that needs them, and moves them between devices and dtypes."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

#: Large tensors are unfolded or converted to float64 in chunks of about this many elements.
CHUNK = 2**22


def to_cpu_float64(tensor: Tensor) -> Tensor:
    """Detach the tensor and convert it to float64 on the CPU, as methods and states have it."""
    return (tensor.detach() if tensor.requires_grad else tensor).cpu().double()


def float64_device(device: torch.device) -> torch.device:
    """Return the device itself, or the CPU in place of MPS, which does not support float64."""
    return torch.device("cpu") if device.type == "mps" else device


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to the device, without waiting for the work that is queued there."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def fill_group(stacks: Sequence[Tensor], group: int, matrices: Iterable[Tensor]) -> None:
    """Copy one group's matrices into stacks of zeros, which may have more rows and columns."""
    for stack, matrix in zip(stacks, matrices, strict=True):
        target = stack[group, : matrix.shape[0], : matrix.shape[1]]
        target.copy_(upload(matrix.to(stack.dtype), stack.device))


def random_signs(shape: Sequence[int], random: np.random.Generator, like: Tensor) -> Tensor:
    """Return 1 or -1 in each place, with the device and dtype of ``like``."""
    bits = torch.from_numpy(random.integers(2, size=tuple(shape), dtype=np.int8))
    return (2 * bits.to(like.device) - 1).to(like.dtype)
