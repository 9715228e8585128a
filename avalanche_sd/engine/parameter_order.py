"""Makes a model list certain parameters after all its others.

Much code pairs a model's parameters by position with those of an earlier copy, as a moving average
does. That goes on working after parameters have been added, as long as those come last.
"""

from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any

from torch import Tensor, nn

_LAST = "_parameters_listed_last"


def list_last(model: nn.Module, parameters: Sequence[Tensor]) -> None:
    """Put these last in ``parameters()`` and ``state_dict()``. With none, restore the order."""
    attributes, hooks = vars(model), model._state_dict_hooks
    if attributes.pop(_LAST, None):
        del attributes["named_parameters"]
        del hooks[next(key for key, hook in hooks.items() if hook is _move_keys)]
    if parameters:  # a bound method, unlike a closure, follows the model into its copies
        attributes[_LAST] = tuple(parameters)
        attributes["named_parameters"] = MethodType(named_parameters, model)
        model.register_state_dict_post_hook(_move_keys)


def named_parameters(model: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    last = set(map(id, vars(model)[_LAST]))
    named = type(model).named_parameters(model, *args, **kwargs)
    return iter(sorted(named, key=lambda pair: id(pair[1]) in last))


def _move_keys(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    last = set(map(id, vars(model)[_LAST]))
    for name, parameter in model.named_parameters():
        if id(parameter) in last and prefix + name in state:
            state[prefix + name] = state.pop(prefix + name)
