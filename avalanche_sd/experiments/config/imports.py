"""Users' own classes and functions, named as ``package.module:Name`` or ``file.py:Name``."""

import hashlib
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Mapping
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import source_files


def is_import_path(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r".+[:.][^\W\d]\w*", name))


def short_name(path: str) -> str:
    """Return the name of the class or function alone."""
    return re.split(r"[:.]", path)[-1]


def call(
    key: str,
    path: str,
    arguments: Mapping[str, Any],
    kind: type,
    offers: Mapping[str, Any] | None = None,
) -> Any:
    """Call what ``path`` names with ``arguments``, and check that the result is a ``kind``.

    ``offers`` are further keywords, which are passed only if its signature has them.
    """
    factory = resolve(key, path)
    try:
        taken = inspect.signature(factory).parameters if offers else {}
        made = factory(**{k: v for k, v in (offers or {}).items() if k in taken} | dict(arguments))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{key}: {path} raised {summary(error)}. Correct it, or {key}.arguments."
        ) from error
    if not isinstance(made, kind):
        raise InputError(f"{key}: {path} should give a {kind.__name__}, not {type(made).__name__}.")
    return made


def summary(error: Exception) -> str:
    """Return an exception as one short line, for use inside another message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"


def resolve(key: str, path: str) -> Any:
    """Import and return what ``path`` names. ``key`` is its section, for the error message."""
    module, _, name = path.rpartition(":")
    try:
        if module.endswith(".py"):
            return attrgetter(name)(_import_file(Path(module).expanduser().resolve()))
        _search_first(Path.cwd().resolve())  # an installed command does not look there
        return pkgutil.resolve_name(path)
    except Exception as error:
        raise InputError(
            f"{key}.name: cannot import {path} ({summary(error)}). Write package.module:Name or "
            "file.py:Name, as seen from the current folder."
        ) from error


def is_library(key: str, path: str) -> bool:
    """Return whether an import path names a part of an installed package or of this library."""
    resolve(key, path)
    top = path.partition(":")[0].partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None)
    is_installed = top == "avalanche_sd" or bool(file and source_files.is_installed(Path(file)))
    return is_installed and ".py:" not in path


def code_digest(key: str, path: str) -> str:
    """Return a digest of the code behind an import path, which changes when the user edits it.

    It covers the file that the path names, those that define the class and its base classes, and
    the user's files that they import. Installed packages count only if the path names one.
    """
    found, module = resolve(key, path), path.rpartition(":" if ":" in path else ".")[0]
    if module.endswith(".py"):
        module = _import_file(Path(module).expanduser().resolve()).__name__
    return _digest(found, module)


def class_digest(kind: type, path: str) -> str:
    """Return ``code_digest`` for a class that the caller has imported. It imports nothing."""
    module = Path(path.removesuffix(kind.__name__)[:-1]).name.removesuffix(".py")
    is_there = getattr(sys.modules.get(module), kind.__name__, None) is kind
    return _digest(kind, module if is_there else kind.__module__)


def _digest(found: Any, module: str) -> str:
    owners = [getattr(each, "__module__", "") for each in getattr(found, "__mro__", [found])]
    users = dict(_module_files())
    names = (module, *(name for name in owners if name in users))
    return _digest_as_imported(names, tuple(map(sys.modules.get, names)))


@cache
def _digest_as_imported(names: tuple[str, ...], _modules: tuple[ModuleType | None, ...]) -> str:
    """Return the digest of the code that runs. A later edit counts once it has been imported."""
    return source_files.digest_of_modules(names)


def _import_file(file: Path) -> ModuleType:
    """Import a file by its path, unless it has been imported already."""
    if not file.is_file():
        raise ModuleNotFoundError(f"No module named {file.stem!r} in {file.parent}")
    _search_first(file.parent)
    for name, loaded in _module_files():
        if loaded == file:  # a second copy would have other classes than its importers see
            return sys.modules[name]
    name = file.stem
    if name in sys.modules or not name.isidentifier():
        name = f"user_file_{hashlib.sha256(bytes(file)).hexdigest()[:10]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    """Make imports find this folder's modules, and not their namesakes in another folder."""
    if sys.path[:1] == [str(folder)]:
        return
    # Otherwise a user's file with a name such as profile.py could be taken for a module it needs.
    importlib.import_module("avalanche")
    sys.path.insert(0, str(folder))
    for name, file in _module_files():
        own = folder / name.partition(".")[0]
        is_here = own.with_suffix(".py").is_file() or (own / "__init__.py").is_file()
        if is_here and file != own.with_suffix(".py") and not file.is_relative_to(own):
            del sys.modules[name]


def _module_files() -> list[tuple[str, Path]]:
    """Return the name and the file of each imported module that is not part of a library."""
    # `getattr` would make lazy modules import their contents.
    modules = {name: getattr(each, "__dict__", {}) for name, each in sys.modules.copy().items()}
    return [
        (name, Path(file))
        for name, attributes in modules.items()
        if isinstance(file := attributes.get("__file__"), str) and name != "__main__"
        if "-packages" not in file and name.partition(".")[0] != "avalanche_sd"
        if not _is_installed(file)
    ]


@cache  # it is asked about the whole standard library for each import path
def _is_installed(file: str) -> bool:
    return source_files.is_installed(Path(file))
