"""Tells users how each part of their model is treated: as a table, and in warnings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from tabulate import tabulate
from torch import nn

from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.layers.adapters import adapters_in, fresh_adapters_in
from avalanche_sd.engine.layers.norms import norm_tensors
from avalanche_sd.engine.method import Method
from avalanche_sd.engine.selection import exempt, included
from avalanche_sd.engine.state import State
from avalanche_sd.errors import abridge, remedy
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.utils.module_tree import names_by_id, tensors_of
from avalanche_sd.utils.nested import tensors_in
from avalanche_sd.utils.text import byte_size

PROJECTED, FROZEN, UNPROTECTED, FREE = "projected", "frozen", "not protected", "free"


def dimensions(
    state: State, constraints: Mapping[str, Sequence[Constraint]]
) -> dict[str, dict[str, float]]:
    """Return the sizes of each layer's spaces, as the mean over its groups."""
    report = {}
    for name, memories in state.layers.items():
        groups = [
            {
                "S": memory["basis"].shape[1],
                **constraint.spaces,
                "free": 1 - constraint.basis.shape[1] / len(constraint.basis),
            }
            for memory, constraint in zip(memories, constraints[name], strict=True)
        ]
        report[name] = {key: fmean(group[key] for group in groups) for key in groups[0]}
    return report


@dataclass(frozen=True)
class Overview:
    """Describes what a projector with this state does to each tensor of the model."""

    model: nn.Module
    method: Method
    state: State
    constraints: Mapping[str, Sequence[Constraint]]
    #: What extensions say that they do to unprotected parameters, by parameter name.
    extension_treatments: Mapping[str, str]

    def treatments(self) -> dict[str, str]:
        """Return the treatment of each parameter and buffer, by name."""
        unprotected, used = exempt(self.model, self.method), self.state.protected(self.model)

        def treatment(name: str) -> str:
            if name in self.extension_treatments and name in unprotected:
                return self.extension_treatments[name]
            if name not in used:
                return FREE
            if name in unprotected:
                return UNPROTECTED
            return FROZEN if name in self.state.held else PROJECTED

        return {name: treatment(name) for name in tensors_of(self.model)}

    def table(self) -> str:
        names, layers = names_by_id(self.model), find_layers(self.model)
        by_weight = {names[id(layers[name].weight)]: name for name in self.constraints}
        tensors, full, rows = tensors_of(self.model), self._full(), []
        for name, treatment in self.treatments().items():
            row = [name, " × ".join(map(str, tensors[name].shape)), treatment]
            if name in by_weight:
                layer, groups = layers[by_weight[name]], self.constraints[by_weight[name]]
                used = round(fmean(constraint.basis.shape[1] for constraint in groups), 1)
                memory = byte_size(self._bytes(self.state.layers[layer.name], groups))
                row += [f"{used:g}", f"{layer.size - used:g}", memory]
                if layer.name in full:
                    row[2] += ", full"
            rows.append(row + [""] * (6 - len(row)))
        table = tabulate(
            rows,
            ["Parameter or buffer", "Shape", "Treatment", "Used", "Free", "Memory"],
            colalign=["left"] * 3 + ["right"] * 3,
            disable_numparse=True,
        )
        kept = [self.state.layers, self.state.stored]
        total = self._bytes(kept, [each for group in self.constraints.values() for each in group])
        notes = [
            f"Tasks remembered: {self.state.tasks}. Memory held on the CPU: {byte_size(total)}.",
            "Used and free count a layer's input directions, as the mean over its groups.",
        ]
        if any(adapters_in(layers)):
            notes.append(
                "A lora_B has only as many directions as the adapter's rank, so it fills as soon "
                "as a trained adapter is remembered. Its lora_A can still learn."
            )
        return "\n".join([table, "", *notes])

    def concerns(self) -> Iterator[str]:
        """Yield a warning for each treatment that the user may not expect."""
        tensors, norms = tensors_of(self.model), norm_tensors(self.model)
        treatments = self.treatments()

        def treated(treatment: str, *, norms_too: bool = True) -> list[str]:
            return [
                name
                for name, given in treatments.items()
                if given == treatment and (norms_too or name not in norms)
            ]

        listed = remedy(python=" projector.report() lists all.", command="")
        held = [name for name in treated(FROZEN, norms_too=False) if tensors[name].requires_grad]
        left_out = self._left_out() if held else set()
        if held := [name for name in held if id(tensors[name]) not in left_out]:
            yield (
                f"{abridge(held)} will not learn: remembered outputs depend on them, and they are "
                "not projected, so they are frozen. Call requires_grad_(False) on them to "
                f"confirm that.{listed}"
            )
        # Unprotected norm layers are no surprise where they are the method's default.
        holds_norms_by_default = type(self.method).model_fields["hold_norms"].default
        if unprotected := treated(UNPROTECTED, norms_too=holds_norms_by_default):
            yield (
                f"{abridge(unprotected)} are not protected, as exclude or hold_norms asks, so "
                f"remembered outputs change when they do.{listed}"
            )
        if full := [name or "the model" for name in self._full()]:
            yield (
                f"These layers are full and can no longer learn: {abridge(full)}. All their input "
                "directions are protected. Protect fewer, as by a lower threshold, or widen them."
            )

    def _left_out(self) -> set[int]:
        """Return the ids of the parameters that ``include`` omits, or that have yet to train."""
        chosen = {layer.name for layer in included(self.model, self.method)}
        layers = find_layers(self.model)
        others = [layer for name, layer in layers.items() if name not in chosen]
        others += [layer for adapter in fresh_adapters_in(layers) for layer in adapter]
        return {id(part) for layer in others for part in layer.parameters}

    def _full(self) -> list[str]:
        return [name for name, groups in self.constraints.items() if all(c.is_full for c in groups)]

    @staticmethod
    def _bytes(kept: object, constraints: Sequence[Constraint]) -> int:
        tensors = tensors_in(
            [kept, [(each.basis, each.outputs, each.pair_strengths) for each in constraints]]
        )
        storages = (tensor.untyped_storage() for tensor in tensors)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
