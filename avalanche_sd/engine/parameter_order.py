"""Makes a model list certain parameters after all its others.

Much code pairs a model's parameters by position with those of an earlier copy, as a moving average
does. That goes on working after parameters have been added, as long as those come last.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn


def list_last(model: nn.Module, parameters: Sequence[Tensor]) -> None:
    """Put these last in ``parameters()`` and ``state_dict()``. With none, restore the order."""
    vars(model).pop("named_parameters", None)
    hooks = model._state_dict_hooks
    for key in [key for key, hook in hooks.items() if getattr(hook, "func", None) is _move_keys]:
        del hooks[key]
    if parameters:  # a partial object, unlike a closure, follows the model into its copies
        vars(model)["named_parameters"] = partial(_named_parameters, model, parameters)
        model.register_state_dict_post_hook(partial(_move_keys, parameters))


def _named_parameters(
    model: nn.Module, last: Sequence[Tensor], *args: Any, **kwargs: Any
) -> Iterator[tuple[str, Tensor]]:
    own, named = set(map(id, last)), type(model).named_parameters(model, *args, **kwargs)
    return iter(sorted(named, key=lambda pair: id(pair[1]) in own))


def _move_keys(
    last: Sequence[Tensor], model: nn.Module, state: dict[str, Any], prefix: str, _: Any
) -> None:
    own = set(map(id, last))
    for name, parameter in model.named_parameters():
        if id(parameter) in own and prefix + name in state:
            state[prefix + name] = state.pop(prefix + name)
