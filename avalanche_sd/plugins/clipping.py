"""Limits the norm of the gradient that a strategy's optimizer applies."""

from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from avalanche_sd.plugins.projection import plugin_of


def clip_each_step(strategy: SupervisedTemplate, max_norm: float) -> RemovableHandle:
    """Clip in the optimizer's step, until the handle is removed. A projector must attach first.

    No callback comes late enough: the step's own hooks add penalties and apply the constraints.
    """
    plugin = plugin_of(strategy)

    def clip(optimizer: Optimizer, *_: Any) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if plugin is None:
            gradients = [each.grad for each in parameters if each.grad is not None]
        else:
            gradients = plugin.core.guard.applied_gradients(plugin.core.attached(optimizer))
        clip_grads_with_norm_(parameters, max_norm, get_total_norm(gradients))

    return strategy.optimizer.register_step_pre_hook(torch.compiler.disable(clip))
