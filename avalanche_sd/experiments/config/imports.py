"""Users' own classes and functions, named as ``package.module:Name`` or ``file.py:Name``."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from avalanche_sd.errors import InputError


def is_import_path(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r".+[:.][^\W\d]\w*", name))


def short_name(path: str) -> str:
    return re.split(r"[:.]", path)[-1]


def call(
    key: str,
    path: str,
    arguments: Mapping[str, Any],
    kind: type,
    offers: Mapping[str, Any] | None = None,
) -> Any:
    """Call what ``path`` names. Of ``offers`` it gets those that its signature has."""
    factory = _resolve(key, path)
    try:
        taken = inspect.signature(factory).parameters if offers else {}
        made = factory(**{k: v for k, v in (offers or {}).items() if k in taken} | dict(arguments))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{key}: {path} raised {summary(error)}. Mend it, or {key}.arguments."
        ) from error
    if not isinstance(made, kind):
        raise InputError(f"{key}: {path} should give a {kind.__name__}, not {type(made).__name__}.")
    return made


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"


def _resolve(key: str, path: str) -> Callable[..., Any]:
    module, _, name = path.rpartition(":")
    folder, dotted = Path.cwd(), path
    if module.endswith(".py"):
        file = Path(module).expanduser()
        folder, dotted = file.absolute().parent, f"{file.stem}:{name}"
    if str(folder) not in sys.path:  # an installed command does not look there
        sys.path.insert(0, str(folder))
    try:
        return pkgutil.resolve_name(dotted)
    except Exception as error:
        raise InputError(
            f"{key}.name: cannot import {path} ({summary(error)}). Write package.module:Name or "
            "file.py:Name, as seen from the current folder."
        ) from error
