"""YAML as people expect it, within limits that no real config comes near."""

import re
from typing import Any

import yaml

from avalanche_sd.errors import InputError

MOST_BYTES, MOST_VALUES, MOST_LEVELS = 256_000, 10_000, 32


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keys are text, as layers named ``0`` need, and a repeated key is a mistake."""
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
    pass


# PyYAML takes 1e-6 for text, since YAML 1.1 wants a dot and a sign.
_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))


def parse(text: str, origin: str) -> list[Any]:
    """The documents in ``text``."""
    try:
        _check_limits(text, origin)
        return list(yaml.load_all(text, _Loader))
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise InputError(f"{origin} is not valid YAML{where}: {problem}. Correct that.") from error


def dump(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False)


def _check_limits(text: str, origin: str) -> None:
    """Before anything is built. An alias counts as all that it stands for."""
    values = 0
    anchors: dict[str | None, tuple[int, int]] = {}
    #: For each open collection: its anchor, the values before it, and the levels inside it.
    open_now: list[list[Any]] = []
    for event in yaml.parse(text, _Loader):
        levels = 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = MOST_VALUES, 0  # an alias to it from inside has no end
            open_now.append([event.anchor, values, 0])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, inside = open_now.pop()
            anchors[anchor] = _, levels = values - before, inside + 1
        elif isinstance(event, yaml.AliasEvent):
            count, levels = anchors.get(event.anchor, (1, 0))
            values += count
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if open_now:
            open_now[-1][2] = max(open_now[-1][2], levels)
        if len(open_now) + levels > MOST_LEVELS:
            raise InputError(f"{origin} nests deeper than {MOST_LEVELS} levels. Flatten it.")
        if values > MOST_VALUES:
            raise InputError(f"{origin} holds more than {MOST_VALUES:,} values. Shorten it.")
