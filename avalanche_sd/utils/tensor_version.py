"""Detects changes to a tensor without reading its values, which would force a synchronisation."""

from torch import Tensor


class TensorVersion:
    """Records a tensor's memory address and version counter."""

    def __init__(self, tensor: Tensor) -> None:
        # The alias keeps the memory from being reused, and autograd from accumulating into it.
        self._alias = tensor.detach()
        self._version = tensor._version

    def matches(self, tensor: Tensor | None) -> bool:
        """Whether ``tensor`` has the recorded memory, and that has not been written to since."""
        return (
            tensor is not None
            and tensor.data_ptr() == self._alias.data_ptr()
            and tensor._version == self._alias._version == self._version
        )
