"""``nn.MultiheadAttention``, which applies all its weights inside one function."""

from collections.abc import Iterator
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avalanche_sd.engine.layers.base import Layer
from avalanche_sd.engine.layers.linear import Linear
from avalanche_sd.utils.module_tree import joined

ATTEND = nn.functional.multi_head_attention_forward
_SIGNATURE = signature(ATTEND)


class PackedProjection(Layer):
    """The projections of query, key and value, as three groups."""

    operators = (ATTEND,)

    @property
    def groups(self) -> int:
        return 3


def attention_layers(name: str, module: nn.MultiheadAttention) -> Iterator[Layer]:
    if module._parameters.get("in_proj_weight") is not None:
        yield PackedProjection(name, module, "in_proj_weight", "in_proj_bias")
    for part in ("q_proj", "k_proj", "v_proj"):  # if keys or values have another width
        if module._parameters.get(f"{part}_weight") is not None:
            yield Linear(joined(name, part), module, f"{part}_weight", None)
    if "weight" in module.out_proj._parameters:
        output = Linear(joined(name, "out_proj"), module.out_proj)
        output.caller = module
        yield output


class Projection(NamedTuple):
    """The names of the arguments that make up one projection of an input."""

    input: str
    weight: str
    group: int | None


def arguments_of(args: Any, kwargs: Any) -> dict[str, Any]:
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def projections_in(arguments: dict[str, Any]) -> Iterator[Projection]:
    for group, input in enumerate(("query", "key", "value")):
        if arguments["use_separate_proj_weight"]:
            yield Projection(input, f"{input[0]}_proj_weight", None)
        else:
            yield Projection(input, "in_proj_weight", group)


@torch.no_grad()
def context_of(arguments: dict[str, Any]) -> Tensor:
    """What the output projection meets: the result when that projection is the identity."""
    weight = arguments["out_proj_weight"]
    identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
    arguments = arguments | {"out_proj_weight": identity, "out_proj_bias": None}
    return ATTEND(**arguments)[0]


def swap_batch_axis(tokens: Tensor) -> Tensor:
    """The function takes the sequence's axis first, whatever ``batch_first`` says."""
    return tokens.transpose(0, 1) if tokens.ndim == 3 else tokens
