"""Tells whether a tensor is still what it was, without reading it from the device."""

from torch import Tensor


class TensorVersion:
    """Recognises a tensor as long as nothing has been written to it."""

    def __init__(self, tensor: Tensor) -> None:
        # While this alias lives, autograd will not add into the memory, nor can it be reused.
        self._alias = tensor.detach()
        self._version = tensor._version

    def matches(self, tensor: Tensor | None) -> bool:
        return (
            tensor is not None
            and tensor.data_ptr() == self._alias.data_ptr()
            and tensor._version == self._alias._version == self._version
        )
