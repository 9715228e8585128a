"""Module hooks that are not carried over into copies of a model."""

from collections.abc import Callable
from typing import Any


class LocalHook:
    """Wraps a hook so that it does nothing in a deep copy or pickle of its module.

    A copy, such as a distillation teacher, would otherwise run hooks meant for the original.
    """

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return None if self._function is None else self._function(*args)

    def __reduce__(self) -> tuple[type["LocalHook"], tuple[()]]:
        return LocalHook, ()
