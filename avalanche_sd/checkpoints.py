"""Checkpoints of a strategy between experiences.

Avalanche's own checkpoints pickle the whole strategy. That fails on a fresh install, and loading
one runs code from it. These hold only tensors and plain data.
"""

import json
import os
import warnings
from collections.abc import Iterable, Sized
from itertools import islice
from pathlib import Path
from typing import Any

from avalanche.models import DynamicModule
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import nn

from avalanche_sd.errors import InputError, abridge
from avalanche_sd.metrics import AccuracyMatrix
from avalanche_sd.plugins import other_state
from avalanche_sd.plugins.backlog import DEFAULT_INTERVAL
from avalanche_sd.plugins.class_incremental.plugin import ClassIncrementalPlugin, classifier_of
from avalanche_sd.plugins.data_record import DataRecord, recorded
from avalanche_sd.plugins.mixed_precision import MixedPrecision, precision_of
from avalanche_sd.plugins.projection import ProjectionPlugin, plugin_of
from avalanche_sd.projector import settings_of
from avalanche_sd.utils import atomic_files, training_state
from avalanche_sd.utils.eval_mode import evaluating
from avalanche_sd.utils.module_tree import unwrapped

__all__ = ["load_checkpoint", "save_checkpoint"]

FORMAT = 1
Location = str | os.PathLike[str]


def save_checkpoint(strategy: SupervisedTemplate, path: Location) -> None:
    """Store all that the strategy's further training depends on, or refuse if that cannot be done.

    Call it after ``train`` has returned. The file is replaced whole or not at all.
    """
    plugin, classifier = plugin_of(strategy), classifier_of(strategy)
    if plugin is not None and plugin.has_backlog:
        raise InputError(
            "The projector has yet to remember the last experiences, and a checkpoint holds no "
            "examples. Save right after the bases are rebuilt."
        )
    if plugin is not None and plugin.core.lifecycle.phases:
        raise InputError("A task is still open. Save after train has returned without an error.")
    if classifier is not None and classifier.has_backlog:
        raise InputError(
            "The class statistics have yet to take in the last experiences, and a checkpoint holds "
            "no examples. Save at a task boundary, or if the stream hides those, each time that "
            f"{DEFAULT_INTERVAL} more examples have trained."
        )
    state = {
        "model": unwrapped(strategy.model).state_dict(),
        "optimizer": training_state.optimizer_state(strategy.optimizer, strategy.model),
        "projector": plugin.projector.state_dict() if plugin else None,
        "classifier": classifier.state_dict() if classifier else None,
        "first_labels": plugin and plugin.choice.labels and sorted(plugin.choice.labels),
        "others": _states_of_others(strategy),
        "settings": _settings(strategy),
        "experiences": _record_of(strategy).fingerprints,
        "clock": dict(vars(strategy.clock)),
        "generators": training_state.generator_states(strategy.device),
        "accuracy": [matrix.result() for matrix in _matrices(strategy)],
        "trained": [matrix.trained for matrix in _matrices(strategy)],
        "test_sets": [matrix.test_sets for matrix in _matrices(strategy)],
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    atomic_files.save(Path(path), state, FORMAT)


def load_checkpoint(strategy: SupervisedTemplate, path: Location, stream: Iterable[Any]) -> int:
    """Restore a strategy that is built as the saved one was.

    ``stream`` is the training stream, by which heads are grown again. Returns how many of its
    experiences are done: 0 if there is no such file yet.
    """
    record = _record_of(strategy)
    if not Path(path).exists():
        return 0
    state = atomic_files.load(Path(path), FORMAT, "Load another copy, or choose another path.")
    if not {"clock", "projector"} <= state.keys():
        raise InputError(
            f"{path} was not written by save_checkpoint. If it belongs to a run of the command "
            "line, open its folder with load_run. A projector's state needs load_state_dict."
        )
    plugin = plugin_of(strategy)
    try:
        done = state["clock"]["train_exp_counter"]
        if (plugin is None) != (state["projector"] is None):
            raise ValueError("only one of the two has a projector")
        classifier = _classifier_for(strategy, state.get("classifier"))
        _check_same_experiment(strategy, state, stream, done)
        record.fingerprints = dict(state.get("experiences", {}))
        experiences = iter(stream)
        grow_heads(strategy, islice(experiences, done))
        _grow_as_evaluation_did(strategy, experiences, state["model"])
        if state["optimizer"]["state"].keys() - training_state.names_in(
            strategy.optimizer, strategy.model
        ):
            strategy.make_optimizer()  # training went on after that growth
        if classifier is not None:
            classifier.load_state_dict(state["classifier"])
            classifier.bind(strategy)
        if plugin is not None:
            plugin.choice.labels = set(state.get("first_labels") or ()) or None
            plugin.projector.model = strategy.model
            plugin.projector.load_state_dict(state["projector"])
        unwrapped(strategy.model).load_state_dict(state["model"])
        if classifier is not None:
            classifier.attach(strategy.model)  # format 1 did not keep it in the weights
        training_state.restore_optimizer(strategy.optimizer, strategy.model, state["optimizer"])
        vars(strategy.clock).update({key: state["clock"][key] for key in vars(strategy.clock)})
        for key in ("_choice", "class_incremental"):  # our strategies once had these attributes
            state.get("others", {}).get("strategy", {}).pop(key, None)
        for name, owner in _others(strategy).items() if "others" in state else ():
            other_state.restore(owner, state["others"][name], strategy.device)
        parts = [state[key] for key in ("accuracy", "trained", "test_sets") if key in state]
        for matrix, *own in zip(_matrices(strategy), *parts, strict=False):
            matrix.restore(*own)
        training_state.restore_generators(state["generators"], strategy.device)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} does not fit this strategy: {' '.join(str(error).split())[:300]}\n"
            "Build the model, optimizer and strategy as when it was saved."
        ) from error
    return done


def grow_heads(strategy: SupervisedTemplate, experiences: Iterable[Any]) -> None:
    """Adapt the model and the optimizer to these experiences, as training on them would.

    This also registers the optimizer's parameters with Avalanche, which would otherwise clear
    their state when training goes on.
    """
    strategy.model.to(strategy.device)
    for strategy.experience in experiences:
        strategy.check_model_and_optimizer()
    strategy.experience = None


def _classifier_for(strategy: SupervisedTemplate, saved: Any) -> ClassIncrementalPlugin | None:
    """Return the plugin that takes the saved state. Our strategies may not have added it yet."""
    classifier, plugin = classifier_of(strategy), plugin_of(strategy)
    if saved and classifier is None and plugin is not None and plugin.class_incremental:
        classifier = ClassIncrementalPlugin()
        strategy.plugins = [classifier, *strategy.plugins]
    if (classifier is None) != (saved is None):
        raise ValueError("only one of the two has a ClassIncrementalPlugin")
    return classifier


def _grow_as_evaluation_did(
    strategy: SupervisedTemplate, later: Iterable[Any], saved: dict[str, Any]
) -> None:
    """Add the heads and classes that the saved model got when later tasks were evaluated."""

    def shapes(state: dict[str, Any]) -> dict[str, Any]:
        return {name: getattr(value, "shape", None) for name, value in state.items()}

    model = unwrapped(strategy.model)
    with evaluating(model):
        for strategy.experience in (
            later if any(isinstance(each, DynamicModule) for each in model.modules()) else ()
        ):
            if shapes(model.state_dict()) == shapes(saved):
                break
            strategy.model_adaptation()
    strategy.experience = None


def _others(strategy: SupervisedTemplate) -> dict[str, Any]:
    """Return the strategy and its plugins that are not stored by name, each under a stable key."""
    others: dict[str, Any] = {"strategy": strategy}
    for plugin in strategy.plugins:
        if not _is_covered(plugin):
            others[f"{len(others)} {type(plugin).__name__}"] = plugin
    return others


def _states_of_others(strategy: SupervisedTemplate) -> dict[str, Any]:
    plugin = plugin_of(strategy)
    parts = [strategy, strategy.model, strategy.optimizer, plugin and plugin.projector]
    shared = {id(each) for each in (*parts, *strategy.plugins) if each is not None}
    # Avalanche's own attributes are settings, or are set anew for each experience.
    with warnings.catch_warnings(action="ignore"):
        model = nn.Identity()
        stock = vars(SupervisedTemplate(model=model, optimizer=strategy.optimizer, evaluator=None))
    return {
        name: other_state.state_of(
            owner, type(owner).__name__, shared, skip=stock if owner is strategy else ()
        )
        for name, owner in _others(strategy).items()
    }


def _settings(strategy: SupervisedTemplate) -> dict[str, str]:
    """Return the settings that a resumed run must share with the saved one, as text."""
    plugin, optimizer = plugin_of(strategy), strategy.optimizer
    settings = {
        "optimizer": type(optimizer).__name__,
        **{
            key: value
            for key, value in optimizer.defaults.items()
            if key not in training_state.SPEED_ONLY
        },
        "train_mb_size": strategy.train_mb_size,
        "train_epochs": strategy.train_epochs,
        "plugins": list(_others(strategy))[1:],
        **(settings_of(plugin.projector) if plugin else {}),
    }
    if classifier := classifier_of(strategy):
        settings["classifier"] = classifier.settings.model_dump()
    if precision := precision_of(strategy):
        settings["precision"] = str(precision.dtype)
    return {key: json.dumps(value, default=_number) for key, value in settings.items()}


def _number(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _record_of(strategy: SupervisedTemplate) -> DataRecord:
    """Return the plugin that fingerprints the training data, and add one if there is none."""
    if plugin := plugin_of(strategy):
        return plugin.data_record
    if not any(isinstance(each, DataRecord) for each in strategy.plugins):
        strategy.plugins = [DataRecord(), *strategy.plugins]
    return next(each for each in strategy.plugins if isinstance(each, DataRecord))


def _check_same_experiment(
    strategy: SupervisedTemplate, state: dict[str, Any], stream: Any, done: int
) -> None:
    """Refuse other settings or data than those that the checkpoint records, if it has any."""
    saved, now = state.get("settings", {}), _settings(strategy)
    if (state.get("classifier") or {}).get("format") == 1 and "classifier" in saved:
        # Drift correction was off by default. Such a run goes on with it, unless it is turned off.
        earlier, present = (json.loads(each["classifier"]) for each in (saved, now))
        earlier["drift_ridge"] = earlier["drift_ridge"] or present["drift_ridge"]
        saved["classifier"] = json.dumps(earlier)
    changes = [
        f"{key} was {value} and is {now[key]}"
        for key, value in saved.items()
        if now.get(key, value) != value
    ]
    if isinstance(stream, Sized):  # any other would be used up
        trained = list(islice(iter(stream), done))  # type: ignore[call-overload]
        parts = [(trained[n : n + 1], digest) for n, digest in state.get("experiences", {}).items()]
        parts += [(trained, state["data"])] if state.get("data") else []  # as it was once stored
        if any(recorded(experiences) != digest for experiences, digest in parts):
            changes.append("the stream has other data")
    if changes:
        raise ValueError(f"{abridge(changes)}.")


def _matrices(strategy: SupervisedTemplate) -> list[AccuracyMatrix]:
    return [metric for metric in strategy.evaluator.metrics if isinstance(metric, AccuracyMatrix)]


def _is_covered(plugin: Any) -> bool:
    """Return whether the checkpoint holds the plugin's state, or the plugin has none to keep."""
    kinds = ProjectionPlugin | ClassIncrementalPlugin | EvaluationPlugin | PeriodicEval | Clock
    is_ours = type(plugin).__module__.startswith("avalanche_sd.")
    return (is_ours and not isinstance(plugin, MixedPrecision)) or isinstance(plugin, kinds)
