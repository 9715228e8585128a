"""Networks with a head for each task."""

from operator import index
from typing import Any

from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from avalanche_sd.engine.batches.tagged import tasks_in
from avalanche_sd.utils.module_tree import modules_of


class TaskHeads(MultiTaskModule):
    """One linear head for each task.

    All heads are created up front, so evaluating an unseen task never adds parameters to the model.
    """

    def __init__(self, features: int, tasks: int, classes: int, bias: bool = False) -> None:
        super().__init__()
        self.max_class_label = classes
        for task in range(tasks):
            self.add_module(str(task), nn.Linear(features, classes, bias=bias))

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        # Without `index`, the compiler would treat the number as a symbol, which has no name.
        return self.get_submodule(str(index(task_label)))(x)


class MultiHeadNetwork(MultiTaskModule):
    """Base class for a network with a shared backbone, ``features``, followed by ``heads``."""

    heads: TaskHeads

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Given a tensor, Avalanche's heads wait for the device six times in a step. It is replaced
        # here, and not in `forward`, so that `compile()` gets a number and needs no graph break.
        if "task_labels" in kwargs:
            kwargs["task_labels"] = _as_one_task(kwargs["task_labels"])
        elif len(args) == 2:
            args = args[0], _as_one_task(args[1])
        return super().__call__(*args, **kwargs)

    def features(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, task_labels: Tensor | int | None) -> Any:
        # Only the heads split a batch by task, so that BatchNorm sees all of it.
        return self.heads(self.features(x), task_labels)

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        return self.forward(x, task_label)


def _as_one_task(labels: Any) -> Any:
    """Return the task's number if the labels hold only one, and otherwise the labels."""
    tasks = tasks_in(labels)
    return int(tasks[0]) if len(tasks) == 1 else labels


def head_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Return the name prefixes of a model's per-task heads, such as ``("heads.",)``.

    The heads are taken to be the innermost ``MultiTaskModule`` instances, other than the model
    itself.
    """
    return tuple(
        f"{name}."
        for name, module in modules_of(model).items()
        if name
        and isinstance(module, MultiTaskModule)
        and sum(isinstance(inner, MultiTaskModule) for inner in module.modules()) == 1
    )
