"""Raises an error if the covariances would not fit in memory, before the process is killed."""

from collections.abc import Hashable
from typing import Literal

import torch

from avalanche_sd.errors import InputError, setting
from avalanche_sd.utils.free_memory import free_memory
from avalanche_sd.utils.text import byte_size

#: The CPU needs room for each covariance and the basis built from it (``KEPT_COPIES``), and for the
#: eigensolver's temporary copies of the largest one (``WORKING_COPIES``).
KEPT_COPIES, WORKING_COPIES = 2, 5


class Budget:
    """Tracks the memory that the covariances need, and compares it with the free memory.

    With ``dense``, a covariance of inputs counts as ``d x d``, even if it has fewer rows.
    """

    def __init__(self, dense: bool = False) -> None:
        self._dense = dense
        self._free = {torch.device("cpu"): free_memory()}
        self._claims: dict[Hashable, tuple[int, int]] = {}

    def claim(
        self,
        layer: str,
        group: int | None,
        shape: tuple[int, int, int],
        device: torch.device,
        side: Literal["inputs", "outputs"] = "inputs",
    ) -> None:
        """Account for a layer's covariance, and raise ``InputError`` if memory would run out.

        ``shape`` is ``[groups, n, d]``, where ``n`` counts all the layer's rows so far.
        """
        groups, rows, size = shape
        one = 8 * size * (size if self._dense and side == "inputs" else min(rows, size))
        if self._claims.get((layer, group, side)) == (groups, one):
            return
        self._claims[layer, group, side] = groups, one
        total = sum(count * each for count, each in self._claims.values())
        largest = max(each for _, each in self._claims.values())
        if device not in self._free:
            self._free[device] = _free_on(device)
        # The sums have left the device before the largest is decomposed there, or else on the CPU.
        needs = {device: total + 2 * largest}
        needs[torch.device("cpu")] = KEPT_COPIES * total + WORKING_COPIES * largest
        for place, need in needs.items():
            if need > self._free[place]:
                fewer = "" if self._dense else f", or lower {setting('method.samples')}"
                raise InputError(
                    f"The covariance of layer {layer!r}, with {size} {side}, takes "
                    f"{byte_size(groups * one)}, and up to {byte_size(8 * groups * size**2)} with "
                    f"more data. With the other layers and room to work, that needs "
                    f"{byte_size(need)} on {place}, where {byte_size(self._free[place])} are "
                    "free. Freeze the layer by leaving it out of "
                    f"{setting('method.include')}{fewer}."
                )


def _free_on(device: torch.device) -> int:
    if device.type != "cuda":
        return free_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
