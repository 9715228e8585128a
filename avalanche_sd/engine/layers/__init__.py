"""Finds the layers of a model whose weight updates can be projected."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from avalanche_sd.engine.layers.attention import attention_layers
from avalanche_sd.engine.layers.base import Layer
from avalanche_sd.engine.layers.conv import Conv
from avalanche_sd.engine.layers.linear import Linear, TransposedLinear
from avalanche_sd.engine.layers.registered import Registered
from avalanche_sd.utils.module_tree import modules_of

__all__ = ["Layer", "add_callers", "find_layers"]


def find_layers(model: nn.Module) -> dict[str, Layer]:
    """Return the model's projectable layers by name.

    A weight that several modules share is listed once, under the first of them.
    """
    by_weight: dict[int, Layer] = {}
    for name, module in modules_of(model).items():
        for layer in _layers_of(name, module):
            if not layer.weight.is_complex():
                by_weight.setdefault(id(layer.weight), layer)
    owners = Counter(id(layer.bias) for layer in by_weight.values())
    for layer in by_weight.values():
        # A shared bias cannot be a column of two weight matrices, so neither layer includes it.
        if owners[id(layer.bias)] > 1:
            layer.bias = None
    return {layer.name: layer for layer in by_weight.values()}


def add_callers(
    layers: dict[str, Layer], model: nn.Module, callers: Mapping[str, Iterable[str]]
) -> dict[str, Layer]:
    """Tell each layer which further modules apply its weight, and return the layers."""
    modules = modules_of(model) if callers else {}
    for name in layers.keys() & callers.keys():
        others = (modules[other] for other in callers[name] if other in modules)
        layers[name].callers = list(dict.fromkeys([*layers[name].callers, *others]))
    return layers


def _layers_of(name: str, module: nn.Module) -> Iterator[Layer]:
    if registered := Registered.of(name, module):
        yield registered
    elif isinstance(module, nn.MultiheadAttention):
        yield from attention_layers(name, module)
    elif module._parameters.get("weight") is None:
        return  # there is no weight, or it is computed by a parametrization
    elif isinstance(module, nn.Linear):
        yield Linear(name, module)
    elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        yield Conv(name, module)
    elif TransposedLinear.suits(module):
        yield TransposedLinear(name, module)
