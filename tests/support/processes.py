"""Starts Python programs by forking, which spares each the import of PyTorch and its like."""

import gc
import logging
import os
import runpy
import subprocess
import sys
import threading
import traceback
import warnings
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

#: The child imports these anew, so it sees none of the test's patches and none of their state.
FRESH = ("avalanche", "avalanche_sd")
_PATH = list(sys.path)


class ForkingPopen(subprocess.Popen):
    """Runs ``[sys.executable, ...]`` in a copy of this process, with its own ID, pipes and signals.

    Other commands start as usual. So do all on a machine with CUDA, which cannot be forked.
    """

    def __init__(self, args, **options):
        can_fork = sys.platform == "linux" and not torch.cuda.is_available()
        if can_fork and not options.get("shell") and args[0] == sys.executable:
            environment = dict(options.get("env") or os.environ)
            options["preexec_fn"] = partial(_run, list(map(str, args[1:])), environment)
        super().__init__(args, **options)


def _run(words, environment):
    """Takes the place of ``exec``, and so never returns."""
    status = 1
    try:
        _leave_pytest(environment)
        _interpret(words)
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
        finally:
            os._exit(status if isinstance(status, int) else 1)


def _leave_pytest(environment):
    # Objects still hold these descriptors, so their numbers must not come free for other files.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in [int(link.name) for link in Path("/proc/self/fd").iterdir()]:
        if descriptor > 2:
            os.dup2(nothing, descriptor)
    sys.stdin, sys.stdout, sys.stderr = (
        os.fdopen(number, mode, buffering=1, closefd=False) for number, mode in enumerate("rww")
    )
    os.environ.clear()
    os.environ.update(environment)
    # tqdm's own lock is shared with the parent, which would hang if we were killed holding it.
    tqdm.set_lock(threading.RLock())
    logging.root.handlers.clear()
    warnings.resetwarnings()
    warnings.simplefilter("ignore", DeprecationWarning)
    warnings.showwarning = lambda *parts: sys.stderr.write(warnings.formatwarning(*parts[:4]))
    for name in [name for name in sys.modules if name.partition(".")[0] in FRESH]:
        del sys.modules[name]
    gc.freeze()
    gc.enable()


def _interpret(words):
    """Understands ``python [-P] [-u] (-c code | -m module | file) [argument ...]``."""
    end = next(index for index, word in enumerate(words) if not word.startswith("-"))
    flags, sys.argv = "".join(words[:end]), words[end:]
    sys.path = _PATH if "P" in flags else ["", *_PATH]
    if flags.endswith("c"):
        exec(words[end], {"__name__": "__main__"})
    elif flags.endswith("m"):
        runpy.run_module(words[end], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[end], run_name="__main__")
