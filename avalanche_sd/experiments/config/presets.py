"""The presets, which are the configs that come with the package.

A preset is named ``<benchmark>/<method>``. It is either the file of that name under ``configs/``,
or, if there is no such file, derived from one by a rule:

- A baseline, such as ``pmnist/ewc``, is ``pmnist/naive`` with that method name.
- A name with ``-sd``, such as ``pmnist/gpm-sd``, is ``pmnist/gpm`` with Space Decoupling on. On the
  benchmarks of its paper, the tolerance is the one that fits the paper's table of dimensions.

This module does not import torch, so that ``--help`` and ``list`` answer at once.
"""

from functools import cache
from pathlib import Path
from typing import Any

from avalanche_sd.errors import InputError, nearest
from avalanche_sd.utils.variant import Variant

_PACKAGE = Path(__file__).resolve().parents[2]
#: The folder of preset files. It is inside the package in a wheel, and beside it in a checkout.
ROOT = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

#: The baselines that are derived from ``naive``. ``method_configs`` has them, but imports torch.
_BASELINES = ("ewc", "mas", "si", "lwf", "replay", "agem", "gem", "der", "cumulative")
#: The presets that are not named after a projection method, and so get no ``-sd`` variant.
_WITHOUT_SD = {"naive", "naive-adam", "best", "frozen", "first-task", "icarl", *_BASELINES}
#: The benchmarks of the Space Decoupling paper. Their short protocols count too.
_IN_SD_PAPER = {"cifar100-10", "cifar100-20", "miniimagenet-20"}


@cache
def presets() -> list[str]:
    """Return the names of all presets, sorted by benchmark and then by method."""
    names = set()
    for file in ROOT.glob("*/[!_.]*.yaml"):  # files that start with _ hold shared settings
        names |= {(file.parent.name, method) for method in (file.stem, *_derived_from(file.stem))}
    return [f"{benchmark}/{method}" for benchmark, method in sorted(names)]


@cache
def benchmarks() -> list[str]:
    return list(dict.fromkeys(name.partition("/")[0] for name in presets()))


def find_config(name: str, beside: Path) -> Path:
    """Return the path of the preset ``name``, or else of the file ``name`` as seen from ``beside``.

    A derived preset gets the path that its file would have. ``derived_document`` gives its content.
    """
    known, path = presets(), beside / Path(name).expanduser()
    if name in known:
        return ROOT / f"{name}.yaml"
    if is_config_path(path):
        return path
    stem = name.removesuffix(".yaml").removeprefix("configs/")
    match = f"{stem.rstrip('/')}/gpm"  # the suggestion if only a benchmark was named
    best = match if match in known else nearest(stem, known)
    hint = f"Did you mean {best!r}? " if best else ""
    raise InputError(
        f"{name!r} is neither a preset nor a file. {hint}'avalanche-sd list' shows the presets."
    )


def is_config_path(path: Path) -> bool:
    """Return whether ``path`` is a file, or stands for a derived preset."""
    return path.is_file() or derived_document(path) is not None


def derived_document(path: Path) -> dict[str, Any] | None:
    """Return the content of the derived preset that ``path`` stands for, or ``None`` if none.

    Such a path is ``configs/<benchmark>/<method>.yaml``, in any copy of ``configs/`` that lacks
    this file but has the one that the preset is derived from.
    """
    if path.suffix != ".yaml" or path.is_file():
        return None
    variant, folder = Variant.parse(path.stem), path.parent.resolve()
    is_in_paper = folder.name.removesuffix("-short") in _IN_SD_PAPER
    base, method = (
        (variant.name, {"decoupling": {"min_cosine": 0.999} if is_in_paper else True})
        if variant.decoupled
        else ("naive", {"name": variant.name})
    )
    if not (path.parent / f"{base}.yaml").is_file():
        return None
    if folder.parent.name != ROOT.resolve().name or f"{folder.name}/{path.stem}" not in presets():
        return None
    return {"extends": f"{folder.name}/{base}", "method": method}


def _derived_from(method: str) -> tuple[str, ...]:
    """Return the methods whose presets the rules derive from the preset of ``method``."""
    if method == "naive":
        return _BASELINES
    if method in _WITHOUT_SD or Variant.parse(method).decoupled:
        return ()
    return (str(Variant(method, decoupled=True)),)
