"""Networks with a head for each task."""

from typing import Any

from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from avalanche_sd.utils.module_tree import modules_of


class TaskHeads(MultiTaskModule):
    """A head for each task. All exist from the start, so evaluation never changes the model."""

    def __init__(self, features: int, tasks: int, classes: int, bias: bool = False) -> None:
        super().__init__()
        self.max_class_label = classes
        for task in range(tasks):
            self.add_module(str(task), nn.Linear(features, classes, bias=bias))

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        return self.get_submodule(str(task_label))(x)


class MultiHeadNetwork(MultiTaskModule):
    """``features``, then ``heads``."""

    heads: TaskHeads

    def features(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, task_labels: Tensor | int | None) -> Any:
        # Only the heads split a batch by task, so that BatchNorm sees all of it.
        return self.heads(self.features(x), task_labels)

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        return self.forward(x, task_label)


def head_prefixes(model: nn.Module) -> tuple[str, ...]:
    """In any model, the innermost multi-task modules below the root hold the per-task heads."""
    return tuple(
        f"{name}."
        for name, module in modules_of(model).items()
        if name
        and isinstance(module, MultiTaskModule)
        and sum(isinstance(inner, MultiTaskModule) for inner in module.modules()) == 1
    )
