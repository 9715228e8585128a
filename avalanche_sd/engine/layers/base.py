"""The common view of all projected layers: a matrix that multiplies input vectors, or *rows*."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from avalanche_sd.maths.windows import Windows


class Rows(NamedTuple):
    """The input vectors that a weight is multiplied with in one call."""

    #: The number of groups and of rows per group, known without materialising any chunk.
    shape: tuple[int, int]
    #: The rows, in chunks of shape ``[groups, n, d]``.
    chunks: Iterable[Tensor]
    #: The same rows as whole images, if their covariance is cheaper to compute that way.
    windows: Windows | None = None


class Layer:
    """One projected weight, viewed as a tensor of shape ``[groups, out, size]``.

    Each group has its own inputs and its own basis, as in a grouped convolution. A bias is the last
    column of the view, and its input is the constant 1.
    """

    #: The torch functions from whose calls the layer's inputs are captured. A weight that is also
    #: used in any other way cannot be protected by projection, and is frozen instead.
    operators: ClassVar[tuple[Callable[..., Any], ...]] = ()
    #: Whether each position along the input's leading axes is a row, so a padding mask applies.
    takes_tokens = True
    #: Whether the weight is stored as ``[in, out]``.
    transposed = False

    def __init__(
        self, name: str, module: nn.Module, weight: str = "weight", bias: str | None = "bias"
    ) -> None:
        self.name, self.module = name, module
        #: The modules during whose calls the weight is applied.
        self.callers = [module]
        own: dict[Any, Any] = module._parameters
        self.weight: Tensor = own[weight]
        self.bias: Tensor | None = own.get(bias)
        self._attributes = [weight, bias or ""]

    @property
    def groups(self) -> int:
        return 1

    @property
    def size(self) -> int:
        """The length of an input row, including the constant 1 if there is a bias."""
        inputs = len(self.weight) if self.transposed else self.weight.shape[1:].numel()
        return inputs + (self.bias is not None)

    @property
    def outputs(self) -> int:
        """The number of outputs of each group."""
        return self.weight.shape[self.transposed] // self.groups

    @property
    def parameters(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    @property
    def attributes(self) -> list[str]:
        """The attribute names of ``parameters`` in the module."""
        return self._attributes[: len(self.parameters)]

    @property
    def is_current(self) -> bool:
        """Whether the module still has these parameter objects, rather than replacements."""
        own = map(self.module._parameters.get, self.attributes)
        return all(map(operator.is_, own, self.parameters))

    @property
    def is_plain_linear(self) -> bool:
        """Whether the layer is applied by an unmodified ``nn.Linear.forward``.

        If so, the module's hooks see exactly the input and output of the matrix product.
        """
        return type(self.module).forward is nn.Linear.forward and self.callers == [self.module]

    def rows(self, input: Tensor, *args: Any, **kwargs: Any) -> Rows:
        """Return the input rows of one call of an operator, without the constant for the bias.

        ``args`` and ``kwargs`` are the operator's arguments after the bias, such as a stride.
        """
        return Rows((1, input.shape[:-1].numel()), [input.reshape(1, -1, input.shape[-1])])

    def output_rows(self, output: Tensor) -> Tensor:
        """Return an operator's output, or the gradient of that, as ``[groups, n, out]``."""
        return output.reshape(1, -1, output.shape[-1])

    def join(self, parts: list[Tensor]) -> Tensor:
        """Combine tensors shaped like ``parameters`` into the ``[groups, out, size]`` view.

        The tensors may be values, gradients or updates. The one for the bias may be left out.
        """
        parts = self._upright(parts)
        columns = [tensor.reshape(self.groups, len(tensor) // self.groups, -1) for tensor in parts]
        return columns[0] if len(columns) == 1 else torch.cat(columns, dim=2)

    def split(self, matrix: Tensor, like: list[Tensor]) -> list[Tensor]:
        """Split the view back into tensors with the shapes of ``like``. This inverts ``join``."""
        like = self._upright(like)
        sizes = [tensor.shape[1:].numel() for tensor in like]
        columns = matrix.split(sizes, dim=2) if len(like) > 1 else [matrix]  # its backward copies
        return self._upright(
            [column.reshape(tensor.shape) for column, tensor in zip(columns, like, strict=True)]
        )

    def _upright(self, parts: list[Tensor]) -> list[Tensor]:
        return [parts[0].T, *parts[1:]] if self.transposed else parts
