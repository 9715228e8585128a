"""Stacks layers of one shape, so that one batched product constrains them all."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from avalanche_sd.engine.layers import Layer
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.operator import Operator, cheapest_form
from avalanche_sd.utils.tensor_version import TensorVersion

#: A bucket with larger weights allocates its buffers in each step, which then takes little time
#: beside its products. Smaller ones keep them.
MOST_BYTES_KEPT = 2**24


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
        self.has_all_parameters = len(parameters) == len(layer.parameters)
        self.is_one_matrix = len(parameters) == 1 and not layer.transposed
        #: The gradients as they were once constrained, and the parameters after their last step.
        self.constrained: list[TensorVersion] = []
        self.stepped: list[TensorVersion] = []

    @property
    def kind(self) -> Hashable:
        """What the slots of one bucket have in common.

        That includes the operator's form. A nearly full layer and a nearly empty one are each
        cheap to constrain, but only the dense matrix would serve both.
        """
        layer, weight = self.layer, self.layer.weight
        layout = weight.shape, weight.stride(), layer.groups, layer.transposed
        form, _ = cheapest_form(self.constraints)
        return *layout, len(self.parameters), weight.device, weight.dtype, form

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
    """Slots of one kind, and the buffers in which they are constrained.

    There is one buffer for the weights and one for the biases. Their views have the parameters' own
    strides, without which CUDA's ``_foreach_`` functions launch a kernel for each tensor.
    """

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots, self._layer = slots, slots[0].layer
        self._places = {slot: place for place, slot in enumerate(slots)}
        self._operators: dict[bool, Operator] = {}
        self._is_large = len(slots) * self._layer.weight.nbytes > MOST_BYTES_KEPT

    @cached_property
    def views(self) -> dict[Slot, list[Tensor]]:
        """Each slot's part of the buffers, shaped like its parameters."""
        return {
            slot: [each[place] for each in self._buffers] for slot, place in self._places.items()
        }

    def constrain_buffers(self, slots: Sequence[Slot], whole: bool = True) -> None:
        """Constrain the views of these slots, in their bucket's order, and of any between them.

        Unless ``whole`` is true, only the hard directions are removed.
        """
        first, end, groups = self._places[slots[0]], self._places[slots[-1]] + 1, self._layer.groups
        parts = [buffer[first:end] for buffer in self._buffers]
        parts[0] = parts[0].mT if self._layer.transposed else parts[0]
        shape = (end - first) * groups, parts[0].shape[1] // groups, -1
        operator, chosen = self._operator(whole), slice(first * groups, end * groups)
        if len(parts) == 1 and parts[0].is_contiguous():
            operator.apply_(parts[0].view(shape), chosen)
            return
        matrix = operator.apply_(torch.cat([part.reshape(shape) for part in parts], dim=2), chosen)
        sizes = [part.shape[2:].numel() for part in parts]
        for part, columns in zip(parts, matrix.split(sizes, dim=2), strict=True):
            part.copy_(columns.reshape(part.shape))

    def operator_of(self, slot: Slot) -> tuple[Operator, int]:
        """Return the operator of a slot that has one group, and that group's index in it."""
        return self._operator(True), self._places[slot]

    def constrain_in_place(self, slot: Slot, gradient: Tensor, whole: bool) -> None:
        """Constrain the contiguous gradient of a slot that ``is_one_matrix``, without a copy."""
        first = self._places[slot] * (groups := self._layer.groups)
        rows = gradient.view(groups, len(gradient) // groups, -1)
        self._operator(whole).apply_(rows, slice(first, first + groups))

    def release(self) -> None:
        """Free the buffers if they are large, so that the next pass can use their memory."""
        if self._is_large:
            for owner, name in (
                (self, "views"),
                (self, "_buffers"),
                *product(self.slots, ["before"]),
            ):
                vars(owner).pop(name, None)

    @cached_property
    def _buffers(self) -> list[Tensor]:
        return [
            parameter.new_empty_strided(
                (len(self.slots), *parameter.shape),
                (parameter.numel(), *torch.empty_like(parameter).stride()),
            )
            for parameter in self.slots[0].parameters
        ]

    def _operator(self, whole: bool) -> Operator:
        if whole not in self._operators:
            constraints = [
                each if slot.has_all_parameters else each.without_last_input()
                for slot in self.slots
                for each in slot.constraints
            ]
            constraints = constraints if whole else [each.hard_part() for each in constraints]
            weight, outputs = self._layer.weight, self._layer.outputs
            self._operators[whole] = Operator(constraints, weight.device, weight.dtype, outputs)
        return self._operators[whole]
