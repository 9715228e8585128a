"""Prepares new LoRA adapters, as ``engine/layers/adapters.py`` explains, and checks old ones."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.engine.layers import Layer
from avalanche_sd.engine.layers.adapters import adapters_in
from avalanche_sd.errors import InputError, setting
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.tensors import to_cpu_float64
from avalanche_sd.utils.module_tree import modules_of, owner_of


class AdapterCheck:
    """Refuses a step while peft has switched off an adapter that a remembered task computes with.

    Args:
        protected: The names of the projected layers and of the frozen tensors.
    """

    def __init__(self, model: nn.Module, layers: Mapping[str, Layer], protected: Iterable[str]):
        modules = modules_of(model)
        self._adapters = {each.down.name: each for each in adapters_in(layers)}
        #: By the name of a protected part, the peft layer that holds it, and its adapter's name.
        self._remembered: dict[str, tuple[Any, str]] = {}
        for name in protected:  # such as query.lora_A.default or head.modules_to_save.default.bias
            for part in (name, owner_of(name)):
                table, owner = modules.get(owner_of(part)), modules.get(owner_of(owner_of(part)))
                is_table = isinstance(table, nn.ModuleDict | nn.ParameterDict)
                if is_table and hasattr(owner, "active_adapters") and ".lora_B." not in part:
                    self._remembered[part] = owner, part.rpartition(".")[2]

    def check_active(self) -> None:
        for name, (owner, adapter) in self._remembered.items():
            if adapter in owner.active_adapters or adapter in getattr(owner, "merged_adapters", ()):
                continue
            if name not in self._adapters or not self._adapters[name].is_fresh:
                raise InputError(
                    f"A remembered task computes with the adapter {adapter!r}, but it is no longer "
                    f"active in {owner_of(owner_of(name))!r}, so that task is lost. Go back with "
                    f"model.set_adapter({adapter!r}), and call set_adapter with all adapters on "
                    "each LoraLayer of the model. To switch adapters by task instead, leave them "
                    f"unprotected with {setting('method.exclude', f'*.{adapter}')}."
                )


@torch.no_grad()
def project_zero_init_lora(
    layers: Mapping[str, Layer], constraints: Mapping[str, Sequence[Constraint]]
) -> list[Tensor]:
    """Project the protected directions out of ``A``, in each adapter whose ``B`` is zero.

    This modifies ``A`` in place. If its basis spans all its inputs, nothing would be left of it, so
    the adapter is skipped. Returns the parameters of ``B`` in those adapters, which the caller must
    keep frozen.
    """
    stuck = []
    for adapter in adapters_in(layers):
        down, up = adapter
        if down.name not in constraints or not adapter.is_fresh:
            continue
        bases = [constraint.basis for constraint in constraints[down.name]]
        if any(basis.shape[1] == len(basis) for basis in bases):
            stuck += up.parameters
            continue
        groups = zip(to_cpu_float64(down.join([down.weight])), bases, strict=True)
        projected = torch.stack([rows - rows @ basis @ basis.T for rows, basis in groups])
        down.weight.copy_(down.split(projected, like=[down.weight])[0])
    return stuck
