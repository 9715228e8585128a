"""Lets a layer compute with other tensors in place of its parameters, by hooks."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.layers.base import Layer


def put(layer: Layer, tensors: Sequence[Any]) -> None:
    """Make these the module's weight and bias. ``layer.parameters`` stay the real ones."""
    # Write to `_parameters` directly: attribute assignment accepts only an `nn.Parameter`, and
    # `functional_call` would run the hooks again.
    layer.module._parameters.update(zip(layer.attributes, tensors, strict=True))


def around_calls(
    layer: Layer, before: Callable[..., Any], after: Callable[..., Any]
) -> list[RemovableHandle]:
    """Hook each call that applies the layer. ``after`` runs even if the call raises an error."""
    return [
        layer.caller.register_forward_pre_hook(before, with_kwargs=True),
        layer.caller.register_forward_hook(after, prepend=True, always_call=True),
    ]
