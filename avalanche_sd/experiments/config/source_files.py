"""Finds the files that make up a user's code, and a digest that changes when the code does."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

_INSTALLED = {Path(sysconfig.get_path(kind)).resolve() for kind in ("purelib", "platlib")}


def digest_of_class(kind: type, base: type) -> str:
    """Return a digest of the files that define a subclass of ``base``, and of what they import.

    Files of this library are left out, so that upgrading it does not orphan a run.
    """
    files: dict[Path, None] = {}
    for ancestor in kind.__mro__:
        module = sys.modules.get(ancestor.__module__)
        is_users = ancestor not in base.__mro__ and not _is_ours(ancestor.__module__)
        if is_users and (name := getattr(module, "__file__", None) or "").endswith(".py"):
            file = Path(name).resolve()
            depth = ancestor.__module__.count(".") + (file.stem == "__init__")
            files |= dict.fromkeys(local_files(file, root=file.parents[depth]))
    return digest(files)


def digest(files: Iterable[Path]) -> str:
    """Return a short hash of these files' code. Comments and formatting do not count."""
    code = "\0".join(ast.unparse(ast.parse(file.read_bytes())) for file in files)
    return hashlib.sha256(code.encode()).hexdigest()[:10]


def local_files(file: Path, root: Path) -> list[Path]:
    """Return ``file``, and all files under ``root`` that it imports, directly or not.

    Where ``root`` holds the installed packages, only the file's own package counts.
    """
    inside = root / file.relative_to(root).parts[0] if root in _INSTALLED else root
    found = [file]
    for importer in found:  # the list grows while it is read
        for imported in _imported_by(importer, root):
            if imported.is_relative_to(inside) and imported not in found:
                found.append(imported)
    return found


def _imported_by(file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            folder, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folder = file.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            path = folder
            for word in () if _is_ours(name) else filter(None, name.split(".")):
                path /= word
                yield from filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py")))


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "avalanche_sd"
