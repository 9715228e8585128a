"""Chooses the device, tunes the memory allocator, and describes the hardware and software."""

import ctypes
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from avalanche_sd import __version__
from avalanche_sd.errors import InputError
from avalanche_sd.experiments.running import torchrun
from avalanche_sd.maths.tensors import float64_device

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(name: str | None) -> torch.device:
    """The named device, if this machine has it. By default CUDA where present, else the CPU."""
    present = ["cpu"]
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        count = torch.accelerator.device_count()
        present += [accelerator.type, *(f"{accelerator.type}:{index}" for index in range(count))]
    if name is None:
        name = "cuda" if "cuda" in present else "cpu"
    if name.lower() not in present:
        raise InputError(
            f"--device: this machine has no {name!r}. Choose from: {', '.join(present)}."
        )
    return torch.device(name.lower())


def choose_devices(names: Sequence[str]) -> list[torch.device]:
    """Return the named devices, or the default one. A bare ``cuda`` expands to all GPUs."""
    every_gpu = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    chosen = [choose_device(name) for name in names] or [choose_device(None)]
    return [each for one in chosen for each in (every_gpu if str(one) == "cuda" else [one])]


def make_current(device: torch.device) -> None:
    """Select a numbered GPU. PyTorch's own checks would otherwise take memory on the first."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def repeat_convolutions_exactly() -> None:
    """Keep cuDNN from algorithms that add in a varying order, so that a seed fixes the result.

    This affects the whole process, so only the command line calls it.
    """
    torch.backends.cudnn.deterministic = True


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the kernel.

    Otherwise each training step has to map the memory for its activations again, which can take a
    quarter of its time. This affects the whole process, so only the command line calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def peak_memory(device: torch.device) -> int:
    """Return the peak memory in bytes: of the tensors on CUDA, and otherwise of the process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return 1024 * int(peak[1])  # getrusage would include the parent process's peak
    usage = psutil.Process().memory_info()
    return getattr(usage, "peak_wset", usage.rss)


def describe(device: torch.device) -> dict[str, Any]:
    """Return the hardware and library versions, to be recorded with a run's results."""
    libraries = ("avalanche-lib", "torch", "torchvision", "numpy")
    return {
        "device": str(device),
        "processor": torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        "decompositions": str(float64_device(device)),
        "processes": torchrun.processes(),
        "threads": torch.get_num_threads(),
        "versions": {
            "python": platform.python_version(),
            "avalanche-sd": __version__,
            **{library: version(library) for library in libraries},
        },
    }


def _cpu_name() -> str:
    table = Path("/proc/cpuinfo")
    for line in table.read_text().splitlines() if table.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
