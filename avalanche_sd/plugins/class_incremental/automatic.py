"""Adds the plugin to a projecting strategy whose stream turns out to be class-incremental."""

import warnings
from typing import Any

from avalanche.models import DynamicModule, TrainEvalModel
from avalanche.training import plugins
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.engine.core import Core
from avalanche_sd.errors import InputError, ProjectionWarning
from avalanche_sd.plugins.class_incremental.features import head_named
from avalanche_sd.plugins.class_incremental.finding import find_head
from avalanche_sd.plugins.class_incremental.head import Head
from avalanche_sd.plugins.class_incremental.plugin import ClassIncrementalPlugin, classifier_of
from avalanche_sd.plugins.strategy_access import is_stock
from avalanche_sd.streams.scenario import (
    classes_of,
    is_online,
    scenario_of,
    task_labels_of,
    whole_stream,
)

#: These keep the head right by themselves, and so do all plugins with a ``storage_policy``.
_HEAD_KEEPERS = (
    plugins.AGEMPlugin,
    plugins.CWRStarPlugin,
    plugins.GEMPlugin,
    plugins.GSS_greedyPlugin,
    plugins.GenerativeReplayPlugin,
)


class AutomaticChoice:
    """Decides before each experience, from the labels of its whole stream.

    A lazy stream does not show what will come, and another stream may follow one that is known. So
    while new classes are possible, the plugin gathers statistics, and acts once they arrive.
    """

    def __init__(self, core: Core) -> None:
        self._core, self._has_warned = core, False
        #: The task labels of the first experience.
        self.labels: set[int] | None = None
        #: The plugin that the last strategy had. Another strategy for the same model takes it over.
        self._last: ClassIncrementalPlugin | None = None

    def before_training(self, strategy: SupervisedTemplate) -> None:
        is_same_model = self._core.protection.bound is strategy.model
        if self._last is not None and is_same_model and classifier_of(strategy) is None:
            self._last.before_training(strategy)

    def after_training(self, strategy: SupervisedTemplate) -> None:
        self._last = classifier_of(strategy)

    def before_experience(self, strategy: SupervisedTemplate) -> None:
        plugin, experience = classifier_of(strategy), _whole(strategy.experience)
        is_settled = experience is not strategy.experience and self.labels is not None
        if (plugin and plugin.is_active) or (
            is_settled and not strategy.experience.is_first_subexp
        ):
            return
        if _has_its_own_way(strategy):
            return
        labels, classes = set(task_labels_of(experience)), classes_of(experience) or set()
        self.labels = labels if self.labels is None else self.labels
        stream = whole_stream(experience)
        scenario = scenario_of(stream) if stream is not None and len(stream) > 1 else None
        is_midway = scenario is not None and experience.current_experience > 0
        if scenario == "class-incremental":
            if plugin or not (is_midway and self._lacks_statistics(strategy)):
                _start(strategy, plugin, is_active=True)
        elif scenario == "task-incremental" or len(labels | self.labels) > 1 or not classes:
            if plugin is not None:
                strategy.plugins = [each for each in strategy.plugins if each is not plugin]
        elif plugin is not None:
            if plugin.classes and classes - plugin.classes and not is_midway:
                _start(strategy, plugin, is_active=True)
        elif not strategy.clock.train_exp_counter:
            known = set().union(*(classes_of(each) or () for each in stream)) if scenario else ()
            if _has_room(strategy, classes, len(known)):
                _start(strategy, None, is_active=False)

    def _lacks_statistics(self, strategy: SupervisedTemplate) -> bool:
        """Return whether earlier experiences of the stream have trained without the plugin."""
        if not strategy.clock.train_exp_counter:
            if max(self._core.labels, default=-1) < 0:  # at most pretraining data is remembered
                return False
            raise InputError(
                "The projector remembers earlier experiences of this class-incremental stream, but "
                "their class statistics are missing. Resume with save_checkpoint and "
                "load_checkpoint, pass a ClassIncrementalPlugin with its state loaded, or pass "
                "class_incremental=False."
            )
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "This stream is class-incremental, but its first experiences were trained without "
                "ClassIncrementalPlugin, so the rest are too, and the head will forget. Train from "
                "the start, or pass class_incremental=False.",
                ProjectionWarning,
                stacklevel=2,
            )
        return True


def _start(
    strategy: SupervisedTemplate, plugin: ClassIncrementalPlugin | None, is_active: bool
) -> None:
    """Give the plugin the callbacks of this experience, for which its turn has passed."""
    if plugin is None:
        plugin = ClassIncrementalPlugin()
        plugin.before_training(strategy)  # which adds it to the strategy's plugins
    plugin.is_active = is_active
    plugin.before_training_exp(strategy)


def _has_its_own_way(strategy: SupervisedTemplate) -> bool:
    """Return whether the strategy is another's, and has its own way to predict old classes."""
    if hasattr(strategy, "projector"):
        return False
    return (
        not is_stock(strategy, "forward", "criterion", "training_epoch", "train_dataset_adaptation")
        or any(isinstance(each, TrainEvalModel) for each in strategy.model.modules())
        or any(
            isinstance(each, _HEAD_KEEPERS) or hasattr(each, "storage_policy")
            for each in strategy.plugins
        )
    )


def _whole(experience: Any) -> Any:
    """Return the experience that an online one was cut from, or else the experience itself."""
    origin = getattr(experience, "origin_experience", None) if is_online(experience) else None
    return origin or experience


def _has_room(strategy: SupervisedTemplate, classes: set[int], known: int) -> bool:
    """Return whether the model has a head that can take more than the ``known`` classes."""
    try:
        name = find_head(strategy, strategy.experience.dataset, classes, None)
    except InputError:
        return False
    module = head_named(strategy.model, name)
    return isinstance(module, DynamicModule) or Head(module).rows > known
