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
from avalanche_sd.maths.linalg import to_cpu_float64, upload
from avalanche_sd.maths.precision import exact_products

ROWS = 8
#: Restoring or averaging earlier weights is no drift. So an outside change only counts if it moves
#: the protected outputs this many times further than training has been seen to.
ROLLBACK_FACTOR = 3


class SoftDrift:
    """Follows the first rows of the layers that have soft directions, from their present values."""

    def __init__(
        self, layers: Mapping[str, Layer], constraints: Mapping[str, Sequence[Constraint]]
    ) -> None:
        self._constraints = {
            name: groups[0] for name, groups in constraints.items() if not groups[0].is_hard
        }
        self._layers = {name: layers[name] for name in self._constraints}
        #: The strengths of what is watched, and under a two-sided constraint its output direction.
        self._strengths, self._directions = {}, {}
        for name, each in self._constraints.items():
            self._strengths[name] = each.strengths
            if each.outputs is not None and len(each.pairs):
                strongest = each.pairs.sum(1).argsort(descending=True, stable=True)[:ROWS]
                self._strengths[name] = each.pairs[strongest].mean(0)
                self._directions[name] = each.outputs[: layers[name].outputs, strongest].sum(1)
        #: How many rows of each layer are read.
        self._counts = {
            name: len(self._directions[name])
            if name in self._directions
            else min(ROWS, layer.outputs)
            for name, layer in self._layers.items()
        }
        self._start = {name: to_cpu_float64(_joined(self._rows(name))) for name in self._layers}
        #: The sum of the attached steps, and the furthest that it has moved the protected outputs.
        self._trained = {
            name: list(map(torch.zeros_like, self._rows(name))) for name in self._start
        }
        self._reach = dict.fromkeys(self._start, 0.0)
        #: Flat lists of the rows and of their sums, which hold while no parameter moves in memory.
        self._lists: tuple[list[Tensor], list[Tensor]] = [], []
        self._addresses: list[int] | None = None
        self._is_updating = False
        self._replaced: list[str] = []

    def follow(self, layers: Mapping[str, Layer]) -> None:
        """Go on with these layers. A head that has grown is a new one with the same first rows."""
        self.after_update()
        self._layers = {
            name: layers[name]
            for name, layer in self._layers.items()
            if name in layers and layers[name].size == layer.size
        }
        # A layer that has shrunk was replaced.
        self._replaced += [n for n in self._layers if self._layers[n].outputs < self._counts[n]]
        self._layers = {n: layer for n, layer in self._layers.items() if n not in self._replaced}
        self._addresses = None

    def before_update(self) -> None:
        self.after_update()  # in case the last step ended in an error
        if self._layers:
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
        names = [name for name in self._layers if self._has_drifted(name, tolerance)]
        self.follow({name: layer for name, layer in self._layers.items() if name not in names})
        replaced, self._replaced = self._replaced, []
        return [*replaced, *names]

    def _has_drifted(self, name: str, tolerance: float) -> bool:
        constraint, start = self._constraints[name], self._start[name]
        trained = to_cpu_float64(_joined(self._trained[name]))
        outside = to_cpu_float64(_joined(self._rows(name))) - start - trained
        if not (trained.any() or outside.any()):
            return False
        # The less a direction lets through, the more an outside change shows in it.
        weights = self._strengths[name] / (1.01 - self._strengths[name])
        moved = [float((each @ constraint.basis * weights).norm()) for each in (trained, outside)]
        self._reach[name] = max(self._reach[name], moved[0])
        scale = float(start.norm() * weights.norm()) / start.shape[1] ** 0.5
        return moved[1] > ROLLBACK_FACTOR * self._reach[name] + tolerance * scale

    def _rows(self, name: str) -> list[Tensor]:
        """Return views of the first rows, or else their combination as it is now."""
        rows = _first_rows(self._layers[name], self._counts[name])
        if (direction := self._directions.get(name)) is None:
            return rows
        weight = rows[0]
        self._directions[name] = direction = upload(direction.to(weight.dtype), weight.device)
        with exact_products(weight.device):
            return [(each.reshape(len(each), -1).T @ direction)[None] for each in rows]

    def _flat_lists(self) -> tuple[list[Tensor], list[Tensor]]:
        addresses = [
            each.data_ptr() for layer in self._layers.values() for each in layer.parameters
        ]
        if addresses != self._addresses:
            self._addresses, self._lists = addresses, ([], [])
            for name in self._layers:
                rows = self._rows(name)
                self._trained[name] = list(map(Tensor.to, self._trained[name], rows))
                if name not in self._directions:
                    self._lists[0].extend(rows)
                    self._lists[1].extend(self._trained[name])
        if not self._directions:
            return self._lists
        names = [name for name in self._directions if name in self._layers]
        return (
            [*self._lists[0], *(each for name in names for each in self._rows(name))],
            [*self._lists[1], *(each for name in names for each in self._trained[name])],
        )

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_lists": ([], []), "_addresses": None}


def _first_rows(layer: Layer, count: int) -> list[Tensor]:
    """Return views of the weight's and the bias's first rows."""
    weight, *bias = (parameter.detach() for parameter in layer.parameters)
    weight = weight.T if layer.transposed else weight
    return [each[:count] for each in (weight, *bias)]


def _joined(rows: list[Tensor]) -> Tensor:
    return torch.cat([each.reshape(len(each), -1) for each in rows], dim=1)
