"""A layer, seen as a matrix that multiplies rows."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from avalanche_sd.maths.windows import Windows


class Rows(NamedTuple):
    #: The groups, and the rows of each, which are known before any chunk is made.
    shape: tuple[int, int]
    #: Each is ``[groups, n, d]``.
    chunks: Iterable[Tensor]
    #: The same rows, where their covariance is cheaper to sum from whole images.
    windows: Windows | None = None


class Layer:
    """One projected weight, viewed as ``[groups, out, size]``.

    A bias is one more column of that view, which meets a constant input of 1.
    """

    #: The functions in whose calls the weight is seen. Any other use of it holds it still.
    operators: ClassVar[tuple[Callable[..., Any], ...]] = ()
    #: Whether each position along the input's leading axes is a row, so that a mask applies.
    takes_tokens = True
    #: Whether the weight is stored as ``[in, out]``.
    transposed = False

    def __init__(
        self, name: str, module: nn.Module, weight: str = "weight", bias: str | None = "bias"
    ) -> None:
        self.name, self.module = name, module
        #: The module during whose call the weight is applied.
        self.caller = module
        own: dict[Any, Any] = module._parameters
        self.weight: Tensor = own[weight]
        self.bias: Tensor | None = own.get(bias)
        self._attributes = [weight, bias or ""]

    @property
    def groups(self) -> int:
        return 1

    @property
    def size(self) -> int:
        """The length of a row."""
        inputs = len(self.weight) if self.transposed else self.weight.shape[1:].numel()
        return inputs + (self.bias is not None)

    @property
    def parameters(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    @property
    def attributes(self) -> list[str]:
        """The module's names for ``parameters``."""
        return self._attributes[: len(self.parameters)]

    @property
    def is_current(self) -> bool:
        """Whether the module still has these very parameters."""
        own = map(self.module._parameters.get, self.attributes)
        return all(map(operator.is_, own, self.parameters))

    @property
    def is_plain_linear(self) -> bool:
        """Whether its module's hooks see just the input and output of one matrix product."""
        return type(self.module).forward is nn.Linear.forward and self.caller is self.module

    def rows(self, input: Tensor, *args: Any, **kwargs: Any) -> Rows:
        """What the weight meets in one call of an operator.

        The further arguments are those that follow the bias.
        """
        return Rows((1, input.shape[:-1].numel()), [input.reshape(1, -1, input.shape[-1])])

    def join(self, parts: list[Tensor]) -> Tensor:
        """The view of tensors shaped like ``parameters``, or like the weight alone."""
        parts = self._upright(parts)
        columns = [part.reshape(self.groups, len(part) // self.groups, -1) for part in parts]
        return columns[0] if len(columns) == 1 else torch.cat(columns, dim=2)

    def split(self, matrix: Tensor, like: list[Tensor]) -> list[Tensor]:
        """The inverse of ``join``."""
        like = self._upright(like)
        columns = matrix.split([part.shape[1:].numel() for part in like], dim=2)
        return self._upright(
            [column.reshape(part.shape) for column, part in zip(columns, like, strict=True)]
        )

    def _upright(self, parts: list[Tensor]) -> list[Tensor]:
        return [parts[0].T, *parts[1:]] if self.transposed else parts
