"""The methods, by name."""

from typing import Any

from avalanche_sd.engine.method import Method, Rule
from avalanche_sd.errors import InputError, suggest
from avalanche_sd.methods.adam_nscl import AdamNSCLMethod
from avalanche_sd.methods.adns import AdNSMethod
from avalanche_sd.methods.decoupling import Decoupled, SpaceDecoupling
from avalanche_sd.methods.gpm import GPMMethod
from avalanche_sd.methods.sgp import SGPMethod
from avalanche_sd.methods.trgp.method import TRGPMethod

METHODS: dict[str, type[Method]] = {
    "gpm": GPMMethod,
    "sgp": SGPMethod,
    "trgp": TRGPMethod,
    "adam-nscl": AdamNSCLMethod,
    "adns": AdNSMethod,
}


def make_base(name: str, **settings: Any) -> Method:
    if name not in METHODS:
        raise InputError(f"unknown method {name!r}. {suggest(str(name), METHODS)}")
    return METHODS[name](**settings)


def decouple(base: Method, decoupling: SpaceDecoupling | None) -> Rule:
    if decoupling is None:
        return base
    if not isinstance(decoupling, SpaceDecoupling):
        raise InputError(f"decoupling should be SpaceDecoupling() or None (got {decoupling!r}).")
    return Decoupled(base=base.under_decoupling(decoupling.stability_epsilon), settings=decoupling)
