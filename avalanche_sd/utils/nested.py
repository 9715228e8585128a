"""Finds and replaces tensors inside nested tuples, lists and dicts."""

from collections.abc import Callable, Iterator, Mapping
from types import UnionType
from typing import Any

from torch import Tensor

_PLAIN = {bool, int, float, str, type(None)}


def is_plain_list(value: Any) -> bool:
    """Whether this is a list of Python numbers or text. Those can be long, and hold no tensor."""
    return type(value) is list and _PLAIN.issuperset(map(type, value))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple) and not is_plain_list(value):
        for item in value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """``value``, with each tensor in it replaced by ``function`` of that tensor."""
    return map_leaves(function, value, Tensor)


def map_leaves(function: Callable[[Any], Any], value: Any, kind: type | UnionType) -> Any:
    """Apply ``function`` to each instance of ``kind`` in ``value``. Mappings become dicts."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item, kind) for key, item in value.items()}
    if is_plain_list(value):
        return list(value)
    if isinstance(value, list | tuple):
        # Named tuples are built from an iterable with `_make`.
        rebuild = getattr(value, "_make", type(value))
        return rebuild(map_leaves(function, item, kind) for item in value)
    return value


def bytes_in(value: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(value))
