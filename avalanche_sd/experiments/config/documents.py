"""Loads configs as plain dicts, from YAML files, what they extend, and ``key=value`` overrides."""

import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import yaml_text
from avalanche_sd.experiments.config.merging import Document, merge, nest
from avalanche_sd.experiments.config.presets import derived_document, find_config
from avalanche_sd.utils.text import byte_size, decode_text

#: The size limit of a config file. A larger file was probably passed by mistake.
MOST_BYTES = 256_000


def load(name: str, overrides: Iterable[str] = ()) -> Document:
    """Return the preset or file ``name``, merged with what it extends and with the overrides."""
    with yaml_text.refusing_deep_nesting(name):
        document = _resolve(find_config(name, Path()), ())
    # These two decide which other keys there are, so they apply first, wherever they stand.
    order = {"method.name": 0, "method.extensions": 1}
    for key, value in sorted(
        map(parse_override, overrides), key=lambda pair: order.get(pair[0], 2)
    ):
        document = merge(document, nest(key, value))
    return document


def read(path: Path) -> Document:
    """Return the keys and values of one YAML file, without following its ``extends``."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is larger than {byte_size(MOST_BYTES)}. Is it a config?")
    parts = [part for part in yaml_text.parse(decode_text(content), str(path)) if part is not None]
    if len(parts) != 1 or not isinstance(parts[0], dict):
        raise InputError(
            f"{path} should hold one set of keys and values, such as 'extends: digits/gpm'."
        )
    return parts[0]


def flatten(document: Document) -> dict[str, Any]:
    """Return the values of ``document`` by their dotted keys, such as ``train.lr``."""
    flat = {}
    for key, value in document.items():
        if isinstance(value, dict) and value:
            flat.update({f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()})
        else:
            flat[key] = value
    return flat


def _resolve(path: Path, children: tuple[Path, ...]) -> Document:
    """Return the config at ``path`` merged with its parents. ``children`` are what extends it."""
    if path.resolve() in children:
        raise InputError(f"{path} extends itself, directly or not. Break the loop.")
    own = derived_document(path) or read(path)
    parents = own.pop("extends", None) or []
    document: Document = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        if isinstance(parent, dict | list):
            raise InputError(f"{path}: extends should be a preset, a file, or a list of these.")
        found = find_config(str(parent), path.parent)
        document = merge(document, _resolve(found, (*children, path.resolve())))
    return merge(document, own)


def parse_override(text: str, many: bool = False) -> tuple[str, Any]:
    """Return the key and the value of ``key=value``.

    With ``many``, the text is ``key=first,second``, and the value is the list of these.
    """
    key, equals, value = text.partition("=")
    names, origin = [name.strip() for name in key.split(".")], reprlib.repr(text)
    if not equals or not all(names) or not value.strip():
        raise InputError(f"{text!r} should be key=value, such as train.lr=0.1.")
    key = ".".join(names)
    parsed = next(iter(yaml_text.parse(f"[{value}]" if many else value, origin)), None)
    yaml_text.check_nesting(nest(key, parsed), origin)
    return key, parsed
