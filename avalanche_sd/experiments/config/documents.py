"""Configs as plain data: YAML files, what they extend, and ``key=value`` overrides."""

import reprlib
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import yaml_text
from avalanche_sd.experiments.config.imports import is_import_path
from avalanche_sd.experiments.config.presets import derived_document, find_config
from avalanche_sd.utils.text import byte_size, decode_text

Document = dict[str, Any]
MOST_FILES = 100


def load(name: str, overrides: Iterable[str] = ()) -> Document:
    """A preset or file, with all that it extends beneath it and the overrides on top."""
    document = _resolve(find_config(name, Path()), (), count())
    for override in overrides:
        document = merge(document, nest(*parse_override(override)))
    return document


def read(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(yaml_text.MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > yaml_text.MOST_BYTES:
        raise InputError(
            f"{path} is larger than {byte_size(yaml_text.MOST_BYTES)}. Is it a config?"
        )
    parts = [part for part in yaml_text.parse(decode_text(content), str(path)) if part is not None]
    if len(parts) != 1 or not isinstance(parts[0], dict):
        raise InputError(
            f"{path} should hold one set of keys and values, such as 'extends: digits/gpm'."
        )
    return parts[0]


def flatten(document: Document) -> dict[str, Any]:
    """The values by dotted key."""
    flat = {}
    for key, value in document.items():
        if isinstance(value, dict) and value:
            flat.update({f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()})
        else:
            flat[key] = value
    return flat


def _resolve(path: Path, children: tuple[Path, ...], files: Iterator[int]) -> Document:
    if path.resolve() in children:
        raise InputError(f"{path} extends itself, directly or not. Break the loop.")
    if next(files) >= MOST_FILES:
        raise InputError(f"{children[0]} extends more than {MOST_FILES} files. Merge some.")
    own = derived_document(path) or read(path)
    parents = own.pop("extends", None) or []
    document: Document = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        found = find_config(str(parent), path.parent)
        document = merge(document, _resolve(found, (*children, path.resolve()), files))
    return merge(document, own)


def merge(below: Document, above: Document) -> Document:
    merged = dict(below)
    for key, value in above.items():
        old = merged.get(key)
        if isinstance(value, dict) and isinstance(old, dict):
            # The settings of one of our parts mean nothing to one of the user's, nor the reverse.
            names = old.get("name"), value.get("name", old.get("name"))
            is_other = names[0] not in (None, names[1]) and any(map(is_import_path, names))
            value = value if is_other else merge(old, value)
        merged[key] = value
    return merged


def nest(key: str, value: Any) -> Document:
    """The document that sets one dotted key."""
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def parse_override(text: str, many: bool = False) -> tuple[str, Any]:
    """The key and the value of ``key=value``; with ``many``, the list in ``key=first,second``."""
    key, equals, value = text.partition("=")
    names, origin = [name.strip() for name in key.split(".")], reprlib.repr(text)
    if not equals or not all(names) or not value.strip():
        raise InputError(f"{text!r} should be key=value, such as train.lr=0.1.")
    if len(names) > yaml_text.MOST_LEVELS:
        raise InputError(f"{origin} nests deeper than {yaml_text.MOST_LEVELS} levels. Flatten it.")
    return ".".join(names), next(
        iter(yaml_text.parse(f"[{value}]" if many else value, origin)), None
    )
