"""Runs a model's training steps through ``torch.compile``."""

from contextlib import ExitStack
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config.imports import summary
from avalanche_sd.utils.patching import overriding


class Compilation(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Compiles the training passes only. The others are too few to repay it.

    The model keeps its class and the names of its parameters, so checkpoints are as without it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._step = ExitStack()

    def before_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        # Each task has graphs of its own, and the compiler gives up once it holds eight.
        torch.compiler.reset()
        # With dynamic shapes, a batch's kernels would depend on which batches came before it.
        self._forward = torch.compile(strategy.model.forward, dynamic=False)

    def before_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._step.enter_context(overriding(strategy.model, forward=self._forward))

    def after_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._step.close()


def check_compiler(device: torch.device) -> None:
    """Raise ``InputError`` if this machine cannot compile for the device."""
    try:
        torch.compile(torch.sin)(torch.zeros(2, device=device))
    except RuntimeError as error:
        raise InputError(
            f"train.compile: torch.compile does not work on {device} here ({summary(error)}). It "
            "needs a C++ compiler, and Triton for a GPU. Install those, or set train.compile=false."
        ) from error
