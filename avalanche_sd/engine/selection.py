"""Which parts of a model the settings ``include``, ``exclude`` and ``hold_norms`` choose."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from torch import nn

from avalanche_sd.engine.layers import Layer, find_layers
from avalanche_sd.engine.layers.norms import norm_tensors
from avalanche_sd.engine.layers.support import check_supported
from avalanche_sd.engine.method import Method
from avalanche_sd.errors import InputError, abridge, suggest
from avalanche_sd.utils.module_tree import every_name, joined, modules_of, names_by_id, owner_of

_REGISTER = "Linear, convolutional and attention layers are; register_layer adds other types."


def included(model: nn.Module, method: Method) -> list[Layer]:
    """Return the layers that ``include`` and ``exclude`` allow to be projected."""
    wanted = None if method.include is None else _matching(model, method.include)
    unwanted = _matching(model, method.exclude)
    return [
        layer
        for layer in find_layers(model).values()
        if (wanted is None or id(layer.weight) in wanted) and id(layer.weight) not in unwanted
    ]


def excluded_names(model: nn.Module, method: Method) -> set[str]:
    matches = _matching(model, method.exclude)
    return {name for key, name in names_by_id(model).items() if key in matches}


def exempt(model: nn.Module, method: Method) -> set[str]:
    """Return the names of the tensors that may change, even if old outputs depend on them."""
    excluded = excluded_names(model, method)
    return excluded if method.hold_norms else excluded | norm_tensors(model).keys()


def check_coverage(model: nn.Module, method: Method) -> None:
    """Raise ``InputError`` if the model cannot be projected, or a pattern does not fit it."""
    check_supported(model)
    layers, modules, names = find_layers(model), modules_of(model), names_by_id(model)

    def kinds(keys: Sequence[int]) -> str:
        owners = dict.fromkeys(owner_of(names[key]) for key in keys)
        return abridge(f"{name or 'the model'} ({type(modules[name]).__name__})" for name in owners)

    if not layers:
        parts = f": {kinds(list(names))}" if names else ""
        raise InputError(f"The model has no layer that can be projected{parts}. {_REGISTER}")
    for setting, patterns in (("include", method.include or ()), ("exclude", method.exclude)):
        for pattern in patterns:
            matches = check_pattern(model, setting, pattern)
            for layer in layers.values():
                if len({id(part) in matches for part in layer.parameters}) > 1:
                    raise InputError(
                        f"{setting}: {pattern!r} matches half of layer {layer.name!r}, whose "
                        "weight and bias are projected together. Name the module."
                    )
            if setting == "include" and not any(id(x.weight) in matches for x in layers.values()):
                raise InputError(
                    f"include: {pattern!r} matches only {kinds([k for k in names if k in matches])}"
                    f", which cannot be projected. {_REGISTER}"
                )
    if not included(model, method):
        raise InputError("include and exclude leave no layer to project. Widen the choice.")
    method.check(list(layers))


def check_pattern(model: nn.Module, setting: str, pattern: str) -> set[int]:
    """Return the ids of the tensors that match, or raise ``InputError`` if there are none."""
    if not (matches := _matching(model, [pattern])):
        choices = dict.fromkeys(filter(None, map(owner_of, names_by_id(model).values())))
        raise InputError(
            f"{setting}: no module with parameters matches {pattern!r}. {suggest(pattern, choices)}"
        )
    return matches


def matching_layers(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    matches = _matching(model, patterns)
    return [name for name, layer in find_layers(model).items() if id(layer.weight) in matches]


def _matching(model: nn.Module, patterns: Sequence[str]) -> set[int]:
    """Return the ids of the tensors that match by their own name or an enclosing module's."""
    return {
        id(tensor)
        for name, tensor in (every_name(model) if patterns else ())
        for prefix in accumulate(name.split("."), joined)
        if any(prefix == pattern or fnmatchcase(prefix, pattern) for pattern in patterns)
    }
