"""Networks with a head for each task."""

from typing import Any

from avalanche.models import MultiTaskModule
from torch import Tensor, nn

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
        return self.get_submodule(str(task_label))(x)


class MultiHeadNetwork(MultiTaskModule):
    """Base class for a network with a shared backbone, ``features``, followed by ``heads``."""

    heads: TaskHeads

    def features(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, task_labels: Tensor | int | None) -> Any:
        # Only the heads split a batch by task, so that BatchNorm sees all of it.
        return self.heads(self.features(x), task_labels)

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        return self.forward(x, task_label)


def tasks_in(labels: Tensor | int | None) -> list[int]:
    """Return the distinct tasks among a batch's labels."""
    if isinstance(labels, Tensor):
        return sorted(set(labels.reshape(-1).tolist()))
    return [] if labels is None else [labels]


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
