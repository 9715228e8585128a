"""The presets, which are the configs that come with the package.

A preset is named ``<benchmark>/<method>``. It is either the file of that name under ``configs/``,
or, if there is no such file, derived from one by a rule:

- A baseline, such as ``pmnist/ewc``, is ``pmnist/naive`` with that method name. If
  Naive's settings suit no other baseline, the folder's ``_baselines.yaml`` takes its place.
- A name with ``-sd``, such as ``pmnist/gpm-sd``, is ``pmnist/gpm`` with Space Decoupling on. On the
  benchmarks of its paper, the intersection is the one that fits the paper's table of dimensions.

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
_AS_IN_SD_PAPER = "../cifar100-10/_as-in-sd-paper.yaml"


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
    known, path, stem = presets(), beside / Path(name).expanduser(), _stem(name)
    if name not in known and path.is_file():
        return path
    if stem in known:
        return ROOT / f"{stem}.yaml"
    match = f"{stem.rstrip('/')}/gpm"  # the suggestion if only a benchmark was named
    best = match if match in known else nearest(stem, known)
    hint = f"Did you mean {best!r}? " if best else ""
    raise InputError(
        f"{name!r} is neither a preset nor a file. {hint}'avalanche-sd list' shows the presets."
    )


def is_config_path(path: Path) -> bool:
    """Return whether ``path`` is a file, or names a preset."""
    return path.is_file() or _stem(path.as_posix()) in presets()


def derived_document(path: Path) -> dict[str, Any]:
    """Return the content of a preset that has no file, given its path from ``find_config``."""
    benchmark, (method, decoupled) = path.parent.name, Variant.parse(path.stem)
    if not decoupled:
        shared = path.with_name("_baselines.yaml")
        parent = shared.name if shared.is_file() else f"{benchmark}/naive"
        return {"extends": parent, "method": {"name": method}}
    if benchmark.removesuffix("-short") in _IN_SD_PAPER:
        return {"extends": [f"{benchmark}/{method}", _AS_IN_SD_PAPER]}
    return {"extends": f"{benchmark}/{method}", "method": {"decoupling": True}}


def _stem(name: str) -> str:
    """Return ``pmnist/ewc`` for ``configs/pmnist/ewc.yaml``."""
    return name.removesuffix(".yaml").rpartition("configs/")[2]


def _derived_from(method: str) -> tuple[str, ...]:
    """Return the methods whose presets the rules derive from the preset of ``method``."""
    if method == "naive":
        return _BASELINES
    if method in _WITHOUT_SD or Variant.parse(method).decoupled:
        return ()
    return (str(Variant(method, decoupled=True)),)
