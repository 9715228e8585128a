"""Gradient-projection continual learning for Avalanche and PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avalanche_sd.checkpoints import load_checkpoint, save_checkpoint
    from avalanche_sd.engine.layers.registered import register_layer
    from avalanche_sd.errors import InputError, NumericalError, ProjectionWarning
    from avalanche_sd.experiments.running.trained import load_run
    from avalanche_sd.methods.decoupling import SpaceDecoupling
    from avalanche_sd.plugins import (
        AdamNSCLPlugin,
        AdNSPlugin,
        DistributedPlugin,
        GPMPlugin,
        SGPPlugin,
        TRGPPlugin,
    )
    from avalanche_sd.projector import Projector
    from avalanche_sd.strategies import GPM, GPMSD, SGP, TRGP, TRGPSD, AdamNSCL, AdamNSCLSD, AdNS

__version__ = "0.1.0"

__all__ = [
    "GPM",
    "GPMSD",
    "SGP",
    "TRGP",
    "TRGPSD",
    "AdNS",
    "AdNSPlugin",
    "AdamNSCL",
    "AdamNSCLPlugin",
    "AdamNSCLSD",
    "DistributedPlugin",
    "GPMPlugin",
    "InputError",
    "NumericalError",
    "ProjectionWarning",
    "Projector",
    "SGPPlugin",
    "SpaceDecoupling",
    "TRGPPlugin",
    "load_checkpoint",
    "load_run",
    "register_layer",
    "save_checkpoint",
]

# Loaded on first use: `Projector` must not import Avalanche, nor `--help` torch.
_HOMES = {
    **dict.fromkeys(["GPM", "SGP", "TRGP", "AdamNSCL", "AdNS"], "strategies"),
    **dict.fromkeys(["GPMSD", "TRGPSD", "AdamNSCLSD"], "strategies"),
    **{name: "plugins" for name in __all__ if name.endswith("Plugin")},
    **dict.fromkeys(["InputError", "NumericalError", "ProjectionWarning"], "errors"),
    **dict.fromkeys(["load_checkpoint", "save_checkpoint"], "checkpoints"),
    "load_run": "experiments.running.trained",
    "Projector": "projector",
    "register_layer": "engine.layers.registered",
    "SpaceDecoupling": "methods.decoupling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
