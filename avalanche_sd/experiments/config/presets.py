"""The configs that come with the package."""

from pathlib import Path

from avalanche_sd.errors import InputError, nearest

_PACKAGE = Path(__file__).resolve().parents[2]
#: Inside the package when installed from a wheel, beside it in a checkout.
ROOT = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def presets() -> dict[str, Path]:
    """By ``<benchmark>/<method>``. Files that start with ``_`` are shared parts."""
    paths = {f"{path.parent.name}/{path.stem}": path for path in ROOT.glob("*/[!_.]*.yaml")}
    return dict(sorted(paths.items(), key=lambda item: item[0].split("/")))


def find_config(name: str, beside: Path) -> Path:
    """The preset of that name, or else the file at that path from the folder ``beside``."""
    known, path = presets(), beside / Path(name).expanduser()
    if name in known:
        return known[name]
    if path.is_file():
        return path
    stem = name.removesuffix(".yaml").removeprefix("configs/")
    match = f"{stem.rstrip('/')}/gpm"  # a benchmark alone
    best = match if match in known else nearest(stem, known)
    hint = f"Did you mean {best!r}? " if best else ""
    raise InputError(
        f"{name!r} is neither a preset nor a file. {hint}'avalanche-sd list' shows the presets."
    )
