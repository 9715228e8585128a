"""Avalanche plugins, one for each method. They work inside any supervised strategy.

All take these settings:

- ``samples``: the examples per task that the bases are built from; ``None`` means all.
- ``decoupling``: turns Space Decoupling on.
- ``include``, ``exclude``: patterns of the only modules to project, and of those to leave free.
- ``hold_norms``: whether norm layers are held still.
- ``rebuild_every``: the examples between rebuilds of the bases, on an online stream.
- ``seed``: seeds the choice of examples.
"""

from avalanche_sd.plugins.distributed import DistributedPlugin
from avalanche_sd.plugins.projection import ProjectionPlugin
from avalanche_sd.plugins.task_routing import TRGPPlugin

__all__ = [
    "AdNSPlugin",
    "AdamNSCLPlugin",
    "DistributedPlugin",
    "GPMPlugin",
    "SGPPlugin",
    "TRGPPlugin",
]


class GPMPlugin(ProjectionPlugin):
    """Gradient Projection Memory (Saha, Garg and Roy, ICLR 2021).

    Args:
        threshold (0.97): The share of each task's input energy that the bases must cover; 1
            protects all that the data spans. A dict sets it by module name or pattern.
        threshold_step (0): Added to the threshold with each task, up to 1.
        softness (None): If set, every direction is held, and only as hard as the tasks use it:
            at ``λ / (λ + softness)``, with λ its share of a task's energy, summed over the tasks.
        samples (125), decoupling (None), seed (0): As for every plugin.
    """

    method = "gpm"


class SGPPlugin(ProjectionPlugin):
    """Scaled Gradient Projection (Saha and Roy, AAAI 2023).

    It takes ``GPMPlugin``'s settings too, but for ``softness``.

    Args:
        alpha (10): The higher, the harder a weak direction is held, and the nearer to GPM.
    """

    method = "sgp"


class AdamNSCLPlugin(ProjectionPlugin):
    """Adam-NSCL (Wang, Li, Sun and Xu, CVPR 2021). Use it with a stock ``torch.optim.Adam``.

    Args:
        ratio (10, or 5 under SD): Eigenvalues up to this multiple of the smallest are free.
        floor (1e-7): The smallest eigenvalue counts as at least this share of the largest.
        frobenius_gain (True): Divide steps by the projector's Frobenius norm.
        norm_penalty (100): The weight of the EWC penalty on norm layers.
        average_batches (False): Take each batch's mean for one example, as the authors' code does.
        samples (None), decoupling (None), seed (0): As for every plugin.
    """

    method = "adam-nscl"


class AdNSPlugin(ProjectionPlugin):
    """Advanced Null Space (Kong et al., ECCV 2022). Takes ``AdamNSCLPlugin``'s settings too.

    Args:
        ratio (160, or 5 under SD), last_ratio (150, or ``ratio`` if that is set): The ratio at
            the start of the stream, and at its end.
        tasks (the stream's length): How many tasks that takes.
        shared_rank (0.9): The shared null space's share of the two that it is made from.
        distillation (0.5), temperature (2): The weight and softness of the distillation.
        head_epochs (10), head_lr (2e-3): How the teacher's head is fitted.
        store_logits (True): Under ``TensorBatches``, run the teacher once for each example.
    """

    method = "adns"
