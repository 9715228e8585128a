"""Checkpoints of a strategy between experiences.

Avalanche's own checkpoints pickle the whole strategy. That fails on a fresh install, and loading
one runs code from it. These hold only tensors and plain data.
"""

import os
import warnings
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.templates.base_sgd import PeriodicEval

from avalanche_sd.errors import InputError, ProjectionWarning, abridge
from avalanche_sd.metrics import AccuracyMatrix
from avalanche_sd.plugins.projection import ProjectionPlugin, plugin_of
from avalanche_sd.utils import atomic_files, training_state
from avalanche_sd.utils.module_tree import unwrapped

__all__ = ["load_checkpoint", "save_checkpoint"]

FORMAT = 1
Location = str | os.PathLike[str]


def save_checkpoint(strategy: SupervisedTemplate, path: Location) -> None:
    """Store the weights, optimizer, projector, clock, generators and ``AccuracyMatrix``.

    Call it after ``train`` has returned. The file is replaced whole or not at all.
    """
    plugin = plugin_of(strategy)
    if plugin is not None and plugin.has_backlog:
        raise InputError(
            "The projector has yet to remember the last experiences, and a checkpoint holds no "
            "examples. Save right after the bases are rebuilt."
        )
    if unsaved := [type(each).__name__ for each in strategy.plugins if not _is_covered(each)]:
        warnings.warn(
            f"The checkpoint holds no state of {abridge(unsaved)}. If that has any, save it "
            "yourself.",
            ProjectionWarning,
            stacklevel=2,
        )
    state = {
        "model": unwrapped(strategy.model).state_dict(),
        "optimizer": training_state.optimizer_state(strategy.optimizer, strategy.model),
        "projector": plugin.projector.state_dict() if plugin else None,
        "clock": dict(vars(strategy.clock)),
        "generators": training_state.generator_states(strategy.device),
        "accuracy": [matrix.result() for matrix in _matrices(strategy)],
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    atomic_files.save(Path(path), state, FORMAT)


def load_checkpoint(strategy: SupervisedTemplate, path: Location, stream: Iterable[Any]) -> int:
    """Restore a strategy that is built as the saved one was.

    ``stream`` is the training stream, by which heads are grown again. Returns how many of its
    experiences are done: 0 if there is no such file yet.
    """
    if not Path(path).exists():
        return 0
    state = atomic_files.load(Path(path), FORMAT, "Load another copy, or delete it to start again.")
    plugin = plugin_of(strategy)
    try:
        done = state["clock"]["train_exp_counter"]
        if (plugin is None) != (state["projector"] is None):
            raise ValueError("only one of the two has a projector")
        grow_heads(strategy, islice(stream, done))
        if plugin is not None:
            plugin.projector.model = strategy.model
            plugin.projector.load_state_dict(state["projector"])
        unwrapped(strategy.model).load_state_dict(state["model"])
        training_state.restore_optimizer(strategy.optimizer, strategy.model, state["optimizer"])
        vars(strategy.clock).update({key: state["clock"][key] for key in vars(strategy.clock)})
        for matrix, rows in zip(_matrices(strategy), state["accuracy"], strict=False):
            matrix.restore(rows)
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


def _matrices(strategy: SupervisedTemplate) -> list[AccuracyMatrix]:
    return [metric for metric in strategy.evaluator.metrics if isinstance(metric, AccuracyMatrix)]


def _is_covered(plugin: Any) -> bool:
    """Return whether the checkpoint holds the plugin's state, or the plugin has none to keep."""
    is_ours = type(plugin).__module__.startswith("avalanche_sd.")
    return is_ours or isinstance(plugin, ProjectionPlugin | EvaluationPlugin | PeriodicEval | Clock)
