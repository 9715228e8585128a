"""Runs matrix products in full precision, even if the user has enabled autocast or TF32.

Those keep about three significant digits, so a projection computed under them would let an error of
that size through into the protected directions.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

_BACKENDS: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
_LAYER_BACKENDS: list[Any] = [
    getattr(library, kind)
    for library in (torch.backends.cudnn, torch.backends.mkldnn)
    for kind in ("conv", "rnn")
]
_REDUCED = ("tf32", "bf16")


def rounds_products(device: torch.device) -> bool:
    """Whether autocast, TF32 or bfloat16 matmul currently lowers the precision of products."""
    return _autocasts(device) or _truncates()


def exact_products(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context manager that disables autocast and reduced-precision matmul."""
    if torch.compiler.is_compiling():  # a compiled graph has one matmul precision throughout
        return torch.autocast(device.type, enabled=False)
    return _without_rounding(device) if rounds_products(device) else nullcontext()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Run products, convolutions and recurrent layers in full float32, but leave autocast on."""
    with ExitStack() as stack:
        for backend in _LAYER_BACKENDS:
            stack.callback(_restore, backend, backend.fp32_precision)
        with suppress(RuntimeError):  # the older switch cannot be read if only the newer was set
            if torch.backends.cudnn.allow_tf32:  # as it is by default
                stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
                torch.backends.cudnn.allow_tf32 = False
        for backend in _LAYER_BACKENDS:
            if backend.fp32_precision in _REDUCED:
                backend.fp32_precision = "ieee"
        _stop_truncating(stack)
        yield


@contextmanager
def _without_rounding(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        if _autocasts(device):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        _stop_truncating(stack)
        yield


def _stop_truncating(stack: ExitStack) -> None:
    if _truncates():
        # PyTorch has two settings, `set_float32_matmul_precision` and the newer `fp32_precision` of
        # each backend. It raises when they disagree, so restore both.
        for backend in _BACKENDS:
            stack.callback(_restore, backend, backend.fp32_precision)
        stack.callback(torch.set_float32_matmul_precision, _older_switch())
        torch.set_float32_matmul_precision("highest")


def _restore(backend: Any, precision: str) -> None:
    """Restore a backend's precision, so that one that it inherited is still inherited."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


def _autocasts(device: torch.device) -> bool:
    available = torch.amp.autocast_mode.is_autocast_available(device.type)
    return available and torch.is_autocast_enabled(device.type)


def _truncates() -> bool:
    return any(backend.fp32_precision in _REDUCED for backend in _BACKENDS)


def _older_switch() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # only `fp32_precision` has been set
        return "highest"
