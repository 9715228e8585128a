"""Imports the user's code that a config names, to complete the settings and add its digest.

Validating a config imports nothing, because ``report`` and ``load_run`` validate the configs of
other people's run folders. The commands that train call ``resolve_config`` instead.
"""

from typing import Any

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import imports
from avalanche_sd.experiments.config.method_configs import (
    RESERVED_KEYS,
    ExtensionConfig,
    Imported,
    ProjectionConfig,
    UserSettings,
    extension_sections,
)
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.methods import METHODS, Extension, Method
from avalanche_sd.methods.registry import EXTENSIONS, make_method
from avalanche_sd.utils.settings import Problem, SettingsError

_SECTIONS = ("benchmark", "model", "method")
#: The settings that users' classes inherit and that stored configs may lack, each with the value
#: that those configs mean. Completing a stored config would take an import, so new ones omit them.
_IMPLIED = {"two_sided": False}


def resolve_config(document: dict[str, Any]) -> Config:
    """Return the validated config. A user's class gets all its settings, and a ``code`` digest."""
    section = document.get("method")
    if isinstance(section, dict) and (kind := method_class(section.get("name"))):
        if imports.is_import_path(section["name"]):
            section = _completed(section, kind, ("method",))
        extensions = [
            _completed(
                each,
                _extension_class(each["name"]),
                ("method", "extensions", imports.short_name(each["name"])),
            )
            if isinstance(each, dict) and imports.is_import_path(each.get("name"))
            else each
            for each in extension_sections(section.get("extensions"))
        ]
        document = document | {"method": section | {"extensions": extensions}}
    config = Config(**document)
    sections = {key: _with_digest(key, getattr(config, key)) for key in _SECTIONS}
    plugins = tuple(_with_digest("plugins", plugin) for plugin in config.plugins)
    return config.model_copy(update=sections | {"plugins": plugins})


def method_class(name: object) -> type[Method] | None:
    """Return the projection method that ``name`` stands for, or ``None`` if it is anything else."""
    if not imports.is_import_path(name):
        return METHODS.get(str(name))
    found = imports.resolve("method", str(name))
    if isinstance(found, type) and issubclass(found, Extension):
        raise InputError(f"method.name: {name} is an extension. Write method.extensions={name}.")
    return found if isinstance(found, type) and issubclass(found, Method) else None


def build_method(section: ProjectionConfig, kind: type[Method] | None = None) -> Method:
    """Return the section's method. With ``kind`` as its class, nothing is imported."""
    kind = kind or method_class(section.name)
    if kind is None:
        raise InputError(f"method.name: {section.name} should be a subclass of Method.")
    return make_method(kind, **section.own_settings())


def build_extension(section: ExtensionConfig, kind: type[Extension] | None = None) -> Extension:
    """Return the section's extension. With ``kind`` as its class, nothing is imported."""
    return (kind or _extension_class(section.name))(**section.own_settings())


def _extension_class(name: str) -> type[Extension]:
    if not imports.is_import_path(name):
        return EXTENSIONS[name]
    found = imports.resolve("method.extensions", name)
    if not (isinstance(found, type) and issubclass(found, Extension)):
        raise InputError(
            f"method.extensions: {name} should be a subclass of avalanche_sd.methods.Extension."
        )
    return found


def _completed(
    section: dict[str, Any], kind: type[Method] | type[Extension], key: tuple[str, ...]
) -> dict[str, Any]:
    """Return the section with every field of the class, so that a changed default shows."""
    if taken := sorted(kind.model_fields.keys() & {*RESERVED_KEYS, "arguments"}):
        raise InputError(
            f"{section['name']} has a field {taken[0]!r}, but a config uses that key for itself. "
            "Rename the field."
        )
    shared = (
        RESERVED_KEYS if issubclass(kind, Method) else UserSettings.model_fields.keys() | {"name"}
    )
    own = {name: value for name, value in section.items() if name not in shared}
    try:
        made = make_method(kind, **own) if issubclass(kind, Method) else kind(**own)
        settings = made.model_dump(mode="json")
    except SettingsError as error:
        problems = [Problem(key + inner, complaint) for inner, complaint in error.problems]
        raise SettingsError(problems) from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{section['name']} has a setting that a config cannot hold ({imports.summary(error)})."
            " Use numbers, text, lists and dicts."
        ) from error
    code = _digest(".".join(key[:2]), section["name"], section.get("code"))
    implied = [
        name
        for name, value in _IMPLIED.items()
        if name in settings and settings[name] == value == kind.model_fields[name].default
    ]
    completed = section | settings | {"code": code}
    return {name: value for name, value in completed.items() if name not in implied}


def _with_digest(key: str, section: Any) -> Any:
    """Return the section of a user's model, benchmark, strategy or plugin with its ``code``."""
    if not isinstance(section, Imported) or imports.is_library(key, section.name):
        return section
    return section.model_copy(update={"code": _digest(key, section.name, section.code)})


def _digest(key: str, path: str, stored: str | None) -> str:
    code = imports.code_digest(key, path)
    if stored not in (None, code):  # the config is the run.yaml of an earlier run
        raise InputError(
            f"The code of {path} has been edited since this config was written. Undo "
            "the edit to repeat that run, or copy the config without its key 'code'."
        )
    return code
