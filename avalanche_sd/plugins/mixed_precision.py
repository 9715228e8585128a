"""Mixed-precision training for any strategy."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.templates.update_type import MetaUpdate
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.utils._pytree import tree_map_only

from avalanche_sd.engine.installed import Installed, Scope
from avalanche_sd.errors import InputError
from avalanche_sd.utils.patching import overriding


class MixedPrecision(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Runs the model under ``torch.autocast`` in each training step.

    The model returns float32 outputs, so losses and metrics are computed as they are without this
    plugin. Weights, gradients, evaluation and all that happens between steps stay in float32.

    Args:
        dtype: ``torch.bfloat16``, or ``torch.float16``, for which the loss is scaled by a
            ``GradScaler``. Other plugins see the unscaled loss and gradients. If the gradients
            overflow, they are set to zero and the optimizer's step is skipped.
    """

    def __init__(self, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        if dtype not in (torch.bfloat16, torch.float16):
            raise InputError(
                f"MixedPrecision takes torch.bfloat16 or torch.float16, not {dtype!r}. To train "
                "in float32, leave the plugin out."
            )
        self.dtype, self._installed = dtype, Installed()
        #: The scaler's state between epochs. It outlasts an experience, which may be one batch.
        self._scaler_state: dict[str, Any] = {}

    @property
    def scales_loss(self) -> bool:
        return self.dtype == torch.float16

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the gradient scaler, which is empty under bfloat16."""
        return dict(self._scaler_state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scaler_state = dict(state)

    def before_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if precision_of(strategy) is not self:
            raise InputError("A strategy takes one MixedPrecision, but this has two. Drop one.")
        self.check(strategy)
        # Callbacks alone could not clean up after an error, or come before and after all others.
        self._installed.close(Scope.STRATEGY)
        wrapper = partial(_training_epoch, strategy)
        self._installed.wrap(Scope.STRATEGY, strategy, "training_epoch", wrapper)

    def after_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._installed.close(Scope.STRATEGY)

    def check(self, strategy: SupervisedTemplate) -> None:
        """Raise ``InputError`` if the strategy, its model or its device cannot train like this."""
        name = str(self.dtype).removeprefix("torch.")
        if not computes_in(strategy.device, self.dtype):
            raise InputError(
                f"The device {strategy.device} cannot train in {name}. Choose another precision, "
                "or another device."
            )
        trained = (each.dtype for each in strategy.model.parameters() if each.requires_grad)
        if other := next((dtype for dtype in trained if dtype != torch.float32), None):
            raise InputError(
                f"Mixed precision needs float32 weights, but the model trains {other} ones. Call "
                "model.float(), or train without mixed precision."
            )
        if self.scales_loss and isinstance(strategy, MetaUpdate):
            raise InputError(
                f"{type(strategy).__name__} runs its own backward passes, whose loss cannot be "
                "scaled as float16 needs. Use bfloat16."
            )


def precision_of(strategy: SupervisedTemplate) -> MixedPrecision | None:
    return next((each for each in strategy.plugins if isinstance(each, MixedPrecision)), None)


def computes_in(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether autocast can use this type on the device."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.amp.autocast_mode.is_autocast_available(device.type)


def _training_epoch(strategy: SupervisedTemplate, epoch: Callable[..., Any], **kwargs: Any) -> Any:
    """Run the strategy's own epoch, with its steps in the precision of its plugin."""
    plugin = precision_of(strategy)
    if plugin is None:  # it was taken out after an error
        return epoch(**kwargs)
    with ExitStack() as stack:
        _autocast_steps(strategy, plugin.dtype, stack)
        if plugin.scales_loss:
            scaler = GradScaler(strategy.device.type)
            scaler.load_state_dict(plugin.state_dict() or scaler.state_dict())
            stack.callback(lambda: plugin.load_state_dict(scaler.state_dict()))
            _scale_losses(strategy, scaler, stack)
        return epoch(**kwargs)


def _autocast_steps(strategy: SupervisedTemplate, dtype: torch.dtype, stack: ExitStack) -> None:
    """Put the model under autocast, between the callbacks that begin and end each iteration.

    It is the model's ``forward`` that is replaced, since some strategies never call their own.
    """
    begin, end = strategy._before_training_iteration, strategy._after_training_iteration
    step = stack.enter_context(ExitStack())

    def begin_step(**kwargs: Any) -> None:
        begin(**kwargs)
        forward = partial(_autocast, strategy.model.forward, strategy.device.type, dtype)
        step.enter_context(overriding(strategy.model, forward=forward))

    def end_step(**kwargs: Any) -> None:
        step.close()
        end(**kwargs)

    stack.enter_context(
        overriding(
            strategy, _before_training_iteration=begin_step, _after_training_iteration=end_step
        )
    )


def _autocast(
    forward: Callable[..., Any], device: str, dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device, dtype):
        output = forward(*args, **kwargs)
    return tree_map_only(Tensor, lambda each: each.float() if each.dtype == dtype else each, output)


def _scale_losses(strategy: SupervisedTemplate, scaler: GradScaler, stack: ExitStack) -> None:
    """Scale the loss after the last ``before_backward``, and undo that before the next callback."""
    before, after = strategy._before_backward, strategy._after_backward
    optimizer_step, loss, has_overflowed = strategy.optimizer_step, None, False

    def scale(**kwargs: Any) -> None:
        nonlocal loss
        before(**kwargs)
        loss, strategy.loss = strategy.loss, scaler.scale(strategy.loss)
        for group in strategy.optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:  # a plugin has run a backward pass of its own
                    parameter.grad = scaler.scale(parameter.grad)

    def unscale(**kwargs: Any) -> None:
        nonlocal has_overflowed
        strategy.loss, old_scale = loss, scaler.get_scale()
        scaler.unscale_(strategy.optimizer)
        scaler.update()
        has_overflowed = scaler.get_scale() < old_scale
        if has_overflowed:  # plugins such as SI would keep the infinite values for good
            strategy.optimizer.zero_grad(set_to_none=False)
        after(**kwargs)

    def step_if_finite(**kwargs: Any) -> None:
        if not has_overflowed:
            optimizer_step(**kwargs)

    stack.enter_context(
        overriding(
            strategy, _before_backward=scale, _after_backward=unscale, optimizer_step=step_if_finite
        )
    )
