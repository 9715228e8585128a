"""Makes a model list certain parameters after all its others.

Much code pairs a model's tensors by position with those of an earlier copy, as a moving average
does. That goes on working after parameters have been added, as long as those come last.
"""

from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any

from torch import Tensor, nn

from avalanche_sd.engine.installed import Installed, Scope
from avalanche_sd.utils.module_tree import unwrapped

_LAST, _REQUESTS = "_parameters_listed_last", "_requests_for_buffers"


def list_last(installed: Installed, model: nn.Module, added: Sequence[Tensor]) -> None:
    """Put these last in ``state_dict()``, and those of them that train last in ``parameters()``."""
    for module in {model, unwrapped(model)}:
        kind = {"is_copied": module is unwrapped(model)}
        functions = named_parameters, parameters, buffers  # bound, they follow it into its copies
        methods = {each.__name__: MethodType(each, module) for each in functions}
        for name, value in {_LAST: tuple(added), _REQUESTS: 0, **methods}.items():
            installed.attribute(Scope.ADDED_PARAMETERS, module, name, value, **kind)
        handle = module.register_state_dict_post_hook(_move_keys)
        installed.hooks(Scope.ADDED_PARAMETERS, [handle], **kind)


def named_parameters(model: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    last = set(map(id, vars(model)[_LAST]))
    named = type(model).named_parameters(model, *args, **kwargs)
    listed = (pair for pair in named if pair[1].requires_grad or id(pair[1]) not in last)
    return iter(sorted(listed, key=lambda pair: id(pair[1]) in last))


def parameters(model: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    """Leave the added ones out if the buffers are to follow, since they would not be last then.

    ``AveragedModel`` reads ``chain(model.parameters(), model.buffers())``, which asks for the
    buffers before it takes the first parameter.
    """
    own, requests = vars(model), vars(model)[_REQUESTS]

    def listed() -> Iterator[Tensor]:
        hidden = set(map(id, own.get(_LAST, ()) if own.get(_REQUESTS) != requests else ()))
        yield from (
            each for each in type(model).parameters(model, recurse) if id(each) not in hidden
        )

    return listed()


def buffers(model: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    vars(model)[_REQUESTS] += 1
    return type(model).buffers(model, recurse)


def _move_keys(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    last = set(map(id, vars(model)[_LAST]))
    for name, parameter in type(model).named_parameters(model):
        if id(parameter) in last and prefix + name in state:
            state[prefix + name] = state.pop(prefix + name)
