"""Resuming within a task.

The task begins anew from the checkpoint of the one before, so each extension's ``begin_task`` does
exactly what it did before. Only what the epochs have changed must then be stored and restored.
"""

import time
from collections.abc import Callable
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.plugins.mixed_precision import precision_of
from avalanche_sd.plugins.projection import plugin_of
from avalanche_sd.protocol import TrainingProtocol
from avalanche_sd.utils import training_state
from avalanche_sd.utils.distributed import Peers

EpochState = dict[str, Any]


def seconds_until_save(last_save_took: float) -> float:
    """Return a minute, or longer if saving would otherwise take over a twentieth of the time."""
    return max(60.0, 20 * last_save_took)


class EpochCheckpoints(SupervisedPlugin):
    """Saves or restores a run at the start of an epoch, when the last one has fully ended.

    Args:
        save: Gets the state before an epoch, once enough time has passed since the task began or
            since the last save. It is ``None`` if the run cannot resume within a task.
        stored: The state to resume from, if any.
        on_resume: Gets that state, once it is restored.
    """

    def __init__(
        self,
        save: Callable[[EpochState], None] | None,
        stored: EpochState | None,
        on_resume: Callable[[EpochState], None],
    ) -> None:
        super().__init__()
        self._save, self._stored, self._on_resume = save, stored, on_resume
        self._saved_at = self._last_save_took = 0.0

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._saved_at = time.monotonic()  # the task before has just been saved

    def before_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        plugin = plugin_of(strategy)
        if plugin is not None and plugin.is_training_again:
            return  # a resumed run repeats this phase from its start
        if self._stored is not None:
            _restore(strategy, self._stored)
            self._on_resume(self._stored)
            self._stored = None
        elif strategy.clock.train_exp_epochs >= strategy.train_epochs:
            strategy.stop_training()  # Avalanche's loop counts from 0 even after resuming
        elif strategy.clock.train_exp_epochs:
            if plugin is not None:  # saved or not, so that the result does not depend on the time
                plugin.core.guard.discard_rounding_residuals()
            self._save_if_due(strategy)

    def _save_if_due(self, strategy: SupervisedTemplate) -> None:
        now = time.monotonic()
        is_due = now - self._saved_at >= seconds_until_save(self._last_save_took)
        # Saving is a collective call, so one rank's clock must decide for all.
        if self._save is not None and Peers(strategy.model).broadcast(0, is_due):
            self._save(_state(strategy))
            self._saved_at = time.monotonic()
            self._last_save_took = self._saved_at - now


def _state(strategy: SupervisedTemplate) -> EpochState:
    precision = precision_of(strategy)
    return {
        "model": strategy.model.state_dict(),
        "optimizer": training_state.optimizer_state(strategy.optimizer, strategy.model),
        "generators": list(
            Peers(strategy.model).all_gather(training_state.generator_states(strategy.device))
        ),
        "clock": dict(vars(strategy.clock)),
        "protocol": _protocol(strategy).state_dict(),
        "precision": precision.state_dict() if precision else None,
    }


def _restore(strategy: SupervisedTemplate, state: EpochState) -> None:
    # An earlier release did not store InfLoRA's A, which has then been computed again.
    strategy.model.load_state_dict(strategy.model.state_dict() | state["model"])
    training_state.restore_optimizer(strategy.optimizer, strategy.model, state["optimizer"])
    training_state.restore_generators(
        state["generators"][Peers(strategy.model).rank], strategy.device
    )
    vars(strategy.clock).update(state["clock"])
    _protocol(strategy).load_state_dict(state["protocol"])
    if precision := precision_of(strategy):
        precision.load_state_dict(state["precision"])


def _protocol(strategy: SupervisedTemplate) -> TrainingProtocol:
    return next(plugin for plugin in strategy.plugins if isinstance(plugin, TrainingProtocol))
