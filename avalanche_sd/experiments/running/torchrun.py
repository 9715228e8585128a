"""Support for runs launched by ``torchrun``. Only rank 0 prints and writes files."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.utils.distributed import is_distributed

#: The other ranks wait while rank 0 downloads and decodes a data set. NCCL would give up after
#: ten minutes.
TIMEOUT = timedelta(hours=6)


def processes() -> int:
    """Return the number of processes that torchrun started, or 1 without torchrun."""
    # WORLD_SIZE alone does not imply torchrun, since some clusters set it for every job.
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def check_batch_size(config: Config) -> None:
    """Raise ``InputError`` unless the batch size can be divided among the processes.

    ``train.batch_size`` is the global batch size, so that a config means the same on any number of
    processes.
    """
    size, count = config.train.batch_size, processes()
    # BatchNorm needs at least two examples on each rank.
    least = count if config.model.name == "mlp" else 2 * count
    if count > 1 and (size % count or size < least):
        raise InputError(
            f"train.batch_size: {count} processes share each batch, so it should be a multiple "
            f"of {count}, and at least {least} (got {size})."
        )


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Join the process group if under torchrun, and yield the device for this process.

    Within the context, the output of all ranks but rank 0 is discarded.
    """
    with ExitStack() as stack:
        if processes() > 1:
            if device.type == "cuda":
                device = _own_gpu(device)
                torch.cuda.set_device(device)
            # Import Avalanche first: once the process group exists, that fails on all ranks but 0.
            import_module("avalanche")
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
            stack.callback(dist.destroy_process_group)
        if rank():
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        yield device


def _own_gpu(device: torch.device) -> torch.device:
    index, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if device.index is not None or index >= count:
        raise InputError(
            f"Under torchrun each process takes one of this machine's {count} GPUs. Pass "
            f"--device cuda, and --nproc-per-node {count} or fewer."
        )
    return torch.device("cuda", index)
