"""Networks with a head for each task."""

from operator import index
from typing import Any

from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from avalanche_sd.engine.batches.tagged import tasks_in
from avalanche_sd.errors import InputError
from avalanche_sd.utils.module_tree import modules_of


class TaskHeads(MultiTaskModule):
    """One linear head for each task, named by its task label."""

    def __init__(self, features: int, tasks: int, classes: int, bias: bool = False) -> None:
        super().__init__()
        self.max_class_label = classes
        for task in range(tasks):
            self.add_module(str(task), nn.Linear(features, classes, bias=bias))

    def __contains__(self, task: int) -> bool:
        return str(index(task)) in self._modules

    def add(self, task: int, classes: int) -> None:
        """Add a head like the first one, or a wider one if that has fewer than ``classes``."""
        first: Any = next(self.children())
        classes = max(classes, first.out_features)
        head = nn.Linear(first.in_features, classes, bias=first.bias is not None)
        self.add_module(str(index(task)), head.to(first.weight).train(self.training))
        self.max_class_label = max(self.max_class_label, classes)

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        # Without `index`, the compiler would treat the number as a symbol, which has no name.
        return self.get_submodule(str(index(task_label)))(x)


class MultiHeadNetwork(MultiTaskModule):
    """Base class for a network with a shared backbone, ``features``, followed by ``heads``.

    It is built with a number of heads, and gains one when a strategy meets a further task.
    """

    heads: TaskHeads

    def add_task(self, task: int, classes: int = 0) -> None:
        """Add a head for this task label, with at least ``classes`` outputs, if it has none.

        Strategies call this themselves. In your own loop, call it before you build the optimizer.
        """
        if task not in self.heads:
            self.heads.add(task, classes)

    def adaptation(self, experience: Any) -> None:
        super().adaptation(experience)
        for task in sorted(set(getattr(experience, "task_labels", ()))):
            self.add_task(task, int(max(experience.classes_in_this_experience)) + 1)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Given a tensor, Avalanche's heads wait for the device six times in a step. It is replaced
        # here, and not in `forward`, so that `compile()` gets a number and needs no graph break.
        if "task_labels" in kwargs:
            kwargs["task_labels"] = self._as_one_task(kwargs["task_labels"])
        elif len(args) == 2:
            args = args[0], self._as_one_task(args[1])
        return super().__call__(*args, **kwargs)

    def features(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, task_labels: Tensor | int | None) -> Any:
        # Only the heads split a batch by task, so that BatchNorm sees all of it.
        return self.heads(self.features(x), task_labels)

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        return self.forward(x, task_label)

    def _as_one_task(self, labels: Any) -> Any:
        """Return the task's number if the labels hold only one, and otherwise the labels."""
        tasks = tasks_in(labels)
        for task in tasks:
            if task not in self.heads:
                raise InputError(f"The network has no head for task {task}. Call its add_task.")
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
