"""Finds the files that make up a user's code, and a digest that changes when the code does."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def digest_of_modules(names: Iterable[str]) -> str:
    """Return a digest of these imported modules, and of the user's files that they import.

    This library's files are left out, so that upgrading it does not orphan a run.
    """
    return digest(_with_imports(filter(None, map(_source_of, names))))


def digest(files: Iterable[Path]) -> str:
    """Return a short hash of these files' code. Comments, docstrings and layout do not count."""
    trees = [_WithoutDocstrings().visit(ast.parse(file.read_bytes(), file)) for file in files]
    return hashlib.sha256("\0".join(map(ast.unparse, trees)).encode()).hexdigest()[:10]


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def is_installed(file: Path) -> bool:
    """Return whether a file belongs to Python or to an installed package."""
    in_packages = {"site-packages", "dist-packages"} & set(file.parts)
    return bool(in_packages) or file.is_relative_to(_STANDARD_LIBRARY)


def _with_imports(sources: Iterable[tuple[Path, Path]]) -> list[Path]:
    """Follow the imports of files, each given with the folder of its top-level package."""
    roots = dict(sources)
    found = list(roots)
    for importer in found:  # the list grows while it is read
        root = roots[importer]
        package = root / importer.relative_to(root).parts[0]
        for file, its_root in _imported_by(importer, root):
            # Of the installed packages, only one that holds the user's class counts.
            if file not in roots and (file.is_relative_to(package) or not is_installed(file)):
                roots[file] = its_root
                found.append(file)
    return found


def _imported_by(file: Path, root: Path) -> Iterator[tuple[Path, Path]]:
    tree = ast.parse(file.read_bytes(), file)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            folder, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folder = file.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for words in (name.split(".") for name in names if not _is_ours(name)):
            for depth in range(1, len(words) + 1):
                path = folder.joinpath(*words[:depth])
                beside = list(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))))
                yield from ((each, root) for each in beside)
                # A module from elsewhere on the path is known only if the import has surely run.
                is_sure = node in tree.body and not getattr(node, "level", 0)
                if is_sure and not beside and (source := _source_of(".".join(words[:depth]))):
                    yield source


def _source_of(module: str) -> tuple[Path, Path] | None:
    """Return the file of an imported module, and the folder that holds its top-level package."""
    name = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if _is_ours(module) or not (isinstance(name, str) and name.endswith(".py")):
        return None
    file = Path(name).resolve()
    depth = module.count(".") + (file.stem == "__init__")
    return (file, file.parents[depth]) if file.is_file() and depth < len(file.parents) else None


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "avalanche_sd"
