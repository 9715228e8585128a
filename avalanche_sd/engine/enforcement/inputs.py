"""Keeps a batch intact when a model changes its input in place."""

from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.utils.module_tree import unwrapped
from avalanche_sd.utils.nested import map_tensors


class InputCopies:
    """Hands such a model copies of its arguments, so that an extension can run the batch again."""

    def __init__(self) -> None:
        self._handle: RemovableHandle | None = None

    def start(self, model: nn.Module) -> None:
        if self._handle is None:
            hook = LocalHook(_copied_arguments)
            self._handle = unwrapped(model).register_forward_pre_hook(
                hook, prepend=True, with_kwargs=True
            )

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._handle = None

    def __reduce__(self) -> tuple[type["InputCopies"], tuple[()]]:
        return InputCopies, ()  # the hook does nothing in a copied model


def _copied_arguments(_: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_tensors(Tensor.clone, (args, kwargs))
