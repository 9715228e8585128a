"""TRGP's scaling matrices: chosen when a task begins, trained with it, and kept for it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_sd.engine.batches.runner import BatchRunner
from avalanche_sd.engine.layers import Layer, find_layers
from avalanche_sd.engine.state import Offsets, State
from avalanche_sd.errors import NumericalError
from avalanche_sd.maths.linalg import to_cpu_float64
from avalanche_sd.methods.trgp.gradient_probe import probe_gradients
from avalanche_sd.methods.trgp.method import TRGPMethod
from avalanche_sd.methods.trgp.region import Region
from avalanche_sd.methods.trgp.scaled_layer import Rescaling, rescaled
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.eval_mode import swapped_values
from avalanche_sd.utils.gradient_sync import GradientAverager
from avalanche_sd.utils.module_tree import unwrapped


def is_scaling(name: str) -> bool:
    """Whether the parameter of that name is one of the matrices in training."""
    return re.search(r"(^|\.)scaling_-?\d+_\d+\w*$", name) is not None


class Scaling:
    """While a task trains, its matrices are parameters of their layers' modules.

    So whatever saves and restores the best epoch, clips gradients or moves the model takes them
    along. When the task is remembered they move into the state, and the model is plain again.
    """

    def __init__(self, method: TRGPMethod) -> None:
        self._method = method
        self.state = State()
        #: The matrices in training, by task label.
        self.open: dict[int, Offsets] = {}
        self._owners: dict[int, list[tuple[Layer, str]]] = {}
        self._cache: dict[tuple[Any, ...], tuple[Region, list[Tensor]]] = {}
        #: Kept while a task trains, since a search would cost each step more with each new head.
        self._layers: dict[str, Layer] = {}
        self._task: int | None = None
        self._hooks = ExitStack()
        self._averager: GradientAverager | None = None

    @property
    def offsets(self) -> Mapping[int, Offsets]:
        return {**self.state.scalings, **self.open}

    def use(self, state: State) -> None:
        self.state, self._cache = state, {}

    def begin(self, task: int, runner: BatchRunner, batches: Iterable[Any]) -> None:
        """Choose the trust regions. A task that comes again goes on with those that it has."""
        if task in self.open:
            return
        self._layers = layers = find_layers(runner.model)
        offsets = self.state.scalings.get(task)
        if offsets is None:
            with self.applied(runner.model, None):
                offsets = self._choose(layers, runner, batches)
        self.open[task], self._owners[task] = {}, []
        for name, by_old_task in offsets.items():
            layer, self.open[task][name] = layers[name], {}
            for old, offset in by_old_task.items():
                # Attention may keep several weights in one module.
                attribute = f"scaling_{task}_{old}{layer.attributes[0].removesuffix('weight')}"
                parameter = offset.to(layer.weight, copy=True)
                self.open[task][name][old] = parameter = nn.Parameter(parameter)
                layer.module.register_parameter(attribute, parameter)
                self._owners[task].append((layer, attribute))
        self._keep_in_step(runner.model)
        self._install(runner.model)

    def finished(self, task: int) -> Offsets:
        """The task's matrices, as the state keeps them."""
        offsets = self.offsets.get(task, {})
        for name, by_old_task in offsets.items():
            if not all(offset.isfinite().all() for offset in by_old_task.values()):
                raise NumericalError(
                    f"The scaling of layer {name!r} holds NaN or infinity, so nothing was "
                    "remembered. Lower the learning rate."
                )
        return {
            name: {old: to_cpu_float64(offset).clone() for old, offset in by_old_task.items()}
            for name, by_old_task in offsets.items()
        }

    def close(self, task: int, model: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in optimizers:
            self.withdraw(optimizer, task)
        self.open.pop(task, None)
        self._cache = {key: value for key, value in self._cache.items() if key[0] != task}
        for layer, attribute in self._owners.pop(task, ()):
            delattr(layer.module, attribute)
        self._keep_in_step(model)
        self._install(model)

    def enrol(self, optimizer: Optimizer) -> None:
        """Each matrix joins its weight's group: a new group would break a live scheduler."""
        self._layers = {}  # Avalanche may have replaced a head
        groups = {id(part): group for group in optimizer.param_groups for part in group["params"]}
        for layer, attribute, parameter in self._in_training():
            if id(layer.weight) in groups and id(parameter) not in groups:
                group = groups[id(layer.weight)]
                group["params"].append(parameter)
                if "param_names" in group:
                    group["param_names"].append(f"{layer.name}.{attribute}")

    def withdraw(self, optimizer: Optimizer, task: int | None = None) -> None:
        own = {id(parameter) for _, _, parameter in self._in_training(task)}
        for group in optimizer.param_groups:
            for index in reversed(range(len(group["params"]))):
                if id(group["params"][index]) in own:
                    optimizer.state.pop(group["params"].pop(index), None)
                    del group.get("param_names", [])[index : index + 1]

    @contextmanager
    def applied(self, model: nn.Module, task: int | None) -> Iterator[None]:
        """Within this, the model computes as ``task``, or without scaling. It may be nested."""
        outer, self._task = self._task, task
        try:
            self._install(model)
            yield
        finally:
            self._task = outer
            self._install(model)

    @contextmanager
    def folded(self, model: nn.Module, task: int) -> Iterator[None]:
        """Within this, the model's own parameters hold the task's effective values."""
        with torch.no_grad():
            pairs = [
                pair
                for each in self._rescalings(model, task)
                for pair in zip(each.layer.parameters, each.effective_parameters(), strict=True)
            ]
        with self.applied(model, None), swapped_values(pairs):
            yield

    def export(self, model: nn.Module, task: int) -> nn.Module:
        copies: dict[int, Any] = {}
        with self.folded(model, task):
            exported = deepcopy(unwrapped(model), copies)
        for layer, attribute, _ in self._in_training():
            delattr(copies[id(layer.module)], attribute)
        return exported

    def __getstate__(self) -> dict[str, Any]:
        return dict(self.__dict__, _task=None, _hooks=ExitStack(), _cache={}, _averager=None)

    def _keep_in_step(self, model: nn.Module) -> None:
        if self._averager is not None:
            self._averager.remove()
        self._averager, peers, training = None, Peers(model), list(self._in_training())
        if peers.count > 1 and training:
            matrices = [parameter for _, _, parameter in training]
            weights = [layer.weight for layer, _, _ in training]
            self._averager = GradientAverager(peers, matrices, triggers=weights)

    def _choose(
        self, layers: Mapping[str, Layer], runner: BatchRunner, batches: Iterable[Any]
    ) -> Offsets:
        candidates = [
            layers[name] for name in self.state.layers if layers[name].weight.requires_grad
        ]
        gradients = probe_gradients(candidates, runner, batches) if candidates else {}
        offsets: Offsets = {}
        for name, gradient in gradients.items():
            offsets[name] = {}
            for old in self._method.trust_region(self.state.layers[name], gradient):
                rank = max(map(len, self._columns(name, old)))
                offsets[name][old] = gradient.new_zeros(len(gradient), rank, rank)
        return offsets

    def _install(self, model: nn.Module) -> None:
        self._hooks.close()
        scaled = [] if self._task is None else list(self._rescalings(model, self._task))
        if scaled:  # a compiled graph would skip these hooks, or keep those of another task
            self._hooks.enter_context(torch.compiler.set_stance("force_eager"))
        for rescaling in scaled:
            self._hooks.enter_context(rescaled(rescaling))

    def _rescalings(self, model: nn.Module, task: int) -> Iterator[Rescaling]:
        offsets = {name: own for name, own in self.offsets.get(task, {}).items() if own}
        if offsets and not (task in self.open and _are_current(self._layers, offsets)):
            self._layers = find_layers(model)
        for name, by_old_task in offsets.items():
            layer, matrices = self._layers[name], list(by_old_task.values())
            key = task, name, task in self.open, layer.weight.device, layer.weight.dtype
            if key not in self._cache:
                # A tensor made in inference mode could not be trained with later.
                with torch.inference_mode(False):
                    bases = [memory["basis"] for memory in self.state.layers[name]]
                    spaces = [self._columns(name, old) for old in by_old_task]
                    kept = [] if task in self.open else [part.to(layer.weight) for part in matrices]
                    self._cache[key] = Region(bases, spaces, like=layer.weight), kept
            region, kept = self._cache[key]
            yield Rescaling(layer, region, kept or matrices)

    def _columns(self, layer: str, old: int) -> list[list[int]]:
        return [memory["columns"][old] for memory in self.state.layers[layer]]

    def _in_training(self, task: int | None = None) -> Iterator[tuple[Layer, str, Tensor]]:
        for label, owners in self._owners.items():
            for layer, attribute in owners if task in (None, label) else ():
                yield layer, attribute, getattr(layer.module, attribute)


def _are_current(layers: Mapping[str, Layer], names: Iterable[str]) -> bool:
    return all(name in layers and layers[name].is_current for name in names)
