"""Reads and writes YAML, with ``1e-6`` as a number and with short messages for mistakes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from avalanche_sd.errors import InputError


class _Loader(yaml.SafeLoader):
    """A safe loader of our own, so that changing its rules leaves PyYAML's loaders alone."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuse a repeated key, and read every key as text, since a layer may be named ``0``."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """A safe dumper that quotes text which ``_Loader`` would read as a number."""


# PyYAML reads 1e-6 as text, since YAML 1.1 requires a decimal point and a signed exponent.
_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))

# YAML 1.1 reads 010 as octal and 1:30 in base 60. Here the first is ten, and the second is text.
_DECIMAL = re.compile(r"^[-+]?\d[\d_]*$")
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:int", _DECIMAL, list("-+0123456789"))


def _number(loader: _Loader, node: yaml.ScalarNode) -> int | float | str:
    if ":" in node.value:
        return str(node.value)
    if _DECIMAL.match(node.value):
        return int(node.value.replace("_", ""))
    return yaml.SafeLoader.yaml_constructors[node.tag](loader, node)


for _kind in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _number)


def parse(text: str, origin: str) -> list[Any]:
    """Return the YAML documents in ``text``. Error messages call the text ``origin``."""
    try:
        with refusing_deep_nesting(origin):
            documents = list(yaml.load_all(text, _Loader))
        check_nesting(documents, origin)
        return documents
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise InputError(f"{origin} is not valid YAML{where}: {problem}. Correct that.") from error


def dump(document: dict[str, Any]) -> str:
    """Return ``document`` as YAML text, with its keys in their order."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False)


@contextmanager
def refusing_deep_nesting(origin: str) -> Iterator[None]:
    """Turn a ``RecursionError`` in the block into an ``InputError`` that names ``origin``."""
    try:
        yield
    except RecursionError:
        raise InputError(f"{origin} nests too deeply, or contains itself. Flatten it.") from None


def check_nesting(value: Any, origin: str) -> None:
    """Raise ``InputError`` if ``value`` is circular, or too deep for code that recurses on it.

    Aliases and dotted keys can build such values without any recursion in the parser.
    """
    with refusing_deep_nesting(origin):
        _depth(value)


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list | tuple):
        return 0
    items = value.values() if isinstance(value, dict) else value
    # The generator takes a second stack frame for each level, which leaves later code some room.
    return 1 + max((_depth(item) for item in items), default=0)
