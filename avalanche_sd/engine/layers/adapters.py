"""LoRA adapters, ``B A x``, found by the names that peft gives their halves.

``B`` has so few inputs that any data would fill them, and the adapter could never start. But
while ``B`` is zero, ``A`` can be turned away from the remembered inputs without changing an
output. Those inputs then reach ``B`` as zeros, and it needs no protection of its own.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from avalanche_sd.engine.layers.base import Layer

_DOWN = re.compile(r"(^|\.)lora_A(?=(\.[^.]+)?$)")


class Adapter(NamedTuple):
    down: Layer
    up: Layer


def adapters_in(layers: Mapping[str, Layer]) -> Iterator[Adapter]:
    for name, down in layers.items():
        partner = _DOWN.sub(r"\1lora_B", name)
        if partner != name and partner in layers and down.bias is None:
            yield Adapter(down, layers[partner])


def fresh_adapters_in(layers: Mapping[str, Layer]) -> list[Adapter]:
    return [adapter for adapter in adapters_in(layers) if not adapter.up.weight.any()]
