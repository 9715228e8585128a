"""Stacks layers of one shape, so that one batched product constrains them all."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from avalanche_sd.engine.enforcement.tensor_version import TensorVersion
from avalanche_sd.engine.layers import Layer
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.operator import Operator


class Slot:
    """One layer's place in a bucket, with the buffers that its steps reuse.

    Buffers are allocated on first use, since a layer such as an old task's head may never step.

    Args:
        parameters: Those that the optimizer updates: the weight, and the bias if it is trained.
    """

    def __init__(
        self, layer: Layer, constraints: Sequence[Constraint], parameters: list[Tensor]
    ) -> None:
        self.layer, self.constraints, self.parameters = layer, constraints, parameters
        #: The gradients as they were once constrained, and the parameters after their last step.
        self.constrained: list[TensorVersion] = []
        self.stepped: list[TensorVersion] = []

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of each group's matrix."""
        layer = self.layer
        inputs = layer.size - (layer.bias is not None)
        return layer.weight.numel() // (inputs * layer.groups), inputs + len(self.parameters) - 1

    @cached_property
    def before(self) -> list[Tensor]:
        """Buffers for the parameters' values before a step."""
        return [torch.empty_like(parameter) for parameter in self.parameters]

    @cached_property
    def residuals(self) -> list[Tensor]:
        """Buffers for the part of the last update that was lost to floating-point rounding.

        There are none unless all constraints are hard and have a gain of 1. Otherwise the weight
        moves in the protected directions anyway, or its steps are scaled down on purpose.
        """
        is_exact = all(each.is_hard and each.gain == 1 for each in self.constraints)
        return [torch.zeros_like(parameter) for parameter in self.parameters if is_exact]


class Bucket:
    """Slots of equal shape, device and dtype, and the buffer in which they are constrained."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        ends = list(accumulate(slot.layer.groups for slot in slots))
        self._groups = {
            slot: slice(end - slot.layer.groups, end) for slot, end in zip(slots, ends, strict=True)
        }
        self._operators: dict[bool, Operator] = {}

    @cached_property
    def views(self) -> dict[Slot, list[Tensor]]:
        """Each slot's part of the buffer, shaped like its parameters."""
        return {
            slot: slot.layer.split(self._buffer[groups], like=slot.parameters)
            for slot, groups in self._groups.items()
        }

    def constrain_buffer(self, slots: Sequence[Slot], whole: bool = True) -> None:
        """Constrain the views of these slots, in their bucket's order, and of any between them.

        Unless ``whole`` is true, only the hard directions are removed.
        """
        groups = slice(self._groups[slots[0]].start, self._groups[slots[-1]].stop)
        self._operator(whole).apply_(self._buffer[groups], groups)

    def constrain_rows(self, slot: Slot, rows: Tensor) -> Tensor:
        """Return a constrained copy of ``[n, d]`` rows, for a slot with one group."""
        copy = rows.clone(memory_format=torch.contiguous_format)
        return self._operator(True).apply_(copy[None], self._groups[slot])[0]

    @cached_property
    def _buffer(self) -> Tensor:
        last = self.slots[-1]
        return last.layer.weight.new_zeros(self._groups[last].stop, *last.shape)

    def _operator(self, whole: bool) -> Operator:
        if whole not in self._operators:
            constraints = [
                each if len(each.basis) == slot.shape[1] else each.without_last_input()
                for slot in self.slots
                for each in slot.constraints
            ]
            constraints = constraints if whole else [each.hard_part() for each in constraints]
            weight = self.slots[0].layer.weight
            self._operators[whole] = Operator(constraints, weight.device, weight.dtype)
        return self._operators[whole]
