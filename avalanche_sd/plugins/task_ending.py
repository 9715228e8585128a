"""Runs the extensions' ``end_task`` in Avalanche, which may train an experience a second time."""

from collections.abc import Callable
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EarlyStoppingPlugin, LRSchedulerPlugin
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.templates.base_sgd import PeriodicEval


class TaskEnding(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Goes first among a strategy's plugins, so that the others see the task's final weights.

    Args:
        end_task: Gets the strategy, and a function that trains the experience once more.
    """

    def __init__(self, end_task: Callable[[SupervisedTemplate, Callable[[], None]], None]) -> None:
        super().__init__()
        self._end_task = end_task
        #: Whether the epochs that are running repeat those of an experience that has trained.
        self.is_training_again = False

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        # These plugins restore the best weights and the learning rate. Doing so twice is harmless.
        for plugin in _schedules(strategy):
            plugin.after_training_exp(strategy, **kwargs)
        self._end_task(strategy, lambda: self._train_again(strategy, kwargs))
        for plugin in strategy.plugins:
            if isinstance(
                plugin, PeriodicEval
            ):  # the last epoch's scores are those of other weights
                plugin.do_final = plugin.eval_every > -1

    def _train_again(self, strategy: SupervisedTemplate, kwargs: dict[str, Any]) -> None:
        """Run the epochs again, with the schedules, the clock and the optimizer started afresh."""
        clock = strategy.clock
        epochs, iterations = clock.train_exp_epochs, clock.train_exp_iterations
        clock.train_exp_epochs = clock.train_exp_iterations = 0
        strategy.optimizer.state.clear()
        strategy._stop_training = False
        self.is_training_again = True
        try:
            for plugin in _schedules(strategy):
                plugin.before_training_exp(strategy, **kwargs)
            strategy._train_exp(strategy.experience, **kwargs)
            for plugin in _schedules(strategy):
                plugin.after_training_exp(strategy, **kwargs)
        finally:
            self.is_training_again = False
            clock.train_exp_epochs += epochs
            clock.train_exp_iterations += iterations


def _schedules(strategy: SupervisedTemplate) -> list[SupervisedPlugin]:
    """Return the schedulers and early stoppers, which restart when a task trains again."""
    return [
        plugin
        for plugin in strategy.plugins
        if isinstance(plugin, LRSchedulerPlugin | EarlyStoppingPlugin)
        or getattr(plugin, "restarts_with_each_phase", False)
    ]
