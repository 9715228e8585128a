"""The setting ``threshold``: one share of energy for all layers, or one for each."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter

from avalanche_sd.errors import InputError, suggest
from avalanche_sd.utils.settings import Share

DEFAULT = 0.97

_ONE = TypeAdapter(Share)
_BY_LAYER = TypeAdapter(dict[str, Share])


def _validate(value: Any) -> Any:
    # Choosing the branch here gives one complaint, where a union would give two.
    if isinstance(value, list | tuple):
        raise ValueError("should be a number, or map layer names to numbers")
    return (_BY_LAYER if isinstance(value, Mapping) else _ONE).validate_python(value)


#: One share for all layers, or shares by module name or wildcard pattern.
Threshold = Annotated[float | dict[str, float], BeforeValidator(_validate)]


def threshold_of(threshold: Threshold, layer: str) -> float:
    """Return the layer's own entry, or else that of the longest pattern that matches it."""
    if not isinstance(threshold, dict):
        return threshold
    if layer in threshold:
        return threshold[layer]
    matches = [pattern for pattern in threshold if fnmatchcase(layer, pattern)]
    return threshold[max(matches, key=len)] if matches else DEFAULT


def check_patterns(threshold: Threshold, layers: Sequence[str]) -> None:
    for pattern in threshold if isinstance(threshold, dict) else ():
        if not any(layer == pattern or fnmatchcase(layer, pattern) for layer in layers):
            raise InputError(f"threshold: no layer matches {pattern!r}. {suggest(pattern, layers)}")
