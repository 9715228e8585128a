"""Support for custom layer types, which users declare with ``register_layer``."""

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
    """Make all projectors project the modules of a custom type and of its subclasses.

    The module's forward pass must use the two parameters only as ``rows @ weight.T + bias``. This
    is not checked.

    Args:
        module_type: The module class.
        weight: The attribute name of the weight. Its first axis is the output, and the other axes
            are flattened.
        bias: The attribute name of the bias. A module need not have one.
        transposed: Whether the weight is stored as ``[in, out]``.
        rows: A function that takes the module and the arguments of its call, and returns the
            vectors that the weight multiplies, along the last axis. By default the call's first
            argument is used.
    """
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module)):
        raise InputError("register_layer takes a subclass of nn.Module. Pass type(layer).")
    _DESCRIPTIONS[module_type] = _Description(weight, bias, transposed, rows)


class Registered(Layer):
    """A layer of a registered type.

    Its inputs are captured by a hook on its module, whereas those of built-in layers are captured
    from the call of a torch function.
    """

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
        """Return the module's layer, or ``None`` if it is unregistered or stores no weight."""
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
        """Return the weight's input, given the arguments of the module's call."""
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
