"""The names that tables give methods and classifiers."""

from typing import Any

from avalanche_sd.utils.variant import Variant

_TITLES = {"naive": "Naive", "adam-nscl": "Adam-NSCL", "adns": "AdNS", "lwf": "LwF"}
_TITLES |= {"inflora": "InfLoRA", "replay": "Replay", "agem": "A-GEM", "cumulative": "Cumulative"}
_TITLES |= {name: name.upper() for name in ("gpm", "sgp", "trgp", "ewc", "mas", "si", "gem")}
_TITLES |= {"frozen": "Frozen", "first-task": "First task only", "der": "DER++", "icarl": "iCaRL"}
RECONSTRUCTION = "SD is a reconstruction of Space Decoupling from the paper's supplement."


def classifier_title(settings: dict[str, Any] | None, predicts_by: str | None) -> str:
    """Return what a class-incremental run predicts by, given these entries of its results."""
    name = predicts_by or str((settings or {}).get("name", "head"))
    return {"lda": "LDA", "nearest-mean": "nearest mean", "head": "its head"}.get(name, name)


def title_of(method: str) -> str:
    """Return the name of a method in tables. A user's method keeps the name of its class."""
    name, decoupled = Variant.parse(method)
    return _TITLES.get(name, name) + ("+SD" if decoupled else "")
