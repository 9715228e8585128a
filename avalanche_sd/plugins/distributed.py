"""``DistributedDataParallel`` for any strategy."""

from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from torch.nn.parallel import DistributedDataParallel

from avalanche_sd.utils.distributed import Peers, is_distributed


class DistributedPlugin(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Trains with ``DistributedDataParallel`` if the default process group is initialised.

    Heads grow between experiences, so the model is wrapped again for each experience. The wrapper
    replaces ``strategy.model`` only during a training forward pass, so checkpoints and other
    plugins see the plain model.
    """

    def __init__(self) -> None:
        super().__init__()
        self._wrapper: DistributedDataParallel | None = None

    def before_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._step_aside(strategy)  # in case a forward pass was interrupted
        # Run first, so that new heads are synchronised across ranks before other plugins read them.
        strategy.plugins = [self, *(plugin for plugin in strategy.plugins if plugin is not self)]

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if is_distributed():
            self._wrapper = DistributedDataParallel(strategy.model, find_unused_parameters=True)

    def before_forward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._wrapper is not None:
            strategy.model = self._wrapper

    def after_forward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._step_aside(strategy)

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        Peers(strategy.model).share_buffers(strategy.model)

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._wrapper = None

    def _step_aside(self, strategy: SupervisedTemplate) -> None:
        """Put the unwrapped model back into the strategy."""
        if self._wrapper is not None:
            strategy.model = self._wrapper.module
