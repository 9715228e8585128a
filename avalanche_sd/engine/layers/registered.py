"""Layer types that users describe themselves."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from avalanche_sd.engine.layers.base import Layer
from avalanche_sd.errors import InputError, suggest


class _Description(NamedTuple):
    weight: str
    bias: str | None
    transposed: bool
    rows: Callable[..., Tensor] | None


_DESCRIPTIONS: dict[type, _Description] = {}


def register_layer(
    module_type: type[nn.Module],
    *,
    weight: str = "weight",
    bias: str | None = "bias",
    transposed: bool = False,
    rows: Callable[..., Tensor] | None = None,
) -> None:
    """Project the modules of this type and its subclasses, in all projectors.

    You promise that the module's call uses the two parameters only as ``rows @ weight.T + bias``.

    Args:
        module_type: The class.
        weight: The weight's attribute. Its first axis is the output, and the rest are flattened.
        bias: The bias's attribute. A module may lack it.
        transposed: The weight is ``[in, out]``.
        rows: Gets the module and the arguments of its call, and returns what the weight meets,
            along the last axis. By default that is the first argument.
    """
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module)):
        raise InputError("register_layer takes a subclass of nn.Module. Pass type(layer).")
    _DESCRIPTIONS[module_type] = _Description(weight, bias, transposed, rows)


class Registered(Layer):
    """Its rows are read from its module's call, where the others' are read from an operator's."""

    def __init__(self, name: str, module: nn.Module, description: _Description) -> None:
        super().__init__(name, module, description.weight, description.bias)
        self._rows, self.transposed = description.rows, description.transposed
        self.takes_tokens = description.rows is None
        axes = self.weight.ndim
        if axes < 2 or (self.transposed and axes > 2):
            raise self._misfit(f"its weight has shape {list(self.weight.shape)}")
        outputs = self.weight.shape[self.transposed]
        if self.bias is not None and self.bias.shape != (outputs,):
            raise self._misfit(f"its bias has shape {list(self.bias.shape)}, not [{outputs}]")

    @classmethod
    def of(cls, name: str, module: nn.Module) -> "Registered | None":
        found = next((_DESCRIPTIONS[k] for k in type(module).__mro__ if k in _DESCRIPTIONS), None)
        if found is not None and not hasattr(module, found.weight):
            raise InputError(
                f"Layer {name!r} is registered with the weight {found.weight!r}, which it lacks. "
                f"{suggest(found.weight, module._parameters)}"
            )
        if found is None or module._parameters.get(found.weight) is None:
            return None
        return cls(name, module, found)

    def input_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if self._rows is None:
            input = next(iter([*args, *kwargs.values()]), None)
        else:
            input = self._rows(self.module, *args, **kwargs)
        length = self.size - (self.bias is not None)
        if not isinstance(input, Tensor) or input.shape[-1:] != (length,):
            got = list(input.shape) if isinstance(input, Tensor) else type(input).__name__
            raise self._misfit(f"its weight takes rows of length {length}, and got {got}")
        return input

    def _misfit(self, cause: str) -> InputError:
        return InputError(
            f"Layer {self.name!r} does not fit the registration of {type(self.module).__name__}: "
            f"{cause}. Check the arguments of register_layer."
        )
