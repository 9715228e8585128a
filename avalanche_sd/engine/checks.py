"""Checks what methods and extensions return, so that a mistake is named where it is made."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from avalanche_sd.engine.method import Memory, Position, Rule
from avalanche_sd.errors import InputError, NumericalError, abridge
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.tensors import to_cpu_float64
from avalanche_sd.utils.nested import is_plain_list, map_tensors


def checked_memory(rule: Rule, memory: Memory, covariance: Covariance, at: Position) -> Memory:
    """Return ``rule.remember(...)`` as it would be after saving and loading, if it would load."""
    name = type(rule).__name__
    with torch.device("cpu"):  # whatever the default device is, so that a method need not name it
        memory = in_float64(storable(rule.remember(memory, covariance, at), f"{name}.remember"))
    memory = map_tensors(_compact, memory)
    required = memory.keys() - rule.optional_entries
    if different := sorted(map(repr, required ^ rule.empty(0).keys())):
        raise InputError(
            f"Only one of {name}.remember and {name}.empty returns {abridge(different)}. Give "
            "both the same keys, so that a saved state can be checked when it is loaded."
        )
    if not (is_well_formed(memory, rule) and len(memory["basis"]) == covariance.size):
        raise InputError(
            f"For layer {at.layer!r}, {name}.remember returned a memory whose entries do not fit "
            f"each other. Its 'basis' has shape {list(getattr(memory['basis'], 'shape', []))}, and "
            f"should have {covariance.size} rows and at most as many columns. Each entry should "
            f"have the type that {name}.empty gives it."
        )
    return memory


def _compact(tensor: Tensor) -> Tensor:
    """Copy a slice, as loading does. BLAS may round a product with it differently otherwise."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def checked_constraint(rule: Rule, memory: Memory) -> Constraint:
    """Return ``rule.constrain(memory)``, or raise ``InputError`` if it does not fit the layer."""
    with torch.device("cpu"):
        constraint, size = rule.constrain(memory), len(memory["basis"])
    if not isinstance(constraint, Constraint) or len(constraint.basis) != size:
        raise InputError(
            f"{type(rule).__name__}.constrain should return a Constraint whose basis has one row "
            f"for each of the layer's {size} inputs."
        )
    if constraint.outputs is not None and not rule.uses_output_gradients:
        raise InputError(
            f"{type(rule).__name__}.constrain returned a two-sided Constraint. Set "
            "uses_output_gradients = True in the class."
        )
    return constraint


def is_well_formed(memory: Memory, rule: Rule) -> bool:
    """Return whether a memory has the entries of the rule's empty one, and they fit each other."""
    empty = rule.empty(0)
    containers = {key: kind for key in empty if (kind := type(empty[key])) in (Tensor, dict, list)}
    return (
        rule.is_intact(memory)
        and memory.keys() - rule.optional_entries == empty.keys()
        and all(isinstance(memory[key], kind) for key, kind in containers.items())
    )


def in_float64(value: Any) -> Any:
    """Return ``value`` with its floating-point tensors in float64, and all tensors on the CPU."""
    return map_tensors(lambda t: to_cpu_float64(t) if t.is_floating_point() else t.cpu(), value)


def storable(value: Any, source: str, checked: Collection[int] = ()) -> Any:
    """Return ``value`` if it would load again once saved. ``source`` names what returned it.

    ``checked`` holds the ids of tensors that are known to be finite.
    """

    def check(item: Any) -> None:
        if isinstance(item, Mapping):
            check([*item.keys(), *item.values()])
        elif type(item) in (list, tuple):
            for element in () if is_plain_list(item) else item:
                check(element)
        elif isinstance(item, Tensor):
            if id(item) not in checked and not item.isfinite().all():
                raise NumericalError(f"{source} returned NaN or infinity, which cannot be stored")
        elif type(item) not in (bool, int, float, str, type(None)):
            raise InputError(
                f"{source} returned a {type(item).__module__}.{type(item).__name__}, which a "
                "checkpoint cannot hold. Use tensors, Python numbers, text, lists and dicts."
            )

    if not isinstance(value, Mapping):
        raise InputError(f"{source} should return a dict, not {type(value).__name__}.")
    check(value)
    return value
