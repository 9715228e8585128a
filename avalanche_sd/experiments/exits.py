"""Converts a command's exceptions into a short message and an exit status.

This module does not import torch.
"""

import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from avalanche_sd.errors import IN_COMMAND, InputError, NumericalError
from avalanche_sd.utils.free_memory import out_of_memory

_USE_LESS_MEMORY = (
    "Lower train.batch_size, train.eval_batch_size, method.samples or the model's size, or run "
    "fewer --jobs at once."
)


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
        with _as_command():
            action()
    except KeyboardInterrupt as error:
        status = 143 if isinstance(error, _Terminated) else 130
        return _fail("interrupted. Run the same command to resume.", status)
    except Exception as error:
        if (cause := out_of_memory(error)) is not None:  # another error may have wrapped it
            size = re.search(r"allocate (\d[\d.]* \w+)", str(cause))
            asked = f", on asking for {size[1]}" if size else ""
            return _fail(f"out of memory{asked}. {_USE_LESS_MEMORY}", 2)
        if isinstance(error, InputError):
            return _fail(error, 2)
        if isinstance(error, NumericalError | IncompleteError):
            return _fail(error, 1)
        if isinstance(error, OSError):
            return _fail(f"{error}. Correct that, and run the same command to resume.", 1)
        raise
    return 0


@contextmanager
def _as_command() -> Iterator[None]:
    """Word errors and warnings for the command line, and let SIGTERM run cleanup code."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", "no QP solver found")  # only GEM needs one
        warnings.filterwarnings("ignore", "Call to deprecated")  # within Avalanche itself
        warnings.showwarning = _show_warning
        stack.callback(IN_COMMAND.reset, IN_COMMAND.set(True))
        # An existing handler stays, since a job scheduler needs its own to requeue the job.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminate))
        yield


def _terminate(*_: Any) -> None:
    raise _Terminated


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"avalanche-sd: warning: {message}", file=sys.stderr)


def _fail(message: object, status: int) -> int:
    print(f"avalanche-sd: error: {message}", file=sys.stderr)
    return status
