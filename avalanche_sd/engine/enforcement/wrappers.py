"""Checks optimizer wrappers, such as Lookahead, that may write weights of their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from avalanche_sd.engine.installed import Installed, Scope
from avalanche_sd.errors import InputError


class WrapperCheck:
    """Refuses what a wrapper writes after its inner step, once it has outlived a ``remember``.

    A wrapper that was built after the last ``remember`` only mixes weights that all keep the
    remembered outputs. An older one may hold weights from before, so its write is undone.
    """

    def __init__(self, installed: Installed, wrapper: Any, inner: Optimizer) -> None:
        #: Whether a task has been remembered since the wrapper was attached.
        self.is_stale = False
        self.wrapper = wrapper
        self._projected: list[tuple[Tensor, Tensor]] = []
        handle = inner.register_step_post_hook(self._after_inner_step)
        installed.hooks(Scope.ATTACHMENT, [handle], is_copied=False)
        installed.wrap(Scope.ATTACHMENT, wrapper, "step", self._checked_step, is_copied=False)

    def _after_inner_step(self, inner: Optimizer, *_: Any) -> None:
        groups = inner.param_groups if self.is_stale else []
        self._projected = [(p, p.detach().clone()) for group in groups for p in group["params"]]

    def _checked_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._projected = []
        result = step(*args, **kwargs)
        pairs, self._projected = self._projected, []
        if not all(torch.equal(parameter, values) for parameter, values in pairs):
            for parameter, values in pairs:
                parameter.detach().copy_(values)
            raise InputError(
                f"{type(self.wrapper).__name__} writes weights of its own, which date from before "
                "the last remember and would change remembered outputs. That write was undone. "
                "Build the wrapper anew after each remember, and attach it."
            )
        return result
