"""Validated, immutable settings: the base class of methods, extensions and configs."""

import inspect
import reprlib
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import islice
from typing import Annotated, Any, ClassVar, NamedTuple, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from avalanche_sd.errors import InputError, nearest, suggest

_MOST_PROBLEMS = 20


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_patterns(value: Any) -> Any:
    """Read one pattern as a list of one, and an integer as the name of a layer in a Sequential."""
    patterns = [value] if isinstance(value, str | int) else value
    if not isinstance(patterns, list | tuple):
        return value
    return [str(each) if type(each) is int else each for each in patterns]


Real = Annotated[float, BeforeValidator(_refuse_booleans), Field(allow_inf_nan=False)]
Integer = Annotated[int, BeforeValidator(_refuse_booleans)]
Count = Annotated[Integer, Field(ge=1)]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
NonNegative = Annotated[Real, Field(ge=0)]
Positive = Annotated[Real, Field(gt=0)]
Share = Annotated[Real, Field(gt=0, le=1)]
#: One name or wildcard pattern, or several.
Patterns = Annotated[tuple[str, ...], BeforeValidator(_as_patterns)]


class Problem(NamedTuple):
    key: tuple[str, ...]
    complaint: str


class SettingsError(InputError):
    """Some settings are invalid. The message has a line for each key."""

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(
            f"{'.'.join(key)}: {complaint}" if key else complaint
            for key, complaint in self.problems
        )


class Settings(BaseModel):
    """Keyword-only settings that refuse unknown keys and values out of range."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    #: The functions that the manual tells a subclass to override.
    overridable: ClassVar[tuple[str, ...]] = ()

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise SettingsError(
                list(islice(_problems(type(self), error), _MOST_PROBLEMS))
            ) from None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in inspect.get_annotations(cls):
            if any(inspect.isfunction(vars(base).get(name)) for base in cls.__mro__[1:]):
                raise InputError(
                    f"The field {cls.__name__}.{name} would hide the function of that name in its "
                    "base class. Rename the field."
                )
        own = {name for name, value in vars(cls).items() if inspect.isfunction(value)}
        for name in own - {key for base in cls.__mro__[1:] for key in vars(base)}:
            meant = get_close_matches(name, set(cls.overridable) - own, n=1, cutoff=0.85)
            if meant and not name.startswith("_"):  # a misspelt hook would never be called
                raise InputError(
                    f"{cls.__name__}.{name} overrides nothing. Did you mean {meant[0]!r}? If it "
                    "is a helper, start its name with an underscore."
                )

    @field_validator("*", mode="before")
    @classmethod
    def _check_plain_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse ``true`` for a field that a user's class annotates as a mere float or int."""
        kind = cls.model_fields[info.field_name or ""].annotation
        is_number = kind in (float, int, float | None, int | None)
        return _refuse_booleans(value) if is_number else value


def _problems(owner: type[Settings], error: ValidationError) -> Iterator[Problem]:
    # A misspelt key comes first, as it may be why another is missing.
    for detail in sorted(error.errors(), key=lambda detail: detail["type"] == "missing"):
        key = tuple(map(str, detail["loc"]))
        cause = detail.get("ctx", {}).get("error")
        got = f"(got {reprlib.repr(detail['input'])})"
        if isinstance(cause, SettingsError):
            yield from (Problem(key + inner, complaint) for inner, complaint in cause.problems)
        elif isinstance(cause, InputError):
            yield Problem(key, str(cause))
        elif detail["type"] == "extra_forbidden":
            yield Problem(key, f"unknown key. {_nearest_key(owner, key[-1])}")
        elif detail["type"] == "missing":
            yield Problem(key, "is required.")
        elif detail["type"] == "model_type":
            yield Problem(key, f"should be a section of keys and values {got}.")
        else:
            yield Problem(key, f"{cause or detail['msg'].removeprefix('Input ')} {got}.")


def _nearest_key(owner: type[Settings], word: str) -> str:
    """Suggest a key of ``owner`` or of its sections, so that ``epochs`` finds ``train.epochs``."""
    paths = {
        inner: f"{name}.{inner}"
        for name, field in owner.model_fields.items()
        for kind in get_args(field.annotation) or [field.annotation]
        if isinstance(kind, type) and issubclass(kind, Settings)
        for section in (kind, *kind.__subclasses__())
        for inner in section.model_fields
    }
    paths.update({name: name for name in owner.model_fields})
    if match := nearest(word, paths):
        return f"Did you mean {paths[match]!r}?"
    return suggest(word, owner.model_fields)
