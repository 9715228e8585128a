"""A config's ``method`` section: a projection method, a baseline, or a strategy of the user's."""

import json
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, create_model

from avalanche_sd.experiments.config.imports import short_name
from avalanche_sd.methods import METHODS
from avalanche_sd.methods.decoupling import SpaceDecoupling
from avalanche_sd.utils.settings import Count, NonNegative, Positive, Real, Settings


def _plain(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(arguments, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("should hold only text, finite numbers, lists and sections") from None
    try:
        TypeAdapter(Any).dump_json({"arguments": arguments})
    except ValueError:  # pydantic gives up at fewer levels than Python does
        raise ValueError("nests too deeply to be saved, or is not valid Unicode") from None
    return arguments


class Imported(Settings):
    """Something of the user's: its import path, and the keywords that it is called with."""

    name: str
    arguments: Annotated[dict[str, Any], AfterValidator(_plain)] = Field(default_factory=dict)


class MethodConfig(Settings):
    name: str

    #: ``None`` where that is unknown.
    stores_old_data: ClassVar[bool | None] = False

    @property
    def variant(self) -> str:
        return f"{self.name}-sd" if getattr(self, "decoupling", None) else self.name


class ImportedMethod(Imported, MethodConfig):
    stores_old_data: ClassVar[bool | None] = None

    @property
    def variant(self) -> str:
        return short_name(self.name)


class EWCConfig(MethodConfig):
    ewc_lambda: NonNegative = 10.0


class MASConfig(MethodConfig):
    lambda_reg: NonNegative = 0.03
    alpha: Annotated[Real, Field(ge=0, le=1)] = 0.5


class SIConfig(MethodConfig):
    si_lambda: NonNegative = 10.0
    eps: Positive = 1e-7


class LwFConfig(MethodConfig):
    alpha: NonNegative = 1.0
    temperature: Positive = 2.0


class Rehearsing(MethodConfig):
    stores_old_data: ClassVar[bool | None] = True


class ReplayConfig(Rehearsing):
    mem_size: Count = 1000


class AGEMConfig(Rehearsing):
    patterns_per_experience: Count = 100
    sample_size: Count = 256


class GEMConfig(Rehearsing):
    patterns_per_experience: Count = 100
    memory_strength: NonNegative = 0.5


BASELINES: dict[str, type[MethodConfig]] = {
    "naive": MethodConfig,
    "ewc": EWCConfig,
    "mas": MASConfig,
    "si": SIConfig,
    "lwf": LwFConfig,
    "replay": ReplayConfig,
    "agem": AGEMConfig,
    "gem": GEMConfig,
    "cumulative": Rehearsing,
}


def _switch(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class ProjectionConfig(MethodConfig):
    decoupling: Annotated[SpaceDecoupling | None, BeforeValidator(_switch)] = None


@cache
def _with_settings_of(method: type[Settings]) -> type[Settings]:
    """A method's fields are its keys, so a new method needs nothing here."""
    return create_model(f"{method.__name__}Config", __base__=(method, ProjectionConfig))


def method_configs() -> dict[str, type[Settings]]:
    return {name: _with_settings_of(method) for name, method in METHODS.items()} | BASELINES
