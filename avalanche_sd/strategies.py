"""Avalanche strategies: ``Naive`` with a projection plugin.

Each takes the arguments of ``ProjectionPlugin``, the fields of its method's class and all that
``Naive`` takes, as keywords. Only ``model`` and ``optimizer`` are required.

On a class-incremental stream they add a ``ClassIncrementalPlugin``, unless they are given one, or
``class_incremental=False``.
"""

from collections.abc import Sequence
from inspect import Parameter, Signature, signature
from typing import Any, ClassVar

from avalanche.core import BasePlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.methods import METHODS
from avalanche_sd.methods.decoupling import SpaceDecoupling
from avalanche_sd.methods.registry import ExtensionChoice
from avalanche_sd.plugins import ProjectionPlugin


class Projecting:
    """A mixin that gives a ``SupervisedTemplate`` a ``ProjectionPlugin``, and its arguments."""

    #: The name of the method.
    method: ClassVar[str]
    default_decoupling: ClassVar[SpaceDecoupling | None] = None

    def __init__(
        self,
        *,
        decoupling: SpaceDecoupling | None = None,
        extensions: Sequence[ExtensionChoice] = (),
        seed: int = 0,
        rebuild_every: int | None = None,
        class_incremental: bool = True,
        plugins: Sequence[BasePlugin] | None = None,
        eval_mb_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        plugin = ProjectionPlugin(
            self.method,
            decoupling=self.default_decoupling if decoupling is None else decoupling,
            extensions=extensions,
            seed=seed,
            rebuild_every=rebuild_every,
            class_incremental=class_incremental,
            **{key: kwargs.pop(key) for key in METHODS[self.method].model_fields if key in kwargs},
        )
        kwargs |= {"plugins": [*(plugins or ()), plugin], "eval_mb_size": eval_mb_size}
        super().__init__(**kwargs)
        self.projector = plugin.projector
        self.projector.model = kwargs["model"]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if Projecting in cls.__bases__:
            # Avalanche refuses keywords that no signature names, and `help` shows these too.
            *own, rest = signature(Projecting.__init__).parameters.values()
            settings = [
                Parameter(name, Parameter.KEYWORD_ONLY, default=field.default)
                for name, field in METHODS[cls.method].model_fields.items()
            ]
            cls.__init__.__signature__ = Signature([*own, *settings, rest])  # type: ignore[attr-defined]


class GPM(Projecting, SupervisedTemplate):
    """Gradient Projection Memory. Takes the settings of ``GPMMethod`` and of ``Naive``."""

    method = "gpm"


class SGP(Projecting, SupervisedTemplate):
    """Scaled Gradient Projection. Takes the settings of ``SGPMethod`` and of ``Naive``."""

    method = "sgp"


class TRGP(Projecting, SupervisedTemplate):
    """Trust Region Gradient Projection. Takes the settings of ``TRGPMethod`` and of ``Naive``."""

    method = "trgp"


class AdamNSCL(Projecting, SupervisedTemplate):
    """Adam in the null space. Takes the settings of ``AdamNSCLMethod`` and of ``Naive``."""

    method = "adam-nscl"


class AdNS(Projecting, SupervisedTemplate):
    """Advanced Null Space. Takes the settings of ``AdNSMethod`` and of ``Naive``."""

    method = "adns"


class InfLoRA(Projecting, SupervisedTemplate):
    """Interference-free adapters. Takes the settings of ``InfLoRAMethod`` and of ``Naive``."""

    method = "inflora"


class GPMSD(GPM):
    """``GPM`` with our reconstruction of Space Decoupling turned on."""

    default_decoupling = SpaceDecoupling()


class TRGPSD(TRGP):
    """``TRGP`` with our reconstruction of Space Decoupling turned on."""

    default_decoupling = SpaceDecoupling()


class AdamNSCLSD(AdamNSCL):
    """``AdamNSCL`` with our reconstruction of Space Decoupling turned on."""

    default_decoupling = SpaceDecoupling()
