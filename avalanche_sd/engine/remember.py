"""Turns one task's batches into the projector's next state."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from avalanche_sd.engine.batches.runner import BatchRunner, nothing_arrived
from avalanche_sd.engine.batches.sampling import TaskData
from avalanche_sd.engine.capture import Captured, capture
from avalanche_sd.engine.capture.budget import Budget
from avalanche_sd.engine.capture.output_gradients import OutputGradients
from avalanche_sd.engine.checks import checked_memory
from avalanche_sd.engine.layers import Layer, find_layers
from avalanche_sd.engine.layers.adapters import adapters_in, fresh_adapters_in
from avalanche_sd.engine.method import Memory, Method, Position, Rule
from avalanche_sd.engine.selection import included
from avalanche_sd.engine.state import State
from avalanche_sd.errors import NumericalError
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.module_tree import names_by_id, parameters_of


def remembered(
    state: State,
    method: Method,
    rule: Rule,
    runner: BatchRunner,
    batches: TaskData,
    *,
    stream_length: int | None,
    output_watchers: Sequence[Callable[[Any], None]],
    added: Collection[str],
    readouts: Sequence[nn.Module],
) -> State:
    """Return ``state`` with one more task in its memories. The model is not changed.

    Args:
        rule: The method itself, or a wrapper around it.
        output_watchers: Each is called with each output, which then has its autograd graph.
        added: The names of the parameters that extensions have added, which are not protected.
        readouts: The modules that are fitted anew after each task, so that their inputs must stay.
    """
    model, peers = runner.model, Peers(runner.model)

    def watch(output: Any) -> None:
        for watcher in output_watchers:
            watcher(output)

    layers, gradients = tracked_layers(state, model, method), None
    budget = Budget(method.needs_dense_covariance)
    if method.uses_output_gradients:
        # What the outputs of an adapter's A mean depends on its B, which may be reset or replaced.
        unsteady = {down.name for down, _ in adapters_in(find_layers(model))}
        steady = (layer for layer in layers if layer.name not in unsteady)
        gradients = OutputGradients(runner, steady, batches.noise(), budget, readouts)
    peers.share_buffers(model)
    with peers.fail_together():
        captured = capture(
            runner,
            layers,
            batches,
            differentiate=watch if output_watchers else None,
            average_batches=method.uses_batch_means,
            budget=budget,
            added=added,
            gradients=gradients,
        )
    captured = captured.pooled(peers)
    if not captured.covariances and not captured.others:
        raise nothing_arrived()

    held, projected = _divide(state, model, captured)
    # Once the remembered inputs are projected out of a new adapter's A, they reach its B as zeros.
    for _, up in fresh_adapters_in(projected):
        captured.covariances[up.name] = _bias_only_covariance(up)
    positions = [Position(name, state.tasks, stream_length) for name in projected]
    grown = _memories(state, rule, captured, positions, peers)
    memories = {**state.layers, **grown}
    return replace(
        state,
        tasks=state.tasks + 1,
        layers={name: memories[name] for name in find_layers(model) if name in memories},
        held=frozenset(held.difference(added)),
        callers={
            name: sorted({*state.callers.get(name, ()), *captured.callers.get(name, ())})
            for name in (*state.callers, *captured.callers)
        },
    )


def tracked_layers(state: State, model: nn.Module, method: Method) -> list[Layer]:
    """Return the layers whose inputs are recorded."""
    return [
        layer
        for layer in included(model, method)
        if layer.name in state.layers
        or layer.weight.requires_grad
        or method.remembers_frozen_layers
    ]


def task_capture(
    state: State, method: Method, runner: BatchRunner, batches: Iterable[Any]
) -> Captured:
    """Capture the layers that these batches would have projected, in the order that they ran."""
    peers = Peers(runner.model)
    with peers.fail_together():
        captured = capture(runner, tracked_layers(state, runner.model, method), batches)
    order, captured = peers.broadcast(0, list(captured.covariances)), captured.pooled(peers)
    if not captured.covariances and not captured.others:
        raise nothing_arrived()
    _, projected = _divide(state, runner.model, captured)
    covariances = {name: captured.covariances[name] for name in order if name in projected}
    return captured._replace(covariances=covariances)


def _divide(
    state: State, model: nn.Module, captured: Captured
) -> tuple[set[str], dict[str, Layer]]:
    """Return the names of the tensors to freeze, and the layers to project."""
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
    """Return the used parameters that share storage with another, so that both would move."""
    places = {name: part.data_ptr() for name, part in parameters_of(model).items()}
    owners = Counter(places.values())
    shared = {places[name] for name in used if places.get(name) and owners[places[name]] > 1}
    return {name for name, place in places.items() if place in shared}


def _bias_only_covariance(layer: Layer) -> list[Covariance]:
    """Return the covariance of an input that is zero, apart from the bias's constant 1."""
    row = torch.zeros(1, layer.size, dtype=torch.float64, device="cpu")
    row[0, -1] = layer.bias is not None
    return [Covariance.of(row)] * layer.groups


def _memories(
    state: State, rule: Rule, captured: Captured, positions: list[Position], peers: Peers
) -> Mapping[str, list[Memory]]:
    """Return the new memories. One rank computes each, so that all get the very same basis."""
    memories = {}
    with peers.fail_together():
        for at in positions[peers.rank :: peers.count]:
            groups = captured.covariances.pop(at.layer)
            before = state.layers.get(at.layer) or [rule.empty(groups[0].size)] * len(groups)
            gradients = [e if e.trace() else None for e in captured.gradients.pop(at.layer, ())]
            try:
                memories[at.layer] = [
                    checked_memory(rule, memory, covariance, at._replace(output_gradients=own))
                    for memory, covariance, own in zip(
                        before, groups, gradients or [None] * len(groups), strict=True
                    )
                ]
            except NumericalError as error:
                raise NumericalError(
                    f"Layer {at.layer!r}: {error}. Nothing was remembered; try other samples."
                ) from error
    return {
        at.layer: peers.broadcast(index % peers.count, memories.get(at.layer))
        for index, at in enumerate(positions)
    }
