"""Hooks that stay with the model they were put on."""

from collections.abc import Callable
from typing import Any


class LocalHook:
    """A hook that does nothing in copies of its module, such as a distillation teacher."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return None if self._function is None else self._function(*args)

    def __reduce__(self) -> tuple[type["LocalHook"], tuple[()]]:
        return LocalHook, ()
