"""A config's ``method`` section: a projection method, a baseline, or a strategy of the user's."""

import json
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializeAsAny,
    create_model,
)

from avalanche_sd.errors import InputError, suggest
from avalanche_sd.experiments.config.imports import is_import_path, short_name
from avalanche_sd.maths.bases import MIN_COSINE
from avalanche_sd.methods import METHODS
from avalanche_sd.methods.decoupling import SpaceDecoupling
from avalanche_sd.methods.registry import EXTENSIONS
from avalanche_sd.utils.settings import (
    Count,
    NonNegative,
    Positive,
    Problem,
    Real,
    Settings,
    SettingsError,
)
from avalanche_sd.utils.variant import Variant


def _plain(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError):
        raise ValueError("should hold only text, finite numbers, lists and sections") from None
    return arguments


class Imported(Settings):
    """A class or function of the user's: its import path, and the keywords to call it with."""

    name: str
    #: The keywords to call it with.
    arguments: Annotated[dict[str, Any], AfterValidator(_plain)] = Field(default_factory=dict)
    #: A digest of its source files, which the run fills in. Edited code is another experiment.
    code: str | None = None


class MethodConfig(Settings):
    #: ``gpm``, ``sgp``, ``trgp``, ``adam-nscl``, ``adns``, ``inflora``, a baseline, ``frozen``,
    #: ``first-task`` or an import path.
    name: str

    #: Whether the method keeps examples of earlier tasks, or ``None`` if that is unknown.
    stores_old_data: ClassVar[bool | None] = False

    @property
    def variant(self) -> str:
        """The name that results and tables give the method, such as ``gpm-sd``."""
        return short_name(self.name)


class ImportedMethod(Imported, MethodConfig):
    """A whole strategy of the user's."""

    stores_old_data: ClassVar[bool | None] = None


class EWCConfig(MethodConfig):
    ewc_lambda: NonNegative = 10.0  #: The weight of the penalty.


class MASConfig(MethodConfig):
    lambda_reg: NonNegative = 0.03  #: The weight of the penalty.
    alpha: Annotated[Real, Field(ge=0, le=1)] = 0.5  #: The share of old importances to keep.


class SIConfig(MethodConfig):
    si_lambda: NonNegative = 10.0  #: The weight of the penalty.
    eps: Positive = 1e-7  #: The damping in the importances' denominator.


class LwFSettings(Settings):
    alpha: NonNegative = 1.0  #: The weight of the distillation.
    temperature: Positive = 2.0  #: The temperature of its softmax.


class LwFConfig(LwFSettings, MethodConfig):
    pass


class Rehearsing(MethodConfig):
    stores_old_data: ClassVar[bool | None] = True


class ReplayConfig(Rehearsing):
    mem_size: Count = 1000  #: The examples to keep in all.


class AGEMConfig(Rehearsing):
    patterns_per_experience: Count = 100  #: The examples to keep of each task.
    sample_size: Count = 256  #: The examples in each reference gradient.


class GEMConfig(Rehearsing):
    patterns_per_experience: Count = 100  #: The examples to keep of each task.
    memory_strength: NonNegative = 0.5  #: The margin in favour of backward transfer.


class DERConfig(Rehearsing):
    mem_size: Count = 1000  #: The examples to keep in all, with their logits.
    alpha: NonNegative = 0.1  #: The weight of the loss on those logits.
    beta: NonNegative = 0.5  #: The weight of the loss on their labels.


BASELINES: dict[str, type[MethodConfig]] = {
    "naive": MethodConfig,
    "ewc": EWCConfig,
    "mas": MASConfig,
    "si": SIConfig,
    "lwf": LwFConfig,
    "replay": ReplayConfig,
    "agem": AGEMConfig,
    "gem": GEMConfig,
    "der": DERConfig,
    "icarl": ReplayConfig,
    "cumulative": Rehearsing,
}

#: The controls of class-incremental learning: Naive that trains on no task, or on the first only.
CONTROLS: dict[str, type[MethodConfig]] = {"frozen": MethodConfig, "first-task": MethodConfig}


class _ClassSection(Settings):
    """A section that names a method's or an extension's class, and holds that class's fields."""

    name: str

    def own_settings(self) -> dict[str, Any]:
        """Return the keywords that the class is called with."""
        return {key: value for key, value in self if key not in RESERVED_KEYS}


class UserSettings(Settings):
    """The keys of a user's class. Checking them needs the class, so ``resolve_config`` does it."""

    model_config = ConfigDict(extra="allow")

    #: A digest of the class's source files, so that edited code counts as another experiment.
    code: str | None = None


class ExtensionConfig(_ClassSection):
    pass


class UserExtensionConfig(UserSettings, ExtensionConfig):
    model_config = ConfigDict(extra="allow")


def extension_sections(extensions: Any) -> list[Any]:
    """Return ``method.extensions`` as a list of sections.

    It also accepts a single section, a bare name for a section, and names separated by commas.
    """
    if isinstance(extensions, str):
        extensions = [name.strip() for name in extensions.split(",")]
    if not isinstance(extensions, list | tuple):
        extensions = [] if extensions is None else [extensions]
    return [{"name": each} if isinstance(each, str) else each for each in extensions]


def _extension_configs(extensions: Any) -> list[Settings]:
    kinds = {name: _with_fields_of(kind, ExtensionConfig) for name, kind in EXTENSIONS.items()}
    configs = []
    for section in extension_sections(extensions):
        if not isinstance(section, dict):
            raise ValueError("should list names, or sections that each have a name")
        name = str(section.get("name", ""))
        if name not in kinds and not is_import_path(name):
            raise InputError(f"unknown extension {name[:80]!r}. {suggest(name, kinds)}")
        try:
            configs.append(kinds.get(name, UserExtensionConfig)(**section))
        except SettingsError as error:
            problems = [Problem((name, *key), complaint) for key, complaint in error.problems]
            raise SettingsError(problems) from None
    return configs


def as_section(value: Any) -> Any:
    """Read ``true`` as a section with all its defaults, and ``false`` as no section."""
    return ({} if value else None) if isinstance(value, bool) else value


def with_first_tolerance(method: Any) -> Any:
    """Return a ``method`` section as version 1 meant it, with 0.999 as the default tolerance."""
    own = as_section(method.get("decoupling")) if isinstance(method, dict) else None
    if not isinstance(own, dict):
        return method
    return method | {"decoupling": {"min_cosine": MIN_COSINE} | own}


class ProjectionConfig(MethodConfig, _ClassSection):
    #: ``true`` or a section of settings turns Space Decoupling on.
    decoupling: Annotated[SpaceDecoupling | None, BeforeValidator(as_section)] = None
    #: One extension or a list, each a name, an import path or a section with a ``name``.
    extensions: Annotated[
        tuple[SerializeAsAny[ExtensionConfig], ...], BeforeValidator(_extension_configs)
    ] = ()
    #: Adds the distillation of the baseline ``lwf``, with its keys ``alpha`` and ``temperature``.
    lwf: Annotated[LwFSettings | None, BeforeValidator(as_section)] = None

    @property
    def variant(self) -> str:
        return str(Variant(short_name(self.name), self.decoupling is not None))


class UserMethodConfig(UserSettings, ProjectionConfig):
    model_config = ConfigDict(extra="allow")


#: The keys of a ``method`` section that are not fields of the method's class.
RESERVED_KEYS = frozenset(UserMethodConfig.model_fields)


def imported_method_config(**section: Any) -> MethodConfig:
    """Validate a section whose name is an import path, without importing it.

    ``resolve_config`` gives a projection method the key ``code``. A whole strategy has that
    only beside ``arguments``.
    """
    is_method = "code" in section and "arguments" not in section
    return UserMethodConfig(**section) if is_method else ImportedMethod(**section)


@cache
def _with_fields_of(kind: type[Settings], section: type[Settings]) -> type[Settings]:
    """Return a section whose further keys are the fields of a method or an extension."""
    return create_model(f"{kind.__name__}Config", __base__=(kind, section))


@cache
def method_configs() -> dict[str, type[Settings]]:
    """Return the section's class for each shipped method and baseline."""
    ours = {name: _with_fields_of(method, ProjectionConfig) for name, method in METHODS.items()}
    return ours | BASELINES | CONTROLS
