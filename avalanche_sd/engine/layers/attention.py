"""Support for ``nn.MultiheadAttention``.

It applies all its weights inside one call of ``multi_head_attention_forward``, so the input of each
projection has to be recovered from the arguments of that call.
"""

from collections.abc import Callable, Iterator, Mapping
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
    """The ``in_proj_weight``, whose query, key and value projections are three groups."""

    operators = (ATTEND,)

    @property
    def groups(self) -> int:
        return 3


def attention_layers(name: str, module: nn.MultiheadAttention) -> Iterator[Layer]:
    """Yield the module's input projections and its output projection."""
    if module._parameters.get("in_proj_weight") is not None:
        yield PackedProjection(name, module, "in_proj_weight", "in_proj_bias")
    # The weights are separate if keys or values have a different width from queries.
    for projection in ("q_proj", "k_proj", "v_proj"):
        if module._parameters.get(f"{projection}_weight") is not None:
            yield Linear(joined(name, projection), module, f"{projection}_weight", None)
    if "weight" in module.out_proj._parameters:
        output = Linear(joined(name, "out_proj"), module.out_proj)
        output.callers = [module]
        yield output


class Projection(NamedTuple):
    """One input projection: the argument names of its input and weight, and its group if packed."""

    input: str
    weight: str
    group: int | None


def arguments_of(args: Any, kwargs: Any) -> dict[str, Any]:
    """Return all arguments of a call of ``ATTEND`` by name, defaults included."""
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def projections_in(arguments: Mapping[str, Any]) -> Iterator[Projection]:
    for group, input in enumerate(("query", "key", "value")):
        if arguments["use_separate_proj_weight"]:
            yield Projection(input, f"{input[0]}_proj_weight", None)
        else:
            yield Projection(input, "in_proj_weight", group)


@torch.no_grad()
def context_of(arguments: dict[str, Any]) -> Tensor:
    """Compute the output projection's input, by running attention with an identity in its place."""
    weight = arguments["out_proj_weight"]
    identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
    arguments = arguments | {"out_proj_weight": identity, "out_proj_bias": None}
    return ATTEND(**arguments)[0]


def with_visible_projections(
    arguments: Mapping[str, Any], visit: Callable[[Tensor, Tensor, int | None], Tensor]
) -> Any:
    """Run attention, with the input projections computed beforehand and identities in their place.

    ``visit`` gets each projection's output, weight and group, and returns the output to go on with.
    """
    width, biases = arguments["embed_dim_to_check"], arguments["in_proj_bias"]
    changed: dict[str, Any] = {"use_separate_proj_weight": True, "in_proj_bias": None}
    for index, (input, name, group) in enumerate(projections_in(arguments)):
        weight, rows = arguments[name], slice(index * width, (index + 1) * width)
        own = weight if group is None else weight[rows]
        output = nn.functional.linear(
            arguments[input], own, None if biases is None else biases[rows]
        )
        changed[input] = visit(output, weight, group)
        changed[f"{input[0]}_proj_weight"] = torch.eye(width, dtype=own.dtype, device=own.device)
    return ATTEND(**{**arguments, **changed})


def swap_batch_axis(tokens: Tensor) -> Tensor:
    """Convert between ``[tokens, batch, d]`` and ``[batch, tokens, d]``.

    ``ATTEND`` always takes the former, whatever the module's ``batch_first`` is.
    """
    return tokens.transpose(0, 1) if tokens.ndim == 3 else tokens
