"""From one task's batches to the next state."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from avalanche_sd.engine.batches.runner import BatchRunner, nothing_arrived
from avalanche_sd.engine.capture import Captured, capture
from avalanche_sd.engine.layers import Layer, find_layers
from avalanche_sd.engine.layers.adapters import fresh_adapters_in
from avalanche_sd.engine.method import Memory, Method, Position, Rule
from avalanche_sd.engine.selection import included
from avalanche_sd.engine.state import State
from avalanche_sd.errors import NumericalError, ProjectionWarning, abridge
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.methods.adam_nscl import AdamNSCLMethod
from avalanche_sd.methods.decoupling import Decoupled
from avalanche_sd.methods.extensions.norm_ewc import Fisher
from avalanche_sd.methods.trgp.scaling import is_scaling
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.module_tree import names_by_id, owner_of, parameters_of


def remembered(
    state: State,
    method: Rule,
    runner: BatchRunner,
    batches: Iterable[Any],
    stream_length: int | None,
) -> State:
    """``state``, grown by one task. It is not changed, nor are the model's parameters."""
    base = method.base if isinstance(method, Decoupled) else method
    assert isinstance(base, Method)
    model, peers = runner.model, Peers(runner.model)
    tracked = [
        layer
        for layer in included(model, base)
        if layer.name in state.layers or layer.weight.requires_grad
    ]
    options: dict[str, Any] = {"dense": base.needs_dense_covariance}
    fisher = Fisher(model, base)
    if isinstance(base, AdamNSCLMethod):
        options["average_batches"] = base.average_batches
    if fisher.parameters:
        options["differentiate"] = fisher.observe

    peers.share_buffers(model)
    with peers.fail_together():
        captured = capture(runner, tracked, batches, **options)
    captured = captured.pooled(peers)
    if not captured.covariances and not captured.others:
        raise nothing_arrived()

    held, projected = _divide(state, model, captured)
    for _, up in fresh_adapters_in(projected):
        captured.covariances[up.name] = _of_the_bias_alone(up)
    positions = [Position(name, state.tasks, stream_length) for name in projected]
    memories = {**state.layers, **_memories(state, method, captured, positions, peers)}
    state = replace(
        state,
        tasks=state.tasks + 1,
        layers={name: memories[name] for name in find_layers(model) if name in memories},
        held=frozenset(held),
        anchors=fisher.merged(state.anchors, peers),
    )
    _warn_of_unseen(model, captured.called, state.protected(model))
    return state


def _divide(
    state: State, model: nn.Module, captured: Captured
) -> tuple[set[str], dict[str, Layer]]:
    """All that is held still from now on, and the layers whose memory grows."""
    names, layers = names_by_id(model), find_layers(model)
    ran = {name: layer for name, layer in layers.items() if name in captured.covariances}
    used = captured.others | {
        names[id(part)] for layer in ran.values() for part in layer.parameters
    }
    held = set(state.held | captured.others | _aliases(model, used))
    for name, layer in layers.items():
        own = {names[id(part)] for part in layer.parameters}
        if own & held and (name in ran or name in state.layers):
            held |= own  # some use of it cannot be protected by projection
            ran.pop(name, None)
    return held, ran


def _aliases(model: nn.Module, used: Collection[str]) -> set[str]:
    """Distinct parameters that are one piece of memory, so that a step of one moves the other."""
    places = {name: part.data_ptr() for name, part in parameters_of(model).items()}
    owners = Counter(places.values())
    shared = {places[name] for name in used if places.get(name) and owners[places[name]] > 1}
    return {name for name, place in places.items() if place in shared}


def _of_the_bias_alone(layer: Layer) -> list[Covariance]:
    row = torch.zeros(1, layer.size, dtype=torch.float64)
    row[0, -1] = layer.bias is not None
    return [Covariance.of(row)] * layer.groups


def _memories(
    state: State, method: Rule, captured: Captured, positions: list[Position], peers: Peers
) -> Mapping[str, list[Memory]]:
    """Each layer is decomposed on one rank, so that all get the very same basis."""
    memories = {}
    with peers.fail_together():
        for at in positions[peers.rank :: peers.count]:
            groups = captured.covariances.pop(at.layer)
            before = state.layers.get(at.layer) or [method.empty(groups[0].size)] * len(groups)
            try:
                memories[at.layer] = [
                    method.remember(memory, covariance, at)
                    for memory, covariance in zip(before, groups, strict=True)
                ]
            except NumericalError as error:
                raise NumericalError(
                    f"Layer {at.layer!r}: {error}. Nothing was remembered; try other samples."
                ) from error
    return {
        at.layer: peers.broadcast(index % peers.count, memories.get(at.layer))
        for index, at in enumerate(positions)
    }


def _warn_of_unseen(model: nn.Module, called: Collection[str], seen: Collection[str]) -> None:
    """A cache, a scripted function or a kernel of its own can hide a parameter's use."""
    unseen = [
        name
        for name, part in parameters_of(model).items()
        if part.requires_grad and owner_of(name) in called
        if name not in seen and not is_scaling(name)
    ]
    if unseen:
        warnings.warn(
            f"{abridge(unseen)} stay free: their modules ran, but were not seen to use them. If "
            "remembered outputs do depend on them, call requires_grad_(False) on them.",
            ProjectionWarning,
            stacklevel=2,
        )
