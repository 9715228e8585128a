"""Loads configs as plain dicts, from YAML files, what they extend, and ``key=value`` overrides."""

import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import presets, yaml_text
from avalanche_sd.experiments.config.merging import Document, merge, nest
from avalanche_sd.utils.text import decode_text

#: A file counts as at least this large, which limits how many a config can extend.
_LEAST_BYTES = 500


class Source(NamedTuple):
    """A config file merged with all that it extends, and where its settings come from."""

    document: Document
    #: The part that the user's files set, as opposed to what they inherit from presets.
    written: Document
    #: The preset that it is or last extends, or "" if there is none.
    preset: str


def load(name: str, overrides: Iterable[str] = ()) -> Document:
    """Return the preset or file ``name``, merged with what it extends and with the overrides."""
    document = trace(name).document
    # These two decide which other keys there are, so they apply first, wherever they stand.
    order = {"method.name": 0, "method.extensions": 1}
    settings = sorted(map(parse_override, overrides), key=lambda pair: order.get(pair[0], 2))
    for key, value in settings:
        document = merge(document, nest(key, value))
    return document


def trace(name: str) -> Source:
    """Load the preset or file ``name``, and tell the user's own settings from inherited ones."""
    return _resolve(presets.find_config(name, Path()), (), yaml_text.Budget())


def read(path: Path, budget: yaml_text.Budget | None = None) -> Document:
    """Return the keys and values of one YAML file, without following its ``extends``."""
    try:
        with path.open("rb") as file:
            content = file.read(yaml_text.MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    budget = budget or yaml_text.Budget()
    budget.spend(max(len(content), _LEAST_BYTES), str(path))
    parts = yaml_text.parse(decode_text(content), str(path), budget=budget)
    match [part for part in parts if part is not None]:
        case [dict() as document]:
            return document
    raise InputError(
        f"{path} should hold one set of keys and values, such as 'extends: digits/gpm'."
    )


def flatten(document: Document) -> dict[str, Any]:
    """Return the values of ``document`` by their dotted keys, such as ``train.lr``."""
    flat = {}
    for key, value in document.items():
        if isinstance(value, dict) and value:
            flat.update({f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()})
        else:
            flat[key] = value
    return flat


def parse_override(text: str, many: bool = False) -> tuple[str, Any]:
    """Return the key and the value of ``key=value``.

    With ``many``, the text is ``key=first,second``, and the value is the list of these.
    """
    key, equals, value = text.partition("=")
    names = tuple(name.strip() for name in key.split("."))
    if not equals or not all(names) or not value.strip():
        raise InputError(f"{text!r} should be key=value, such as train.lr=0.1.")
    parts = yaml_text.parse(f"[{value}]" if many else value, reprlib.repr(text), names)
    if not parts:
        raise InputError(f"{reprlib.repr(text)} has no value. Put a value with # in quotes.")
    return ".".join(names), parts[0]


def _resolve(path: Path, children: tuple[Path, ...], budget: yaml_text.Budget) -> Source:
    """Return the config at ``path`` merged with its parents. ``children`` are what extends it."""
    if (place := path.resolve()) in children:
        raise InputError(f"{path} extends itself, directly or not. Break the loop.")
    own = read(path, budget) if path.is_file() else presets.derived_document(path)
    parents = own.pop("extends", None) or []
    document, written, preset = Source({}, {}, "")
    for parent in parents if isinstance(parents, list) else [parents]:
        if isinstance(parent, dict | list):
            raise InputError(f"{path}: extends should be a preset, a file, or a list of these.")
        found = _resolve(presets.find_config(str(parent), path.parent), (*children, place), budget)
        document = merge(document, found.document)
        written, preset = merge(written, found.written), found.preset or preset
    if (folder := path.parent.resolve()).parent != presets.ROOT:
        written = merge(written, own)
    elif (name := f"{folder.name}/{path.stem}") in presets.presets():
        preset = name
    return Source(merge(document, own), written, preset)
