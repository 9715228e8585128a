"""The methods that ``check`` tests, and the settings under which it runs each."""

from contextlib import suppress
from typing import Any, NamedTuple

from torch.optim import SGD, Adam

from avalanche_sd.errors import InputError
from avalanche_sd.methods import METHODS, GPMMethod
from avalanche_sd.methods.decoupling import SpaceDecoupling
from avalanche_sd.utils.variant import Variant

#: Under these settings, every part of a method takes part in a short run.
_SETTINGS: dict[str, dict[str, Any]] = {"trgp": {"trust": 0.0}, "adns": {"head_epochs": 1}}


class Case(NamedTuple):
    method: str
    settings: dict[str, Any]
    #: Whether old outputs stay as they are if the threshold is 1.
    is_exact: bool = False

    @property
    def optimizer(self) -> type[SGD | Adam]:
        return SGD if issubclass(METHODS[self.method], GPMMethod) else Adam


def _cases_of(method: str) -> dict[str, Case]:
    own = _SETTINGS.get(method, {})
    cases = {
        method: Case(method, own, is_exact=method in ("gpm", "trgp", "inflora")),
        str(Variant(method, decoupled=True)): Case(method, own | {"decoupling": SpaceDecoupling()}),
    }
    two_sided: dict[str, Any] = own | {"softness": 0.03, "two_sided": True}
    with suppress(InputError):  # the method has no two-sided form
        METHODS[method](**two_sided)
        cases[f"{method}-two-sided"] = Case(method, two_sided)
    return cases


#: The cases by the names that ``--methods`` takes.
CASES = {name: case for method in METHODS for name, case in _cases_of(method).items()}
