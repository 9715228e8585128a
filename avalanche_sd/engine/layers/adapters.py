"""Finds LoRA adapters, ``B A x``, by peft's module names ``lora_A`` and ``lora_B``.

Adapters need special treatment. ``B`` has so few inputs that any data would span them all, so
projecting it as usual would stop the adapter from ever learning. But while ``B`` is still zero, the
remembered input directions can be projected out of ``A`` without changing any output. Those inputs
then reach ``B`` as zeros, and its weight needs no protection of its own.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from avalanche_sd.engine.layers.base import Layer

_DOWN = re.compile(r"(^|\.)lora_A(?=(\.[^.]+)?$)")


class Adapter(NamedTuple):
    """A LoRA adapter's down-projection ``A`` and up-projection ``B``."""

    down: Layer
    up: Layer

    @property
    def is_fresh(self) -> bool:
        """Whether ``B`` is still zero, as it is at initialisation."""
        return not self.up.weight.any()

    @property
    def prefix(self) -> str:
        """The start of the names of all that belongs to the adapted layer."""
        return self.down.name[: self.down.name.rindex("lora_A")]


def adapters_in(layers: Mapping[str, Layer]) -> Iterator[Adapter]:
    """Yield the adapters that have both halves in ``layers`` and no bias in ``A``."""
    for name, down in layers.items():
        partner = _DOWN.sub(r"\1lora_B", name)
        if partner != name and partner in layers and down.bias is None:
            yield Adapter(down, layers[partner])


def fresh_adapters_in(layers: Mapping[str, Layer]) -> list[Adapter]:
    """Return the adapters whose ``B`` is still zero, as it is at initialisation."""
    return [adapter for adapter in adapters_in(layers) if adapter.is_fresh]
