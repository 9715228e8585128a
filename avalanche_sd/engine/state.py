"""All that a projector has learned, and the format in which users store it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import Tensor, nn

from avalanche_sd.engine.checks import in_float64, is_well_formed
from avalanche_sd.engine.layers import Layer, add_callers, find_layers
from avalanche_sd.engine.method import Memory, Rule
from avalanche_sd.errors import InputError, abridge
from avalanche_sd.utils.module_tree import names_by_id, tensors_of
from avalanche_sd.utils.nested import map_tensors, tensors_in

FORMAT = 1
#: Every other key of a stored state belongs to an extension.
OWN_KEYS = ("format", "method", "tasks", "layers", "held", "labels", "callers")
#: Format 1 has the keys of TRGP's scaling and of the EWC penalty even when they are empty.
_ALWAYS_WRITTEN = ("scalings", "anchors")


@dataclass(frozen=True)
class State:
    #: The number of tasks that have been remembered.
    tasks: int = 0
    #: For each projected layer, one memory for each of its groups.
    layers: Mapping[str, list[Memory]] = field(default_factory=dict)
    #: The names of the parameters and buffers that are frozen, because they cannot be projected.
    held: frozenset[str] = frozenset()
    #: The label of each task, in the order in which they were remembered.
    labels: tuple[int, ...] = ()
    #: What each extension stores, by its state key.
    stored: Mapping[str, Mapping[Any, Any]] = field(default_factory=dict)
    #: By layer, the names of other modules that apply its weight without calling its module.
    callers: Mapping[str, list[str]] = field(default_factory=dict)

    def to_dict(self, name: str) -> dict[str, Any]:
        """Return a copy in the stored format. ``name`` identifies the method that made it."""
        return {
            "format": FORMAT,
            "method": name,
            "tasks": self.tasks,
            "layers": map_tensors(Tensor.clone, self.layers),
            "held": sorted(self.held),
            "labels": list(self.labels),
            **({"callers": map_tensors(Tensor.clone, self.callers)} if self.callers else {}),
            **{key: {} for key in _ALWAYS_WRITTEN},
            **map_tensors(Tensor.clone, self.stored),
        }

    @classmethod
    def from_dict(cls, saved: Any, name: str, rule: Rule, extensions: Collection[str]) -> "State":
        """Read what ``to_dict`` returned, for a projector with this rule and these extensions."""
        if not isinstance(saved, Mapping) or "format" not in saved:
            raise InputError("This is no projector state. Pass what state_dict() returned.")
        if saved["format"] != FORMAT:
            raise InputError(
                f"The state has format {saved['format']!r}, but this release reads format "
                f"{FORMAT}. Upgrade avalanche-sd."
            )
        if saved.get("method") != name:
            raise InputError(
                f"The state was saved by {saved.get('method')!r}, but this projector is "
                f"{name!r}. Build it with the same method and decoupling."
            )
        with reading_state():
            saved = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), saved)
            others = {key: saved[key] for key in saved if key not in OWN_KEYS}
            if unclaimed := [
                key
                for key, entry in others.items()
                if key not in extensions and isinstance(entry, dict) and entry
            ]:
                raise InputError(
                    f"The state was saved with the extension {abridge(unclaimed)}, which this "
                    "projector lacks. Build it with the same extensions."
                )
            tasks = int(saved["tasks"])
            state = cls(
                tasks,
                in_float64(saved["layers"]),
                frozenset(saved["held"]),
                tuple(map(int, saved.get("labels", range(tasks)))),
                {key: dict(others.get(key, {})) for key in extensions},
                {name: list(map(str, each)) for name, each in saved.get("callers", {}).items()},
            )
            if not (
                len(state.labels) == tasks
                and all(tensor.isfinite().all() for tensor in tensors_in(saved))
                and all(is_well_formed(memory, rule) for memory in chain(*state.layers.values()))
            ):
                raise damaged()
        return state

    def layers_of(self, model: nn.Module) -> dict[str, Layer]:
        """Return the model's layers, each with all the callers that are known."""
        return add_callers(find_layers(model), model, self.callers)

    def protected(self, model: nn.Module) -> set[str]:
        """Return the names of all parameters and buffers that the remembered tasks use."""
        layers = find_layers(model)
        projected = {id(each) for name in self.layers for each in layers[name].parameters}
        return {name for key, name in names_by_id(model).items() if key in projected} | self.held

    def check_fits(self, model: nn.Module) -> None:
        layers, tensors = find_layers(model), tensors_of(model)
        if missing := sorted((self.layers.keys() - layers.keys()) | (self.held - tensors.keys())):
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


@contextmanager
def reading_state() -> Iterator[None]:
    """Report the errors that a malformed state causes as damage."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged() from error


def damaged() -> InputError:
    return InputError("The projector state is damaged. Load another copy.")
