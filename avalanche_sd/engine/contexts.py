"""What the hooks of an extension are given: a view of the projector, of a task or of a step."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.added_parameters import AddedParameters
from avalanche_sd.engine.batches.runner import BatchRunner, nothing_arrived, targets_of
from avalanche_sd.engine.batches.sampling import SAMPLE_DRAW, TaskData
from avalanche_sd.engine.fisher import Fisher
from avalanche_sd.engine.layers import Layer, add_callers
from avalanche_sd.engine.layers.norms import NORMS
from avalanche_sd.engine.method import Memory, Method
from avalanche_sd.engine.remember import task_capture
from avalanche_sd.engine.state import State
from avalanche_sd.errors import InputError, setting, suggest
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.eval_mode import evaluating, swapped_values, without_ddp
from avalanche_sd.utils.module_tree import parameters_of


@dataclass(frozen=True)
class Context:
    """One extension's view of its projector."""

    model: nn.Module  #: The protected model.
    method: Method  #: The method, with its settings.
    #: The layers that can be projected, by name. Each has a ``module``, ``weight`` and ``bias``.
    layers: Mapping[str, Layer]
    #: What the extension's ``remember`` last returned, on the CPU. At first it is empty.
    stored: Mapping[Any, Any]
    #: For the extension's own use. It is emptied when a task is remembered or a state is loaded.
    cache: dict[Any, Any]
    #: The ``scratch`` of each task that has begun and is not remembered yet, by task label.
    open_tasks: dict[int, dict[str, Any]]
    state: State
    #: Handles of hooks that the extension keeps on the model, by any key. They are removed when a
    #: task is remembered, a state is loaded or the projector detaches.
    hooks: dict[Any, list[RemovableHandle]]

    @property
    def tasks(self) -> int:
        """The number of tasks that have been remembered."""
        return self.state.tasks

    @property
    def memories(self) -> Mapping[str, Sequence[Memory]]:
        """The method's memories, by layer name.

        Most layers have one. A grouped convolution has one for each group, and attention has one
        each for query, key and value.
        """
        return self.state.layers

    def parameters(self) -> dict[str, Tensor]:
        """Return the trainable parameters by name, without the prefixes that wrappers add."""
        named = parameters_of(self.model).items()
        return {name: parameter for name, parameter in named if parameter.requires_grad}


@dataclass(frozen=True)
class _Running(Context):
    """A context that can run batches in the way that the training loop does."""

    runner: BatchRunner

    def forward(self, batch: Any) -> Any:
        """Return the model's output for a batch, without updating running statistics.

        The pass bypasses ``DistributedDataParallel``, so it needs no other rank to take part.
        """
        norms = (each for each in self.model.modules() if isinstance(each, NORMS) and each.training)
        copies = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers(False)]
        with without_ddp(self.model), swapped_values(copies):
            return self.runner.output(batch)

    def criterion(self, output: Any, targets: Any) -> Tensor:
        """Return the training loss of an output for these targets, without any penalty."""
        return self.runner.loss_of(output, targets)

    def loss(self, batch: Any) -> Tensor:
        """Return the training loss of a labelled batch, without any penalty."""
        targets = self.runner.targets(batch)
        return self.criterion(self.forward(batch), targets)


@dataclass(frozen=True)
class Step(_Running):
    """One training step."""

    batch: Any  #: The batch that the step trains on.
    #: The model's output for ``batch``. In ``around_step`` it does not exist yet, and is ``None``.
    output: Any = None
    #: The task label of each example, if a batch may mix tasks.
    task_labels: Tensor | None = None


@dataclass(frozen=True)
class Task(_Running):
    """One task, as it begins, ends or is remembered."""

    label: int  #: The task's label.
    data: TaskData
    added: AddedParameters
    #: The constraints that the task trains under, by layer name, one for each group.
    constraints: Mapping[str, Sequence[Constraint]]
    #: Trains the task again, with or without projection. Only ``end_task`` is given one.
    trainer: Callable[[bool], None] | None = None

    @property
    def scratch(self) -> dict[str, Any]:
        """A dict for the extension's own use, which is dropped once this task is remembered."""
        return self.open_tasks.setdefault(self.label, {})

    @property
    def batches(self) -> Iterable[Any]:
        """All of the task's batches. They can be read more than once."""
        if isinstance(self.data.source, Iterator):
            raise InputError(
                "This method reads a task's batches several times, but an iterator can be read "
                "only once. Pass a loader or a list."
            )
        return self.data

    def sample(self) -> Iterable[Any]:
        """Return batches of as many randomly chosen examples as the setting ``samples`` says."""
        return replace(self.data, count=self.method.samples, draw=SAMPLE_DRAW)

    def add_parameter(self, layer: str, name: str, value: Tensor) -> nn.Parameter:
        """Register a copy of ``value`` on a layer's module, and train it until the task ends.

        It joins the optimizer's group of the layer's weight, or else the first group. Its gradient
        is averaged over the ranks. It is not projected, and is removed when the task is remembered.
        """
        if layer not in self.layers:
            choices = suggest(str(layer), self.layers)
            raise InputError(f"add_parameter takes a layer's name, and not {layer!r}. {choices}")
        return self.added.add(self.label, self.layers[layer], name, value)

    def keep_hooks(self, handles: Iterable[RemovableHandle]) -> None:
        """Have these hooks on the model for as long as the task's added parameters are."""
        self.added.installed.hooks(self.label, handles, recompiles=True)

    def covariances(self) -> dict[str, list[Covariance]]:
        """Return the input covariances on ``sample()``, for the projected layers as they run."""
        batches = self.batches if self.method.samples is None else self.sample()
        captured = task_capture(self.state, self.method, self.runner, batches)
        add_callers(dict(self.layers), self.model, captured.callers)
        return captured.covariances

    def added_names(self) -> set[str]:
        """Return the names in the model of all parameters that ``add_parameter`` has added."""
        return self.added.names(self.model)

    def fisher(self) -> dict[str, Tensor]:
        """Estimate the diagonal Fisher information of the parameters that this task uses.

        It takes one pass over ``batches`` in evaluation mode, with labels that are drawn from the
        model's own predictions. The result is a mean over examples, on the CPU.
        """
        peers = Peers(self.model)
        fisher = Fisher(self.parameters(), self.data.noise())
        with peers.fail_together(), evaluating(self.model), torch.enable_grad():
            for batch in self.batches:
                _refuse_regression(batch)
                fisher.observe(self.runner.differentiable(batch, self.runner.output(batch)))
        if not (estimate := fisher.mean(peers)):
            raise nothing_arrived()
        return estimate

    def train(self, *, projected: bool = True) -> None:
        """Train on the task once more, from the present weights and on the same schedule.

        Without projection, what the method freezes (such as norm layers) still stays frozen.
        """
        if self.trainer is None:
            raise InputError(
                "An extension asked to train the task again, which only its end_task can do. In "
                "a loop of your own, call projector.end_task(loader, train=function), where the "
                "function trains the task for all its epochs."
            )
        self.trainer(projected)


def _refuse_regression(batch: Any) -> None:
    targets = targets_of(batch)
    is_real = isinstance(targets, Tensor) and targets.is_floating_point()
    if is_real and ((targets < 0) | (targets > 1)).any():
        raise InputError(
            "The Fisher information is estimated for classifiers, but these targets are real "
            "numbers. For weight merging, set "
            f"{setting('method.extensions.weight-merging.coefficient', '1/t')}."
        )
