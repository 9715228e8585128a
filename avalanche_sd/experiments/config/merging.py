"""Merges configs: a file over what it extends, and ``key=value`` overrides over both."""

import inspect
from typing import Any

from avalanche_sd.experiments.config.imports import is_import_path, short_name
from avalanche_sd.experiments.config.method_configs import BASELINES, extension_sections
from avalanche_sd.experiments.config.schema import TASK_NORM_MODELS
from avalanche_sd.experiments.config.user_methods import method_class

#: A config, or a part of one, as nested dicts that have not been validated yet.
Document = dict[str, Any]


def merge(below: Document, above: Document, path: tuple[str, ...] = ()) -> Document:
    """Return both documents merged section by section. Where both set a key, ``above`` wins."""
    merged = dict(below)
    for key, value in above.items():
        old, inside = merged.get(key), (*path, key)
        if inside == ("method", "extensions") and isinstance(value, dict) and "name" not in value:
            value = _with_extension_settings(old, value)
        elif isinstance(value, dict) and isinstance(old, dict):
            value = merge(_inherited(old, value, inside), value, inside)
        merged[key] = value
    return merged


def nest(key: str, value: Any) -> Document:
    """Return the document that sets only the dotted ``key`` to ``value``."""
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def _inherited(old: Document, new: Document, path: tuple[str, ...]) -> Document:
    """Return the keys of a section that still apply after ``new`` has perhaps changed its name.

    A user's model or strategy shares no settings with a shipped one. A projection method keeps
    those that its class has too, unless the user's class gives them a default of its own.
    """
    names = old.get("name"), new.get("name", old.get("name"))
    if path == ("model",) and names[1] not in (names[0], *TASK_NORM_MODELS):
        old = {key: value for key, value in old.items() if key != "batch_statistics"}
    if names[0] in (None, names[1]) or not any(map(is_import_path, names)):
        return old
    kind = (
        method_class(names[1]) if path == ("method",) and str(names[0]) not in BASELINES else None
    )
    if kind is None:
        return {}
    users = [each for each in kind.__mro__ if not each.__module__.startswith("avalanche_sd.")]
    redeclared = {name for each in users for name in inspect.get_annotations(each)}
    kept = {*kind.model_fields, "decoupling", "extensions", "lwf"} - redeclared
    return {key: value for key, value in old.items() if key in kept}


def extension_names(extensions: Any) -> list[str]:
    """Return the names by which dotted keys address the entries of ``method.extensions``."""
    sections = extension_sections(extensions)
    return [
        short_name(str(each.get("name"))) if isinstance(each, dict) else "" for each in sections
    ]


def _with_extension_settings(extensions: Any, settings: Document) -> list[Any]:
    """Apply keys of the form ``method.extensions.<name>.<key>``, adding the extension if needed."""
    sections = extension_sections(extensions)
    places = {name: place for place, name in enumerate(extension_names(sections))}
    for name, own in settings.items():
        if (place := places.get(name, len(sections))) == len(sections):
            sections.append({"name": name})
        if isinstance(own, dict):
            sections[place] = merge(sections[place], own)
        elif own not in (None, True):  # false removes the extension; validation refuses the rest
            sections[place] = own if own is False else [own]
    return [each for each in sections if each is not False]
