"""The one way in which a layer computes with other weights than its own."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.layers import Layer
from avalanche_sd.maths.precision import exact_products


class WeightOverride:
    """Makes a layer compute with ``effective_parameters()``, in each call that applies its weight.

    That is a call of its own module, or of one that passes the weight to a function itself, as
    timm's BEiT does. They are computed anew in each call, so an optimizer may step in between.
    """

    #: Whether a copy of the model, such as a teacher, computes with them too.
    follows_copies: ClassVar[bool] = False
    is_active = True
    #: The module whose call has put them in place.
    _outermost: nn.Module | None = None

    def __init__(self, layer: Layer) -> None:
        self.layer, self._outermost = layer, None

    def effective_parameters(self) -> Sequence[Tensor]:
        """Return the tensors that take the place of ``layer.parameters``."""
        raise NotImplementedError

    def hook(self) -> list[RemovableHandle]:
        """Hook the layer's callers. Whoever gets the handles decides how long that lasts."""
        before: Any = self.before if self.follows_copies else LocalHook(self.before)
        after: Any = self.after if self.follows_copies else LocalHook(self.after)
        return [
            handle
            for caller in self.layer.callers
            for handle in (
                caller.register_forward_pre_hook(before, with_kwargs=True),
                caller.register_forward_hook(after, prepend=True, always_call=True),
            )
        ]

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.restore)
            for handle in self.hook():
                stack.enter_context(handle)
            yield

    @torch.no_grad()
    def folded(self) -> list[tuple[Tensor, Tensor]]:
        """Return each of the layer's parameters with the value that it computes with."""
        return list(zip(self.layer.parameters, self._exact_parameters(), strict=True))

    def restore(self) -> None:
        """Give the module its own parameters back, in case an interrupt has skipped ``after``."""
        if self._outermost is not None:
            self._outermost = None
            self._put(self.layer.parameters)

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.is_active and (self._outermost is None or self._outermost is module):
            self._outermost = module
            self._put(self._exact_parameters())

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._outermost is module:
            self.restore()

    def _exact_parameters(self) -> Sequence[Tensor]:
        with exact_products(self.layer.weight.device):
            return self.effective_parameters()

    def _put(self, tensors: Sequence[Any]) -> None:
        # Attribute assignment accepts only an `nn.Parameter`, and `functional_call` would run the
        # hooks again.
        self.layer.module._parameters.update(zip(self.layer.attributes, tensors, strict=True))
