"""Gives our own strategies the plugin when their stream turns out to be class-incremental."""

import warnings
from typing import Any

from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.errors import InputError, ProjectionWarning
from avalanche_sd.plugins.backlog import is_online
from avalanche_sd.plugins.class_incremental.features import find_head
from avalanche_sd.plugins.class_incremental.plugin import ClassIncrementalPlugin, classifier_of
from avalanche_sd.plugins.projection import plugin_of
from avalanche_sd.plugins.strategy_access import whole_stream
from avalanche_sd.streams.scenario import classes_of, scenario_of, task_labels_of


class AutomaticChoice:
    """Decides at a strategy's first experience, from the labels of its whole stream.

    A lazy stream, or one of a single experience, does not show what will come. The plugin then only
    gathers statistics, and starts to act when new classes arrive under the same task labels.
    """

    def __init__(self) -> None:
        self._has_looked = False
        #: The task labels of the first experience, while the choice is open.
        self._labels: set[int] | None = None

    def before_experience(self, strategy: SupervisedTemplate) -> None:
        plugin = classifier_of(strategy)
        if plugin is None and not self._has_looked:
            self._choose(strategy)
        elif plugin is not None and not plugin.is_active and self._labels is not None:
            labels, classes = _contents(strategy.experience)
            if labels != self._labels or not classes:
                strategy.plugins = [each for each in strategy.plugins if each is not plugin]
            elif plugin.classes and classes - plugin.classes:
                plugin.is_active = True
        self._has_looked = True

    def _choose(self, strategy: SupervisedTemplate) -> None:
        stream = whole_stream(_whole(strategy.experience))
        is_known = stream is not None and len(stream) > 1
        if is_known and scenario_of(stream) != "class-incremental":
            return
        if strategy.clock.train_exp_counter:
            if is_known:
                warnings.warn(
                    "This stream is class-incremental, but its first experiences were trained "
                    "without ClassIncrementalPlugin, so the rest are too, and the head will "
                    "forget. Train from the start, or pass class_incremental=False.",
                    ProjectionWarning,
                    stacklevel=2,
                )
            return
        if is_known and _is_resumed(strategy):
            raise InputError(
                "The projector remembers earlier experiences of this class-incremental stream, but "
                "their class statistics are missing. Resume with save_checkpoint and "
                "load_checkpoint, pass a ClassIncrementalPlugin with its state loaded, or pass "
                "class_incremental=False."
            )
        if not is_known:
            labels, classes = _contents(strategy.experience)
            if len(labels) > 1 or not classes or not _has_a_head(strategy, classes):
                return
            self._labels = labels
        plugin = ClassIncrementalPlugin()
        plugin.is_active = is_known
        plugin.before_training(strategy)  # which adds it to the strategy's plugins


def _is_resumed(strategy: SupervisedTemplate) -> bool:
    """Return whether it starts within the stream, and with tasks other than pretraining data."""
    plugin = plugin_of(strategy)
    has_tasks = plugin is not None and max(plugin.core.labels, default=-1) >= 0
    return has_tasks and _whole(strategy.experience).current_experience > 0


def _whole(experience: Any) -> Any:
    """Return the experience that an online one was cut from, or else the experience itself."""
    origin = getattr(experience, "origin_experience", None) if is_online(experience) else None
    return origin or experience


def _contents(experience: Any) -> tuple[set[int], set[int]]:
    whole = _whole(experience)
    return set(task_labels_of(whole)), classes_of(whole) or set()


def _has_a_head(strategy: SupervisedTemplate, classes: set[int]) -> bool:
    try:
        find_head(strategy, strategy.experience.dataset, classes, None)
    except InputError:
        return False
    return True
