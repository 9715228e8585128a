"""Stores the state of a strategy's other plugins as tensors and plain data, or refuses to."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from avalanche.training.utils import ParamData
from torch import Tensor, nn

from avalanche_sd.errors import InputError

_PLAIN = (bool, int, float, str, type(None), np.generic)


def state_of(owner: Any, path: str, shared: Collection[int], skip: Collection[str] = ()) -> Any:
    """Return the object's own ``state_dict()``, or else the state of each of its attributes.

    Args:
        path: What to call the object in an error.
        shared: The ids of objects that are stored elsewhere, such as the model and the optimizer.
        skip: The names of attributes to leave out.
    """
    if _has_state_dict(owner):
        return owner.state_dict()
    state, shared = {}, {*shared, id(owner)}
    for name, value in vars(owner).items():
        if name in skip or id(value) in shared or _is_code(value):
            continue
        if _is_helper(value):
            state[name] = "object", state_of(value, f"{path}.{name}", shared)
        else:
            state[name] = _encoded(value, f"{path}.{name}")
    return state


def restore(owner: Any, state: Any, device: torch.device) -> None:
    """Give an object that is built as the saved one was the state that ``state_of`` returned."""
    if _has_state_dict(owner):
        owner.load_state_dict(state)
        return
    for name, (kind, content) in state.items():
        present = getattr(owner, name, None)
        if kind == "object":
            restore(present, content, device)
        elif kind == "dict" and isinstance(present, dict):  # it may be a defaultdict
            present.clear()
            present.update(_decoded(kind, content, device))
        else:
            setattr(owner, name, _decoded(kind, content, device))


def _encoded(value: Any, path: str) -> tuple[str, Any]:
    """Return a value's kind, and its content as tensors and plain data."""
    if isinstance(value, _PLAIN):
        return "plain", value
    if isinstance(value, ParamData):
        return "ParamData", (value.name, _encoded(value.data, path))
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return "host tensor" if value.is_cpu else "device tensor", value.detach()
    if isinstance(value, dict):
        return "dict", [(_encoded(key, path), _encoded(item, path)) for key, item in value.items()]
    if type(value) in (list, tuple, set):
        return type(value).__name__, [_encoded(item, path) for item in value]
    raise InputError(
        f"A checkpoint cannot hold {path}, a {type(value).__name__}, so a resumed run would be "
        f"another experiment. Subclass {path.partition('.')[0]} with a state_dict() and a "
        "load_state_dict(state) that store it as tensors."
    )


def _decoded(kind: str, content: Any, device: torch.device) -> Any:
    if kind == "ParamData":
        data = _decoded(content[1][0], content[1][1], device)
        return ParamData(content[0], device=data.device, init_tensor=data)
    if kind == "dict":
        return {_decoded(k[0], k[1], device): _decoded(v[0], v[1], device) for k, v in content}
    for container in (list, tuple, set):
        if kind == container.__name__:
            return container(_decoded(item[0], item[1], device) for item in content)
    return content.to(device) if kind == "device tensor" else content


def _has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_code(value: Any) -> bool:
    """Return whether it is a function or another setting that building the object sets again."""
    is_function = callable(value) and not hasattr(value, "state_dict") and not _is_instance(value)
    is_loss = isinstance(value, nn.Module) and not value.state_dict()
    return is_function or is_loss or isinstance(value, torch.device)


def _is_instance(value: Any) -> bool:
    return type(value).__module__ not in ("builtins", "functools") and not isinstance(value, type)


def _is_helper(value: Any) -> bool:
    """Return whether it is an object, such as a scheduler, whose state can be restored in place."""
    holds_data = isinstance(value, nn.Module | Tensor | ParamData | Iterable)
    return hasattr(value, "__dict__") and not (holds_data or hasattr(value, "__getitem__"))
