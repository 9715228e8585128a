"""The tensor operations that keep one optimizer's steps within the constraints.

All layers are handled together, by ``_foreach_`` calls and one batched product for each bucket.
Nothing is read from the device, and whatever outlasts a step is a buffer that is updated in place.
So a step can be captured in a CUDA graph.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from avalanche_sd.engine.enforcement.buckets import Bucket, Slot
from avalanche_sd.engine.enforcement.graph import sole_products
from avalanche_sd.engine.enforcement.input_side import InputSide
from avalanche_sd.maths.precision import exact_products
from avalanche_sd.utils.tensor_version import TensorVersion

_Chosen = Mapping[Bucket, Sequence[Slot]]


class StepPlan:
    """Constrains the gradients of some layers before a step, and the updates of others after it.

    Args:
        by_gradient: Buckets whose update is a multiple of the gradient, as under plain SGD.
        by_update: The other buckets.
        needs_gradient: Whether the optimizer is known to skip parameters that have no gradient.
        searches_line: Whether it must be given gradients without the hard directions in any case.
        frozen: Parameters to restore after each step, in case the optimizer has moved them.
    """

    def __init__(
        self,
        by_gradient: Sequence[Bucket],
        by_update: Sequence[Bucket],
        *,
        needs_gradient: bool,
        searches_line: bool,
        frozen: list[Tensor],
    ) -> None:
        self._by_gradient, self._by_update = by_gradient, by_update
        self._needs_gradient, self._searches_line = needs_gradient, searches_line
        self._frozen = frozen
        self._frozen_values: list[Tensor] = []
        #: The slots whose update is being watched, or ``None`` between steps.
        self._watched: _Chosen | None = None
        #: By the id of the weight, the layers that may take the fast path. It is emptied once a
        #: step has found that none does, so that later steps skip the search.
        self._candidates = {
            id(slot.layer.weight): (bucket, slot)
            for bucket in by_gradient
            for slot in bucket.slots
            if slot.layer.weight.ndim == 2 and slot.layer.groups == 1 and not slot.layer.transposed
        }
        self._input_sides: dict[Slot, InputSide] = {}

    def expect_backward(self, loss: Tensor) -> None:
        """Have the backward pass of ``loss`` form constrained gradients directly, where it can."""
        self._input_sides = {}
        for product in sole_products(loss) if self._candidates else ():
            bucket, slot = self._candidates.get(id(product.parameters[0]), (None, None))
            if bucket is None or slot is None or not InputSide.suits(product):
                continue
            own = (product.parameters, slot.parameters, slot.layer.parameters)
            if len({tuple(map(id, parameters)) for parameters in own}) == 1:
                with suppress(RuntimeError):  # the gradient is then constrained as usual
                    self._input_sides[slot] = InputSide(product, *bucket.operator_of(slot))
        if not self._input_sides:
            self._candidates = {}

    def constrain_gradients(self, final: bool, is_stepping: bool) -> None:
        """Constrain the gradients in place, except those that are constrained already.

        Soft strengths and the gain must be applied exactly once. So until the gradients are
        ``final``, only the hard directions are removed, which is idempotent. Unless the optimizer
        ``is_stepping``, final gradients are marked, so that its step leaves them as they are.
        """
        if self._searches_line:  # it must try only points that the constrained step can reach
            _constrain_gradients(_choose(self._by_update, _has_gradients), whole=False)
        input_sides, self._input_sides = self._input_sides, {}
        done = {slot for slot, input_side in input_sides.items() if input_side.finish()}
        due = _choose(self._by_gradient, lambda slot: slot not in done and _has_new_gradients(slot))
        _constrain_gradients(due, whole=final)
        for slot in () if is_stepping else (*done, *_slots(due)):
            slot.constrained = list(map(TensorVersion, _gradients(slot))) if final else []

    def constrained_copies(self) -> dict[int, Tensor]:
        """Return the constrained gradients of the layers whose update is constrained instead.

        They are keyed by the id of their parameter, and hold until ``after_update``.
        """
        chosen = _choose(self._by_update, _has_gradients)
        parameters = [each for slot in _slots(chosen) for each in slot.parameters]
        views = _constrained_views(chosen, whole=True) if chosen else []
        return dict(zip(map(id, parameters), views, strict=True))

    def before_update(self) -> None:
        """Copy the values that the optimizer is about to change."""
        if not (self._by_update or self._frozen):
            return
        self._watched = _choose(
            self._by_update, _has_gradients if self._needs_gradient else _trains
        )
        slots = _slots(self._watched)
        self._frozen_values = [torch.empty_like(each) for each in self._frozen]
        # After a rollback, say, the residuals belong to other weights.
        outdated = [slot for slot in slots if slot.stepped and not _are_as_stepped(slot)]
        _zero([residual for slot in outdated for residual in slot.residuals])
        _copy(
            [*(each for slot in slots for each in slot.before), *self._frozen_values],
            [*(each for slot in slots for each in slot.parameters), *self._frozen],
        )

    def after_update(self) -> None:
        """Replace the change since ``before_update``, if it was called, by its constrained form."""
        for bucket in self._by_gradient:
            for slot in bucket.slots:
                slot.constrained = []
        watched, self._watched = self._watched, None
        if watched is not None:
            _copy(self._frozen, self._frozen_values)
            self._frozen_values = []
        if watched:
            _constrain_updates(watched)

    def discard_rounding_residuals(self) -> None:
        slots = [slot for bucket in self._by_update for slot in bucket.slots if slot.stepped]
        _zero([residual for slot in slots for residual in slot.residuals])


def _constrain_gradients(chosen: _Chosen, whole: bool) -> None:
    stacked = {}
    for bucket, (slot, *others) in chosen.items():
        gradient: Any = slot.parameters[0].grad
        if others or not (slot.is_one_matrix and gradient.is_contiguous()):
            stacked[bucket] = [slot, *others]
            continue
        with exact_products(gradient.device):
            bucket.constrain_in_place(slot, gradient, whole)
    if stacked:
        torch._foreach_copy_(_all_gradients(stacked), _constrained_views(stacked, whole))
        for bucket in stacked:
            bucket.release()


def _constrained_views(chosen: _Chosen, whole: bool) -> list[Tensor]:
    """Constrain the gradients in the buckets' buffers, and return those."""
    views = _views(chosen)
    torch._foreach_copy_(views, _all_gradients(chosen))
    _constrain_buffers(chosen, whole)
    return views


def _constrain_updates(chosen: _Chosen) -> None:
    """Set each parameter to its old value plus its constrained step.

    Small steady updates, such as weight decay's, round the same way each time, so the error would
    build up in protected directions too. Slots with ``residuals`` therefore use compensated (Kahan)
    summation: they keep each step's rounding error and add it to the next step.
    """
    parameters = [each for slot in _slots(chosen) for each in slot.parameters]
    before, steps = [each for slot in _slots(chosen) for each in slot.before], _views(chosen)
    torch._foreach_copy_(steps, parameters)
    torch._foreach_sub_(steps, before)
    _constrain_buffers(chosen, whole=True)

    exact = {bucket: [each for each in slots if each.residuals] for bucket, slots in chosen.items()}
    slots, exact_steps = _slots(exact), _views(exact)
    residuals = [each for slot in slots for each in slot.residuals]
    if residuals:
        torch._foreach_add_(exact_steps, residuals)
    torch._foreach_copy_(parameters, before)
    torch._foreach_add_(parameters, steps)
    if residuals:
        torch._foreach_copy_(residuals, [each for slot in slots for each in slot.before])
        torch._foreach_sub_(residuals, [each for slot in slots for each in slot.parameters])
        torch._foreach_add_(residuals, exact_steps)
    for slot in slots:
        slot.stepped = list(map(TensorVersion, slot.parameters))
    for bucket in chosen:
        bucket.release()


def _constrain_buffers(chosen: _Chosen, whole: bool) -> None:
    with exact_products(next(iter(chosen)).slots[0].layer.weight.device):
        for bucket, slots in chosen.items():
            bucket.constrain_buffers(slots, whole)


def _choose(buckets: Sequence[Bucket], condition: Callable[[Slot], bool]) -> _Chosen:
    return {each: slots for each in buckets if (slots := list(filter(condition, each.slots)))}


def _slots(chosen: _Chosen) -> list[Slot]:
    return [slot for slots in chosen.values() for slot in slots]


def _views(chosen: _Chosen) -> list[Tensor]:
    return [view for each, slots in chosen.items() for slot in slots for view in each.views[slot]]


def _gradients(slot: Slot) -> list[Any]:
    return [parameter.grad for parameter in slot.parameters]


def _all_gradients(chosen: _Chosen) -> list[Tensor]:
    return [gradient for slot in _slots(chosen) for gradient in _gradients(slot)]


def _trains(slot: Slot) -> bool:
    return slot.layer.weight.requires_grad


def _has_gradients(slot: Slot) -> bool:
    return slot.parameters[0].grad is not None and slot.parameters[-1].grad is not None


def _has_new_gradients(slot: Slot) -> bool:
    return _has_gradients(slot) and not (
        slot.constrained and all(map(TensorVersion.matches, slot.constrained, _gradients(slot)))
    )


def _are_as_stepped(slot: Slot) -> bool:
    return all(map(TensorVersion.matches, slot.stepped, slot.parameters))


# The `_foreach_` functions refuse empty lists.
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def _zero(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)
