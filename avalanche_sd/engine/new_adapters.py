"""Protects the remembered tasks from LoRA adapters that were added or reset after them.

All adapters of a layer have the same input. So a new one takes over the memory of an older one, and
is then treated as if it had been there, at zero, all along.
"""

from dataclasses import replace

from torch import Tensor, nn

from avalanche_sd.engine.layers import Layer, find_layers
from avalanche_sd.engine.layers.adapters import Adapter, adapters_in
from avalanche_sd.engine.method import Method, Rule
from avalanche_sd.engine.selection import included
from avalanche_sd.engine.state import State
from avalanche_sd.errors import InputError
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.tensors import to_cpu_float64
from avalanche_sd.utils.module_tree import names_by_id


def with_new_adapters(
    state: State, model: nn.Module, method: Method, rule: Rule, depends_on_task: bool, refuse: bool
) -> State:
    """Return the state with the model's new adapters in it, or ``state`` itself if it has none.

    Args:
        depends_on_task: Whether each task computes with weights of its own, as under TRGP.
        refuse: Whether to raise ``InputError`` for an adapter that cannot be protected.
    """
    layers = find_layers(model)
    adapters = [each for each in adapters_in(layers) if each.up.weight.requires_grad]
    if not (adapters and state.tasks):
        return state
    allowed, names = {layer.name for layer in included(model, method)}, names_by_id(model)
    protected, memories, held = state.protected(model), dict(state.layers), set(state.held)
    for adapter in adapters:
        down, up = adapter
        if not {down.name, up.name} <= allowed:
            continue
        if down.name in state.layers:
            used = max(
                (each["basis"].shape[1] for each in state.layers.get(up.name, ())), default=0
            )
            if used > (up.bias is not None) and adapter.is_fresh:  # it was merged and reset
                if depends_on_task and state.tasks > 1:
                    raise InputError(
                        f"The adapter {down.name!r} was reset, but earlier tasks have scaled its "
                        "weights, which merging does not keep. Add a new adapter for each task."
                    )
                del memories[up.name]
            continue
        own = {names[id(each)] for layer in adapter for each in layer.parameters}
        if not any(name.startswith(adapter.prefix) for name in protected):
            continue  # no remembered task uses the adapted layer
        source = _sibling(adapter, layers, state)
        if source and (adapter.is_fresh or _avoids(down, rule.constrain(memories[source][0]))):
            memories[down.name] = memories[source]
            held -= own
        elif refuse and not own & held:
            raise InputError(
                f"The adapter {down.name!r} took no part in the remembered tasks, and training it "
                "would change their outputs. Activate it before remember, or add it with lora_B "
                "at zero beside an adapter that was trainable then, or put it in exclude."
            )
    if memories.keys() == state.layers.keys():
        return state
    ordered = {name: memories[name] for name in layers if name in memories}
    return replace(state, layers=ordered, held=frozenset(held))


def _sibling(adapter: Adapter, layers: dict[str, Layer], state: State) -> str | None:
    """Return the remembered ``A`` of the same layer that has the largest basis."""
    siblings = [
        down.name
        for down, _ in adapters_in(layers)
        if down.name in state.layers and down.name.startswith(f"{adapter.prefix}lora_A")
        if (down.groups, down.size) == (adapter.down.groups, adapter.down.size)
    ]
    return max(siblings, key=lambda name: state.layers[name][0]["basis"].shape[1], default=None)


def _avoids(down: Layer, constraint: Constraint) -> bool:
    """Return whether ``A`` has been trained under this constraint, as in a resumed task."""
    rows: Tensor = to_cpu_float64(down.join([down.weight])[0])
    if not len(constraint.strengths):
        return True
    strongest = constraint.basis[:, constraint.strengths >= 0.99 * constraint.strengths.max()]
    return bool((rows @ strongest).square().mean() < 1e-2 * rows.square().mean())
