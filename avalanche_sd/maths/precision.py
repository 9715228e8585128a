"""Runs matrix products in full precision, even if the user has enabled autocast or TF32.

Those keep about three significant digits, so a projection computed under them would let an error of
that size through into the protected directions.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

_CUDA: Any = torch.backends.cuda.matmul
_ONEDNN: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
#: Each inherits from those before it, unless it has been set itself.
_LAYER_BACKENDS: list[Any] = [
    torch.backends.cudnn,
    *(getattr(torch.backends.cudnn, kind) for kind in ("conv", "rnn")),
    *(getattr(torch.backends.mkldnn, kind) for kind in ("conv", "rnn")),
]
_REDUCED = ("tf32", "bf16")
_UNCHANGED = nullcontext()


def rounds_products(device: torch.device) -> bool:
    """Whether autocast, TF32 or bfloat16 matmul currently lowers the precision of products."""
    return _autocasts(device) or _truncates()


def exact_products(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context manager that disables autocast and reduced-precision matmul."""
    if torch.compiler.is_compiling():  # a compiled graph has one matmul precision throughout
        return torch.autocast(device.type, enabled=False)
    return _without_rounding(device) if rounds_products(device) else _UNCHANGED


@contextmanager
def without_tf32(layers_too: bool = True) -> Iterator[None]:
    """Run products, and convolutions and recurrent layers too, in float32. Autocast stays on.

    With ``layers_too``, PyTorch refuses ``cudnn.flags`` in the block. Setting the older switch as
    well would allow that, but the user's ``fp32_precision`` would then never reach cuDNN again.
    """
    with ExitStack() as stack:
        if _truncates():
            # PyTorch has two settings, `set_float32_matmul_precision` and the newer
            # `fp32_precision` of each backend. It raises when they disagree, so restore both.
            for backend in (_CUDA, _ONEDNN):
                stack.callback(_restore, backend, backend.fp32_precision)
            stack.callback(torch.set_float32_matmul_precision, _older_switch())
            torch.set_float32_matmul_precision("highest")
        for backend in _LAYER_BACKENDS if layers_too else ():
            if backend is torch.backends.cudnn or backend.fp32_precision in _REDUCED:
                stack.callback(_restore, backend, backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


@contextmanager
def _without_rounding(device: torch.device) -> Iterator[None]:
    autocast = torch.autocast(device.type, enabled=False) if _autocasts(device) else _UNCHANGED
    with autocast, without_tf32(layers_too=False):
        yield


def _restore(backend: Any, precision: str) -> None:
    """Restore a backend's precision, so that one that it inherited is still inherited."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


def _autocasts(device: torch.device) -> bool:
    kind = device.type
    return torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _truncates() -> bool:
    return _CUDA.fp32_precision in _REDUCED or _ONEDNN.fp32_precision in _REDUCED


def _older_switch() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # only `fp32_precision` has been set
        return "highest"
