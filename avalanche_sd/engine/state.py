"""All that a projector has learned, and the format in which users store it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import Tensor, nn

from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.method import Memory, Rule
from avalanche_sd.errors import InputError, abridge
from avalanche_sd.maths.linalg import to_cpu_float64
from avalanche_sd.utils.module_tree import names_by_id, tensors_of
from avalanche_sd.utils.nested import map_tensors, tensors_in

FORMAT = 1

#: One task's ``Q - I`` under TRGP: by layer, then by the position of the old task that it scales.
Offsets = dict[str, dict[int, Tensor]]
#: The ``importance`` and ``centre`` of each norm parameter, under the null-space methods.
Anchors = Mapping[str, Mapping[str, Tensor]]


@dataclass(frozen=True)
class State:
    tasks: int = 0
    #: For each projected layer, one memory per group.
    layers: Mapping[str, list[Memory]] = field(default_factory=dict)
    #: Names of the parameters and buffers that are held still.
    held: frozenset[str] = frozenset()
    #: The label of each task, in the order they were remembered.
    labels: tuple[int, ...] = ()
    #: By task label.
    scalings: Mapping[int, Offsets] = field(default_factory=dict)
    anchors: Anchors = field(default_factory=dict)

    def to_dict(self, variant: str) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "method": variant,
            "tasks": self.tasks,
            "layers": map_tensors(Tensor.clone, self.layers),
            "held": sorted(self.held),
            "labels": list(self.labels),
            "scalings": map_tensors(Tensor.clone, self.scalings),
            "anchors": map_tensors(Tensor.clone, self.anchors),
        }

    @classmethod
    def from_dict(cls, stored: Any, variant: str, method: Rule) -> "State":
        if not isinstance(stored, Mapping) or "format" not in stored:
            raise InputError("This is no projector state. Pass what state_dict() returned.")
        if stored["format"] != FORMAT:
            raise InputError(
                f"The state has format {stored['format']!r}, but this release reads format "
                f"{FORMAT}. Upgrade avalanche-sd."
            )
        if stored.get("method") != variant:
            raise InputError(
                f"The state was saved by {stored.get('method')!r}, but this projector is "
                f"{variant!r}. Build it with the same method and decoupling."
            )
        try:
            stored = map_tensors(lambda tensor: to_cpu_float64(tensor).clone(), stored)
            tasks = int(stored["tasks"])
            state = cls(
                tasks,
                stored["layers"],
                frozenset(stored["held"]),
                tuple(map(int, stored.get("labels", range(tasks)))),
                stored.get("scalings", {}),
                stored.get("anchors", {}),
            )
            finite = all(tensor.isfinite().all() for tensor in tensors_in(stored))
            differing = {
                key
                for memory in chain(*state.layers.values())
                for key in memory.keys() ^ method.empty(0).keys()
            }
            intact = finite and state._is_intact(method)
        except (LookupError, TypeError, ValueError, AttributeError):
            intact, differing = False, set()
        if differing == {"ranking"} and not variant.endswith("-sd"):
            raise InputError(
                "Only one of the state and this projector has a softness. Build the projector as "
                "the one that saved the state."
            )
        if not intact:
            raise InputError("The projector state is damaged. Load another copy.")
        return state

    def protected(self, model: nn.Module) -> set[str]:
        """Names of all that is projected or held still."""
        layers = find_layers(model)
        projected = {id(part) for name in self.layers for part in layers[name].parameters}
        return {name for key, name in names_by_id(model).items() if key in projected} | self.held

    def check_fits(self, model: nn.Module) -> None:
        layers = find_layers(model)
        tensors = tensors_of(model)
        named = self.held | self.anchors.keys()
        if missing := sorted((self.layers.keys() - layers.keys()) | (named - tensors.keys())):
            raise InputError(
                f"The projector remembers {abridge(missing)}, which the model lacks. "
                "Use the architecture that it remembered, with all heads grown, and add "
                "adapters before the first remember."
            )
        for name, memories in self.layers.items():
            layer, sizes = layers[name], [len(memory["basis"]) for memory in memories]
            if sizes != [layer.size] * layer.groups:
                raise InputError(
                    f"Layer {name!r} has {layer.size * layer.groups} inputs in {layer.groups} "
                    f"group(s), but the projector remembers {sum(sizes)} in {len(sizes)}. "
                    "Use the architecture that it remembered."
                )
        for name, anchor in self.anchors.items():
            if anchor["centre"].shape != tensors[name].shape:
                raise InputError(
                    f"{name!r} has shape {list(tensors[name].shape)}, but the projector remembers "
                    f"{list(anchor['centre'].shape)}. Use the architecture that it remembered."
                )

    def _is_intact(self, method: Rule) -> bool:
        def kinds(memory: Memory) -> dict[str, type]:
            return {key: type(part) for key, part in memory.items()}

        def shape_of_scaling(layer: str, old: int) -> tuple[int, int, int]:
            ranks = [len(memory["columns"][old]) for memory in self.layers[layer]]
            return len(ranks), max(ranks), max(ranks)

        return (
            len(self.labels) == self.tasks
            and all(
                kinds(memory) == kinds(method.empty(0)) and method.is_intact(memory)
                for memory in chain(*self.layers.values())
            )
            and all(
                offset.shape == shape_of_scaling(layer, old)
                for offsets in self.scalings.values()
                for layer, by_old_task in offsets.items()
                for old, offset in by_old_task.items()
            )
            and all(
                anchor["importance"].shape == anchor["centre"].shape
                for anchor in self.anchors.values()
            )
        )
