"""The methods, and the names that you need to write a method or an extension of your own."""

from avalanche_sd.engine.contexts import Context, Step, Task
from avalanche_sd.engine.extension import Extension
from avalanche_sd.engine.method import Memory, Method, Position
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.methods.adam_nscl import AdamNSCLMethod
from avalanche_sd.methods.adns import AdNSMethod
from avalanche_sd.methods.gpm import GPMMethod
from avalanche_sd.methods.inflora import InfLoRAMethod
from avalanche_sd.methods.sgp import SGPMethod
from avalanche_sd.methods.trgp.method import TRGPMethod

__all__ = [
    "AdNSMethod",
    "AdamNSCLMethod",
    "Constraint",
    "Context",
    "Covariance",
    "Extension",
    "GPMMethod",
    "InfLoRAMethod",
    "Memory",
    "Method",
    "Position",
    "SGPMethod",
    "Step",
    "TRGPMethod",
    "Task",
]

#: The shipped methods, by the name that configs and stored states use.
METHODS: dict[str, type[Method]] = {
    "gpm": GPMMethod,
    "sgp": SGPMethod,
    "trgp": TRGPMethod,
    "adam-nscl": AdamNSCLMethod,
    "adns": AdNSMethod,
    "inflora": InfLoRAMethod,
}
