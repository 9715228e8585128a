"""Tells outside changes from training, in layers whose constraints are soft.

Such a layer's outputs on old data are meant to move a little. So the attached steps are summed for
the first rows of its weight, and whatever else has changed those rows came from outside.

A two-sided constraint lets most of a layer's outputs move freely, and holds only those combinations
of them on which the model's outputs depend. There the sum of the strongest such combinations
takes the place of the first rows.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from avalanche_sd.engine.layers import Layer
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.precision import exact_products
from avalanche_sd.maths.tensors import to_cpu_float64, upload

ROWS = 8
#: Restoring or averaging earlier weights is no drift. So an outside change only counts if it moves
#: the protected outputs this many times further than training has been seen to.
ROLLBACK_FACTOR = 3


class _Watch:
    """What is followed of one layer: its first rows, or one combination of its rows."""

    def __init__(self, layer: Layer, constraint: Constraint) -> None:
        self.layer, self._basis, self._strengths = layer, constraint.basis, constraint.strengths
        #: How many rows are read, and under a two-sided constraint the share of each.
        self.count, self.direction = min(ROWS, layer.outputs), None
        if constraint.outputs is not None and len(constraint.pairs):
            strongest = constraint.pairs.sum(1).argsort(descending=True, stable=True)[:ROWS]
            self._strengths = constraint.pairs[strongest].mean(0)
            self.direction = constraint.outputs[: layer.outputs, strongest].sum(1)
            self.count = len(self.direction)
        rows = self.rows()
        self._start = _joined(rows)
        #: The sum of the attached steps, and the furthest that it has moved the protected outputs.
        self.trained, self._reach = list(map(torch.zeros_like, rows)), 0.0

    def rows(self) -> list[Tensor]:
        """Return views of the weight's and the bias's first rows, or else their combination now."""
        weight, *bias = (parameter.detach() for parameter in self.layer.parameters)
        rows = [
            each[: self.count] for each in (weight.T if self.layer.transposed else weight, *bias)
        ]
        if self.direction is None:
            return rows
        self.direction = upload(self.direction.to(weight.dtype), weight.device)
        with exact_products(weight.device):
            return [(each.reshape(len(each), -1).T @ self.direction)[None] for each in rows]

    def has_drifted(self, tolerance: float) -> bool:
        trained = _joined(self.trained)
        outside = _joined(self.rows()) - self._start - trained
        if not (trained.any() or outside.any()):
            return False
        # The less a direction lets through, the more an outside change shows in it.
        weights = self._strengths / (1.01 - self._strengths)
        moved = [float((each @ self._basis * weights).norm()) for each in (trained, outside)]
        self._reach = max(self._reach, moved[0])
        scale = float(self._start.norm() * weights.norm()) / self._start.shape[1] ** 0.5
        return moved[1] > ROLLBACK_FACTOR * self._reach + tolerance * scale


class SoftDrift:
    """Follows the layers that have soft directions, from their present values."""

    def __init__(
        self, layers: Mapping[str, Layer], constraints: Mapping[str, Sequence[Constraint]]
    ) -> None:
        self._watches = {
            name: _Watch(layers[name], groups[0])
            for name, groups in constraints.items()
            if not groups[0].is_hard
        }
        #: Flat lists of the views and of their sums, which hold while no parameter moves in memory.
        self._lists: tuple[list[Tensor], list[Tensor]] = [], []
        self._addresses: list[int] | None = None
        #: The watches that are not in those lists, as their rows are computed anew in each step.
        self._two_sided: list[_Watch] = []
        self._is_updating = False
        self._replaced: list[str] = []

    def follow(self, layers: Mapping[str, Layer]) -> None:
        """Go on with these layers. A head that has grown is a new one with the same first rows."""
        self.after_update()
        watches, self._watches, self._addresses = self._watches, {}, None
        for name, watch in watches.items():
            if name not in layers or layers[name].size != watch.layer.size:
                continue
            if layers[name].outputs < watch.count:  # a layer that has shrunk was replaced
                self._replaced.append(name)
            else:
                watch.layer, self._watches[name] = layers[name], watch

    def before_update(self) -> None:
        self.after_update()  # in case the last step ended in an error
        if self._watches:
            rows, sums = self._flat_lists()
            torch._foreach_sub_(sums, rows)
            self._is_updating = True

    def after_update(self) -> None:
        if self._is_updating:
            rows, sums = self._flat_lists()
            torch._foreach_add_(sums, rows)
            self._is_updating = False

    def drifted(self, tolerance: float) -> list[str]:
        """Return the layers that were changed from outside, and stop following those."""
        self.after_update()
        names = [name for name, watch in self._watches.items() if watch.has_drifted(tolerance)]
        self.follow({name: w.layer for name, w in self._watches.items() if name not in names})
        replaced, self._replaced = self._replaced, []
        return [*replaced, *names]

    def _flat_lists(self) -> tuple[list[Tensor], list[Tensor]]:
        watches = self._watches.values()
        addresses = [each.data_ptr() for watch in watches for each in watch.layer.parameters]
        if addresses != self._addresses:
            for watch in watches:
                watch.trained = list(map(Tensor.to, watch.trained, watch.rows()))
            self._addresses = addresses
            self._lists = _flat([watch for watch in watches if watch.direction is None])
            self._two_sided = [watch for watch in watches if watch.direction is not None]
        if not self._two_sided:
            return self._lists
        rows, sums = _flat(self._two_sided)
        return self._lists[0] + rows, self._lists[1] + sums

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_lists": ([], []), "_addresses": None}


def _flat(watches: Sequence[_Watch]) -> tuple[list[Tensor], list[Tensor]]:
    rows = [each for watch in watches for each in watch.rows()]
    return rows, [each for watch in watches for each in watch.trained]


def _joined(rows: list[Tensor]) -> Tensor:
    return to_cpu_float64(torch.cat([each.reshape(len(each), -1) for each in rows], dim=1))
