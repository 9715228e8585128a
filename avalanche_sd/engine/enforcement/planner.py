"""Works out a ``StepPlan`` for each optimizer, and keeps it until something changes."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from avalanche_sd.engine.enforcement.buckets import Bucket, Slot
from avalanche_sd.engine.enforcement.optimizers import Group, is_predictable, steps_along_gradient
from avalanche_sd.engine.enforcement.step_plan import StepPlan
from avalanche_sd.engine.layers import Layer
from avalanche_sd.engine.layers.support import check_precision
from avalanche_sd.errors import ProjectionWarning
from avalanche_sd.maths.constraint import Constraint


class _Planned(NamedTuple):
    plan: StepPlan
    #: All that the plan depends on: the optimizer's groups, and the state of each layer.
    layout: list[Hashable]
    layers: list[Hashable]
    #: The optimizer's group of each of its parameters, by id.
    groups: dict[int, Group]


class Planner:
    """Sorts the constrained layers into buckets, by how an optimizer steps them."""

    def __init__(self) -> None:
        self._layers: list[tuple[Layer, Sequence[Constraint]]] = []
        self._frozen: list[Tensor] = []
        self._planned: WeakKeyDictionary[Optimizer, _Planned] = WeakKeyDictionary()
        #: Buckets outlive plans, since an online stream starts anew with every few examples.
        self._buckets: dict[Hashable, Bucket] = {}
        self._idle_biases: set[str] = set()

    def restart(
        self,
        layers: Mapping[str, Layer],
        constraints: Mapping[str, Sequence[Constraint]],
        frozen: list[Tensor],
    ) -> None:
        """Drop the plans, and make further ones for these constraints and frozen parameters."""
        self._layers = [(layers[name], groups) for name, groups in constraints.items()]
        self._frozen = frozen
        self._planned.clear()
        current = {(id(layer.weight), id(groups)) for layer, groups in self._layers}
        self._buckets = {
            key: bucket
            for key, bucket in self._buckets.items()
            if all(
                (id(each.layer.weight), id(each.constraints)) in current for each in bucket.slots
            )
        }

    @property
    def plans(self) -> list[StepPlan]:
        return [planned.plan for planned in self._planned.values()]

    def knows(self, optimizer: Optimizer) -> bool:
        """Return whether there is a plan for the optimizer's present parameter groups."""
        return optimizer in self._planned and self._planned[optimizer].layout == _layout(optimizer)

    def plan(self, optimizer: Optimizer, is_known: bool) -> StepPlan:
        """Return the plan for the next step, given what ``knows`` has said."""
        planned, needs_gradient = self._planned.get(optimizer), is_predictable(optimizer)
        if planned is not None and is_known:
            groups = planned.groups
        else:
            planned = None
            groups = {
                id(each): group for group in optimizer.param_groups for each in group["params"]
            }
        stepped = list(self._stepped(groups, needs_gradient))
        layers: list[Hashable] = [
            (len(each), each[0].shape, each[0].stride(), each[0].device, each[0].dtype)
            for *_, each in stepped
        ]
        if planned is None or planned.layers != layers:
            plan = self._make_plan(optimizer, groups, [Slot(*each) for each in stepped])
            self._planned[optimizer] = planned = _Planned(plan, _layout(optimizer), layers, groups)
        return planned.plan

    def _stepped(
        self, groups: Mapping[int, Group], needs_gradient: bool
    ) -> Iterator[tuple[Layer, Sequence[Constraint], list[Tensor]]]:
        """Yield the layers of an optimizer, each with the parameters that move when it does."""
        for layer, constraints in self._layers:
            weight, bias = layer.weight, layer.bias
            is_listed = id(weight) in groups
            parameters = [weight]
            if bias is not None and id(bias) in groups:
                moves = weight.grad is not None if needs_gradient else weight.requires_grad
                if bias.grad is not None and not (is_listed and moves):
                    self._freeze_bias(layer.name, bias)
                is_unused = needs_gradient and moves
                if bias.grad is not None or (bias.requires_grad and not is_unused):
                    parameters = [weight, bias]
            if is_listed:
                yield layer, constraints, parameters

    def _freeze_bias(self, layer: str, bias: Tensor) -> None:
        bias.grad = None  # a bias cannot move alone without shifting every output
        if layer not in self._idle_biases:
            self._idle_biases.add(layer)
            warnings.warn(
                f"The bias of layer {layer!r} will not learn: it can move only in one step with "
                "its weight. Put both in one optimizer, or freeze the bias.",
                ProjectionWarning,
                stacklevel=2,
            )

    def _make_plan(
        self, optimizer: Optimizer, groups: Mapping[int, Group], slots: list[Slot]
    ) -> StepPlan:
        alike: dict[tuple[bool, Hashable], list[Slot]] = defaultdict(list)
        for slot in slots:
            weight = slot.layer.weight
            if weight.requires_grad:  # the model may have been cast since attach
                check_precision(slot.layer.name, weight)
            along = steps_along_gradient(optimizer, [groups[id(each)] for each in slot.parameters])
            alike[along, slot.kind].append(slot)
        buckets: dict[bool, list[Bucket]] = {True: [], False: []}
        for (along, kind), members in alike.items():
            buckets[along].append(self._bucket(kind, members))
        at_risk = [] if is_predictable(optimizer) else self._frozen
        return StepPlan(
            buckets[True],
            buckets[False],
            needs_gradient=is_predictable(optimizer),
            searches_line=isinstance(optimizer, LBFGS),
            frozen=[parameter for parameter in at_risk if id(parameter) in groups],
        )

    def _bucket(self, kind: Hashable, slots: list[Slot]) -> Bucket:
        key = kind, *(id(parameter) for slot in slots for parameter in slot.parameters)
        if key not in self._buckets:
            own = {id(slot.layer.weight) for slot in slots}
            self._buckets = {
                other: bucket
                for other, bucket in self._buckets.items()
                if own.isdisjoint(id(slot.layer.weight) for slot in bucket.slots)
            }
            self._buckets[key] = Bucket(slots)
        return self._buckets[key]


def _layout(optimizer: Optimizer) -> list[Hashable]:
    return [
        (steps_along_gradient(optimizer, [group]), *map(id, group["params"]))
        for group in optimizer.param_groups
    ]
