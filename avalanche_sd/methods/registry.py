"""Makes methods and extensions from what users pass: a name, a class or an instance."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from avalanche_sd.errors import InputError, abridge, suggest
from avalanche_sd.methods import METHODS, Extension, Method
from avalanche_sd.methods.extensions.flat_minima import FlatMinima
from avalanche_sd.methods.extensions.weight_merging import WeightMerging

#: The shipped extensions that can be added to any method, by the name that configs use.
EXTENSIONS: dict[str, type[Extension]] = {
    "flat-minima": FlatMinima,
    "weight-merging": WeightMerging,
}

MethodChoice = str | Method | type[Method]
ExtensionChoice = str | Extension | type[Extension]
_Made = TypeVar("_Made", Method, Extension)


def make_method(choice: MethodChoice, /, **settings: Any) -> Method:
    """Return the chosen method. ``settings`` take the place of an instance's own."""
    return _make(choice, Method, METHODS, settings)  # type: ignore[type-abstract]


def make_extensions(choices: Sequence[ExtensionChoice]) -> list[Extension]:
    listed = choices if isinstance(choices, list | tuple) else [choices]
    return [_make(choice, Extension, EXTENSIONS, {}) for choice in listed]


def name_of(kind: type[Method]) -> str:
    """Return the name of a shipped method, or else that of the class."""
    return next((name for name, shipped in METHODS.items() if shipped is kind), kind.__name__)


def _make(
    choice: Any, base: type[_Made], shipped: Mapping[str, type[_Made]], settings: dict[str, Any]
) -> _Made:
    word = base.__name__.lower()
    if isinstance(choice, str):
        if choice not in shipped:
            raise InputError(f"unknown {word} {choice!r}. {suggest(choice, shipped)}")
        choice = shipped[choice]
    if isinstance(choice, base):
        own = {key: getattr(choice, key) for key in choice.model_fields_set}
        return type(choice)(**own | settings) if settings else choice
    if not (isinstance(choice, type) and issubclass(choice, base)):
        given = choice if isinstance(choice, type) else type(choice)
        raise InputError(
            f"{given.__name__} is no {word}. Pass one of the names {abridge(shipped)}, or a "
            f"subclass of avalanche_sd.methods.{base.__name__}, such as "
            f"{next(iter(shipped.values())).__name__}."
        )
    if inspect.isabstract(choice):
        raise InputError(
            f"{choice.__name__} does not define {abridge(sorted(choice.__abstractmethods__))}. "
            "Define that, or subclass a method that has it, such as GPMMethod."
        )
    return choice(**settings)
