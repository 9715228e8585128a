"""Refuses a run that cannot fit in memory, before the system kills it for trying.

Each figure is a lower bound. An allocation that fails later is reported by ``exits``.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from avalanche.models.utils import avalanche_forward
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config.method_configs import Imported
from avalanche_sd.experiments.config.schema import BENCHMARKS, Config, Facts, MLPConfig
from avalanche_sd.experiments.running import catalog
from avalanche_sd.utils.free_memory import free_memory
from avalanche_sd.utils.text import byte_size

#: The accuracy matrix grows with the square of the number of tasks, and takes gigabytes at this.
MOST_TASKS = 10_000
#: Below this many bytes, it is not worth asking the system how much is free.
_SMALL = 10**6


def check_tasks(config: Config) -> None:
    """Refuse a number of tasks for which even building the heads or the stream would not end."""
    if (facts := config.benchmark.facts) is None:
        return
    _, classes = BENCHMARKS[config.benchmark.name]
    if facts.tasks > (classes or MOST_TASKS):
        most = classes // 2 if classes else MOST_TASKS
        raise InputError(
            f"benchmark.tasks: should be at most {most:,} for {config.benchmark.name} "
            f"(got {facts.tasks:,})."
        )


class Footprint:
    """The main memory that a config's network needs.

    A shipped network is measured on the meta device, which allocates nothing. A user's network is
    watched while it is built, since building it twice could have side effects.

    Args:
        trains_on_cpu: Whether gradients and activations count. A GPU's allocator reports its own
            limit, and does not get the process killed.
    """

    def __init__(self, config: Config, facts: Facts, trains_on_cpu: bool) -> None:
        self._config, self._facts, self._trains_on_cpu = config, facts, trains_on_cpu
        self._model: nn.Module | None = None

    @contextmanager
    def building(self) -> Iterator[None]:
        """Check that the network fits, around the block that builds it."""
        if not isinstance(self._config.model, Imported):
            self._model = self._meta_model()
            weights = sum(each.nbytes for each in self._model.parameters())
            self._require(weights + self._beside_weights(self._model), self._remedy())

        def check(module: nn.Module, name: str, parameter: Tensor | None) -> None:
            # A layer registers its weights before it fills them, which is what takes the memory.
            is_dense = type(parameter) is nn.Parameter and not parameter.is_sparse
            if parameter is not None and is_dense and parameter.is_cpu:
                self._require(parameter.nbytes, self._remedy())

        with register_module_parameter_registration_hook(check):
            yield

    def check_training(self, model: nn.Module, batch_size: int) -> None:
        """Check that a step fits beside the network and the data, which exist by now."""
        if self._trains_on_cpu:
            self._require(self._beside_weights(model), self._remedy())
            self._require(batch_size * self._activations(), f"train.batch_size or {self._remedy()}")

    def _meta_model(self) -> nn.Module:
        try:
            with torch.device("meta"):
                return catalog.build_model(self._config, self._facts, fetch=False)
        except (RuntimeError, TypeError, OverflowError) as error:
            if "overflow" not in str(error).lower():
                raise
            raise InputError(f"model: no machine can hold it. Lower {self._remedy()}.") from None

    def _beside_weights(self, model: nn.Module) -> int:
        """Return the bytes of the gradients and of the optimizer's state."""
        copies = 3 if self._config.train.optimizer == "adam" else 1
        trained = (each for each in model.parameters() if each.requires_grad)
        sizes = (each.nbytes for each in trained if not nn.parameter.is_lazy(each))
        return copies * sum(sizes) if self._trains_on_cpu else 0

    def _activations(self) -> int:
        """Return the bytes that the backward pass keeps for each example, if they are known."""
        if self._model is None or isinstance(self._config.model, MLPConfig):
            return 0
        kept: dict[int, Tensor] = {}

        def keep(tensor: Tensor) -> Tensor:
            if tensor.ndim == 4 and not isinstance(tensor, nn.Parameter):  # a feature map
                kept[id(tensor)] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            avalanche_forward(self._model, torch.empty(2, *self._facts.shape, device="meta"), 0)
        return sum(tensor.nbytes for tensor in kept.values()) // 2

    def _remedy(self) -> str:
        keys = {"width", "hidden", "arguments"} & type(self._config.model).model_fields.keys()
        return f"model.{keys.pop()}" if keys else "the model's size"

    def _require(self, need: int, remedy: str) -> None:
        if need > _SMALL and need > (free := free_memory()):
            raise InputError(
                f"model: it needs at least {byte_size(need)} of memory, but {byte_size(free)} is "
                f"free. Lower {remedy}."
            )
