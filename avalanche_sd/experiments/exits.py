"""Converts a command's exceptions into a short message and an exit status.

This module does not import torch.
"""

import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from avalanche_sd.errors import InputError, NumericalError
from avalanche_sd.utils.free_memory import out_of_memory


class IncompleteError(Exception):
    """Some runs of a comparison failed."""


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that it is handled like Ctrl-C."""


def exit_status(action: Callable[[], object]) -> int:
    """Run ``action``, print any expected error on stderr, and return the exit status.

    The status is 0 on success, 1 for a failed run, 2 for bad input or too little memory, 130 for
    Ctrl-C and 143 for SIGTERM. Unexpected exceptions propagate.
    """
    try:
        with warnings.catch_warnings(), _unwinding_on_sigterm(), _explaining_exhaustion():
            warnings.filterwarnings("ignore", "no QP solver found")  # only GEM needs one
            warnings.filterwarnings("ignore", "Call to deprecated")  # within Avalanche itself
            warnings.showwarning = _show_warning
            action()
    except InputError as error:
        return _fail(error, 2)
    except (NumericalError, IncompleteError) as error:
        return _fail(error, 1)
    except OSError as error:
        return _fail(f"{error}. Correct that, and run the same command to resume.", 1)
    except KeyboardInterrupt as error:
        status = 143 if isinstance(error, _Terminated) else 130
        return _fail("interrupted. Run the same command to resume.", status)
    return 0


@contextmanager
def _explaining_exhaustion() -> Iterator[None]:
    """Turn a failed allocation into an ``InputError``, even if another error has wrapped it."""
    try:
        yield
    except Exception as error:
        if (cause := out_of_memory(error)) is None:
            raise
        size = re.search(r"allocate (\d[\d.]* \w+)", str(cause))
        raise InputError(
            f"out of memory{f', on asking for {size[1]}' if size else ''}. Lower "
            "train.batch_size, train.eval_batch_size, method.samples or the model's size, or run "
            "fewer --jobs at once."
        ) from error


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Raise ``_Terminated`` on SIGTERM within this context, so that cleanup code runs."""

    def terminate(*_: Any) -> None:
        raise _Terminated

    # Leave an existing handler in place, since a job scheduler needs its own to requeue the job.
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"avalanche-sd: warning: {message}", file=sys.stderr)


def _fail(message: object, status: int) -> int:
    print(f"avalanche-sd: error: {message}", file=sys.stderr)
    return status
