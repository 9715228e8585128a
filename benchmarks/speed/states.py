"""The stored state of a projector that is about to train its last task."""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.engine.layers import Layer, find_layers
from avalanche_sd.engine.layers.norms import norm_tensors
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.methods import METHODS
from avalanche_sd.methods.adam_nscl import AdamNSCLMethod
from avalanche_sd.methods.two_sided import Importance
from avalanche_sd.models.heads import head_prefixes
from avalanche_sd.utils.module_tree import names_by_id, tensors_of
from avalanche_sd.utils.variant import Variant
from benchmarks.speed.cases import Case, Sizes

#: About what 125 examples leave in the head of an old task.
_HEAD = Sizes(historic=100, stability=0, stable=0, plastic=50, trusted=[])
_EXAMPLES_SEEN = 9 * 125


def is_null_space(method: str) -> bool:
    return issubclass(METHODS[Variant.parse(method).name], AdamNSCLMethod)


def last_task_state(model: nn.Module, case: Case, method: str, **settings: Any) -> dict[str, Any]:
    last, heads, names = case.tasks - 1, head_prefixes(model), names_by_id(model)
    layers, offsets, projected = {}, {}, set()
    for name, layer in find_layers(model).items():
        projected |= {names[id(part)] for part in layer.parameters}
        if name in [f"{prefix}{last}" for prefix in heads]:
            continue
        sizes = _HEAD if name.startswith(heads) else case.sizing(method, name, layer.size)
        layers[name] = [_memory(method, layer, sizes, settings)] * layer.groups
        offsets[name] = {
            old: torch.zeros(layer.groups, rank, rank) for old, rank in enumerate(sizes.trusted)
        }
    anchors = {
        name: {"importance": torch.ones_like(part), "centre": part.detach()}
        for name, part in norm_tensors(model).items()
        if is_null_space(method) and part.requires_grad
    }
    return {
        "format": 1,
        "method": method,
        "tasks": last,
        "layers": layers,
        "held": sorted(tensors_of(model).keys() - projected),
        # TRGP goes on with the trust regions that a task already has.
        "scalings": {last: offsets} if method.startswith("trgp") else {},
        "anchors": anchors,
    }


def _memory(method: str, layer: Layer, sizes: Sizes, settings: dict[str, Any]) -> dict[str, Any]:
    basis = _cosines(layer.size, sizes.historic)
    memory = METHODS[Variant.parse(method).name](**settings).empty(layer.size) | {"basis": basis}
    if "ranking" in memory:  # with 1000 examples a task, soft strengths cover every direction
        rank = sizes.historic if sizes is _HEAD else layer.size  # an old head never steps
        memory["ranking"] = Covariance.of(_falling(_cosines(layer.size, rank).T)).matrix
    if "outputs" in memory:
        gradients = Covariance.of(_falling(_cosines(layer.outputs, layer.outputs).T))
        memory["outputs"] = Importance.empty().plus(gradients)._asdict()
    if "importance" in memory:
        memory["importance"] = torch.linspace(1, 0.1, sizes.historic)
    if "columns" in memory:  # drawn apart, they overlap less than real ones, which costs more
        memory["columns"] = {
            old: sorted(torch.randperm(sizes.historic)[:rank].tolist())
            for old, rank in enumerate(sizes.trusted)
        }
    if Variant.parse(method).decoupled:
        # With next to no energy in the other directions, an ε just below 1 keeps just these.
        rows = _cosines(layer.size, min(layer.size, max(sizes.historic, _EXAMPLES_SEEN))).T
        rows[sizes.stable : sizes.stability] *= 1e-6
        rows[sizes.stability + sizes.plastic :] *= 1e-6
        memory["ranking"] = Covariance.of(rows).matrix
        memory["stability"] = basis[:, : sizes.stability]
    return memory


def _falling(rows: Tensor) -> Tensor:
    """Scale the rows so that their energies fall as those of real activations do."""
    return rows / torch.arange(1, len(rows) + 1).sqrt()[:, None]


def _cosines(size: int, rank: int) -> Tensor:
    """Dense orthonormal columns that take no decomposition: those of the cosine transform."""
    points = torch.arange(size, dtype=torch.float64) + 0.5
    return (torch.pi / size * points.outer(points[:rank])).cos() * (2 / size) ** 0.5
