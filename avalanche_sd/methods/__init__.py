"""The methods, by name."""

from typing import Any

from avalanche_sd.engine.method import BaseMethod, Method
from avalanche_sd.errors import InputError, suggest
from avalanche_sd.methods.adam_nscl import AdamNSCL
from avalanche_sd.methods.adns import AdNS
from avalanche_sd.methods.decoupling import Decoupled, SpaceDecoupling
from avalanche_sd.methods.gpm import GPM
from avalanche_sd.methods.sgp import SGP
from avalanche_sd.methods.trgp.method import TRGP

METHODS: dict[str, type[BaseMethod]] = {
    "gpm": GPM,
    "sgp": SGP,
    "trgp": TRGP,
    "adam-nscl": AdamNSCL,
    "adns": AdNS,
}


def make_base(name: str, **settings: Any) -> BaseMethod:
    if name not in METHODS:
        raise InputError(f"unknown method {name!r}. {suggest(str(name), METHODS)}")
    return METHODS[name](**settings)


def decouple(base: BaseMethod, decoupling: SpaceDecoupling | None) -> Method:
    if decoupling is None:
        return base
    if not isinstance(decoupling, SpaceDecoupling):
        raise InputError(f"decoupling should be SpaceDecoupling() or None (got {decoupling!r}).")
    return Decoupled(base=base.under_decoupling(decoupling.stability_epsilon), settings=decoupling)
