"""Reads and writes YAML 1.2 through the safe mode of ruamel.yaml, within a limit on size."""

import io
import re
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver

from avalanche_sd.errors import InputError
from avalanche_sd.utils.text import byte_size

#: The size limit of a config, with each alias and each file that it extends written out.
MOST_BYTES = 256_000
MOST_LEVELS = 100
#: These keys hold names of layers. In nested Sequentials, ``1.10`` is not the layer ``1.1``.
_LAYER_KEYS = {"method.include", "method.exclude", "method.adapt", "classifier.head"}
_TAG = "tag:yaml.org,2002:"


class Budget:
    """The bytes that a config may still take up."""

    def __init__(self) -> None:
        self._left = MOST_BYTES

    def spend(self, size: int, origin: str) -> None:
        self._left -= size
        if self._left < 0:
            raise InputError(
                f"{origin} makes the config larger than {byte_size(MOST_BYTES)}, with its aliases "
                "and all that it extends written out. Shorten it, or check that it is a config."
            )


class _Resolver(VersionedResolver):
    """Keeps the meaning of the few unquoted words that stored configs may use differently."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and implicit[0]:
            if re.fullmatch("[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF", value):
                value = "true"  # only its type counts here; as text, "no" would pass for true
            elif re.fullmatch(r"[-+]?(0o.*|\.?_.*|\d[\d.]*_[\d_.]*[eE].*)|[-+]\.[\d_]+", value):
                value = "text"  # such as the name 10_1e-3
        return super().resolve(kind, value, implicit)


class _Representer(SafeRepresenter):
    """Writes ``1.0e-05`` for ``1e-05``, which other tools' YAML 1.1 would read as text."""


_Representer.add_representer(
    float,
    lambda self, x: self.represent_scalar(f"{_TAG}float", re.sub(r"^(-?\d)e", r"\1.0e", repr(x))),
)


def parse(
    text: str, origin: str, key: tuple[str, ...] = (), budget: Budget | None = None
) -> list[Any]:
    """Return the YAML documents in ``text``, which is the value of ``key`` or else a whole file.

    Error messages call the text ``origin``.
    """
    yaml = _yaml()
    try:
        roots = list(yaml.compose_all(text))
        for root in roots:
            _prepare(root, key, origin, budget or Budget())
        return [yaml.constructor.construct_document(root) for root in roots]
    except InputError:
        raise
    except RecursionError:
        raise _too_deep(origin) from None
    except Exception as error:  # a tag that does not fit its value can raise nearly anything
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = str(getattr(error, "problem", None) or error).partition("\n")[0][:200]
        raise InputError(f"{origin} is not valid YAML{where}: {problem}. Correct that.") from error


def dump(document: dict[str, Any]) -> str:
    """Return ``document`` as YAML text, with its keys in their order."""
    _yaml().dump(document, text := io.StringIO())
    return text.getvalue()


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Representer = _Resolver, _Representer
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml


def _prepare(root: Node, key: tuple[str, ...], origin: str, budget: Budget) -> None:
    """Charge each alias to the budget before it is expanded, and mark keys and layers as text."""
    stack, seen = [(root, key, len(key))], set()
    while stack:
        node, key, depth = stack.pop()
        if depth > MOST_LEVELS:
            raise _too_deep(origin)
        if node in seen:
            budget.spend(1 + len(node.value), origin)
        seen.add(node)
        if isinstance(node, MappingNode):
            names = set()
            for name, value in node.value:
                if not isinstance(name, ScalarNode) or name.value in names:
                    problem = "each key should be a single name, and appear once"
                    raise MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
                names.add(name.value)
                if name.tag != f"{_TAG}merge":
                    name.tag = f"{_TAG}str"
                stack += [(name, key, depth + 1), (value, (*key, name.value), depth + 1)]
        elif not isinstance(node, ScalarNode):
            stack += [(item, key, depth + 1) for item in node.value]
        elif ".".join(key[:3]) in _LAYER_KEYS and node.tag in (f"{_TAG}int", f"{_TAG}float"):
            node.tag = f"{_TAG}str"


def _too_deep(origin: str) -> InputError:
    return InputError(
        f"{origin} nests too deeply, or contains itself. Use at most {MOST_LEVELS} levels."
    )
