"""Avalanche plugins. They work inside any supervised strategy.

``ProjectionPlugin`` runs any method. Those below are that plugin with the method chosen. Each takes
the arguments of ``ProjectionPlugin``, and the fields of its class in ``avalanche_sd.methods``.
"""

from avalanche_sd.plugins.class_incremental.plugin import ClassIncrementalPlugin
from avalanche_sd.plugins.distributed import DistributedPlugin
from avalanche_sd.plugins.mixed_precision import MixedPrecision
from avalanche_sd.plugins.projection import ProjectionPlugin

__all__ = [
    "AdNSPlugin",
    "AdamNSCLPlugin",
    "ClassIncrementalPlugin",
    "DistributedPlugin",
    "GPMPlugin",
    "MixedPrecision",
    "ProjectionPlugin",
    "SGPPlugin",
    "TRGPPlugin",
]


class GPMPlugin(ProjectionPlugin):
    """Gradient Projection Memory (Saha, Garg and Roy, ICLR 2021). See ``GPMMethod``."""

    method = "gpm"


class SGPPlugin(ProjectionPlugin):
    """Scaled Gradient Projection (Saha and Roy, AAAI 2023). See ``SGPMethod``."""

    method = "sgp"


class TRGPPlugin(ProjectionPlugin):
    """Trust Region Gradient Projection (Lin et al., ICLR 2022). See ``TRGPMethod``.

    It needs task labels.
    """

    method = "trgp"


class AdamNSCLPlugin(ProjectionPlugin):
    """Adam-NSCL (Wang, Li, Sun and Xu, CVPR 2021). See ``AdamNSCLMethod``.

    Use it with a stock ``torch.optim.Adam``.
    """

    method = "adam-nscl"


class AdNSPlugin(ProjectionPlugin):
    """Advanced Null Space (Kong et al., ECCV 2022). See ``AdNSMethod``."""

    method = "adns"
