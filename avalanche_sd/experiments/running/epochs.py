"""Resuming within a task.

The task begins anew from the checkpoint of the one before, which repeats TRGP's choice and AdNS's
teacher exactly. Only what the epochs have changed is then put back, so that is all that is stored.
"""

from collections.abc import Callable
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.plugins.projection import plugin_of
from avalanche_sd.protocol import TrainingProtocol
from avalanche_sd.utils import training_state
from avalanche_sd.utils.distributed import Peers

EpochState = dict[str, Any]


class EpochCheckpoints(SupervisedPlugin):
    """Acts as an epoch starts, when the clock and all other plugins have ended the one before.

    Args:
        save: Gets the state before each epoch but the first.
        stored: The state to go on from.
        on_resume: Gets that, once it is put back.
    """

    def __init__(
        self,
        save: Callable[[EpochState], None],
        stored: EpochState | None,
        on_resume: Callable[[EpochState], None],
    ) -> None:
        super().__init__()
        self._save, self._stored, self._on_resume = save, stored, on_resume

    def before_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._stored is not None:
            _restore(strategy, self._stored)
            self._on_resume(self._stored)
            self._stored = None
        elif strategy.clock.train_exp_epochs >= strategy.train_epochs:
            strategy.stop_training()  # Avalanche's loop counts from 0 all the same
        elif strategy.clock.train_exp_epochs:
            if plugin := plugin_of(strategy):  # a resumed run would not have it either
                plugin.projector._attached().discard_rounding_residuals()
            self._save(_state(strategy))


def _state(strategy: SupervisedTemplate) -> EpochState:
    return {
        "model": strategy.model.state_dict(),
        "optimizer": training_state.optimizer_state(strategy.optimizer, strategy.model),
        "generators": list(
            Peers(strategy.model).all_gather(training_state.generator_states(strategy.device))
        ),
        "clock": dict(vars(strategy.clock)),
        "protocol": _protocol(strategy)._progress(),
    }


def _restore(strategy: SupervisedTemplate, state: EpochState) -> None:
    strategy.model.load_state_dict(state["model"])
    training_state.restore_optimizer(strategy.optimizer, strategy.model, state["optimizer"])
    training_state.restore_generators(
        state["generators"][Peers(strategy.model).rank], strategy.device
    )
    vars(strategy.clock).update(state["clock"])
    _protocol(strategy)._resume(state["protocol"])


def _protocol(strategy: SupervisedTemplate) -> TrainingProtocol:
    return next(plugin for plugin in strategy.plugins if isinstance(plugin, TrainingProtocol))
