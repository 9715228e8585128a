"""Weight merging: BECAME (Li et al., ICML 2025), and the 1/t of Connector (Lin et al., 2022)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from avalanche_sd.errors import InputError, setting
from avalanche_sd.methods import Context, Extension, Task


class WeightMerging(Extension):
    """Trains each task on without projection, and keeps a point between the two solutions.

    With ``W`` the weights after projected training, and ``D`` their change in the second,
    unprojected phase, the task ends at ``W + λ D``. The first task has no second phase. What the
    method freezes stays frozen in it. Each experience must be one whole task, and regression needs
    ``"1/t"``. With a pretrained model, call ``projector.end_task(loader, task=-1)`` before the
    first ``remember``, so that ``Λ`` covers that data too.
    """

    coefficient: Literal["fisher", "1/t"] = "fisher"
    """The share λ of the unprojected change ``D`` that is kept. ``"fisher"`` is BECAME's
    ``Σ F D² / Σ (F + Λ) D²``, where ``F`` is this task's diagonal Fisher information, and ``Λ`` is
    the sum of the earlier tasks'. ``"1/t"`` is one over the task's number, and stores no ``Λ``."""

    resumes_within_a_task: ClassVar[bool] = True
    moves_old_outputs: ClassVar[bool] = True

    def end_task(self, task: Task) -> None:
        if task.tasks:
            task.scratch["coefficient"] = self._merge(task)
        if self.coefficient == "fisher":
            task.scratch["fisher"] = task.fisher()

    def remember(self, task: Task) -> dict[str, Any]:
        precision, added = dict(task.stored.get("precision", {})), task.added_names()
        for name, fisher in task.scratch.get("fisher", {}).items():
            if name not in added:  # no later task will have those
                precision[name] = fisher.float() + _old_precision(precision, name, like=fisher)
        coefficients = task.stored.get("coefficients", [])
        return {
            "precision": precision,
            "coefficients": [*coefficients, task.scratch.get("coefficient")],
        }

    def check_state(self, context: Context) -> None:
        if self.coefficient == "fisher" and context.tasks and not context.stored.get("precision"):
            raise InputError(
                "WeightMerging needs the Fisher information of the earlier tasks, which this "
                "state lacks. Use it from the first task on, or set "
                f"{setting('method.extensions.weight-merging.coefficient', '1/t')}."
            )

    def report(self, context: Context) -> dict[str, Any]:
        return {"merge_coefficients": context.stored.get("coefficients", [])}

    def _merge(self, task: Task) -> float:
        """Run the second phase, merge its weights with those of the first, and return λ."""
        statistics = [buffer for buffer in task.model.buffers() if buffer.is_floating_point()]
        parameters = task.parameters()
        projected = {each: each.detach().clone() for each in (*parameters.values(), *statistics)}
        coefficient = 0.0  # if the second phase fails, the projected weights are restored
        try:
            task.train(projected=False)
            if self.coefficient == "1/t":
                coefficient = 1 / (task.tasks + 1)
            else:
                changes = {name: p.detach() - projected[p] for name, p in parameters.items()}
                coefficient = _optimal(changes, task.fisher(), task.stored["precision"])
        finally:
            with torch.no_grad():
                for tensor, before in projected.items():
                    if not torch.equal(tensor, before):  # a constant mask may hold infinities
                        tensor.copy_(before.lerp(tensor, coefficient) if coefficient else before)
        return coefficient


def _optimal(
    changes: Mapping[str, Tensor], fisher: Mapping[str, Tensor], precision: Mapping[str, Tensor]
) -> float:
    """Return the λ that minimises the Laplace approximation of all tasks' loss along the path."""
    new = old = 0.0
    for name, change in changes.items():
        squared = change.cpu().double().square()
        new += float((fisher.get(name, 0) * squared).sum())
        old += float((_old_precision(precision, name, like=squared) * squared).sum())
    return new / (new + old) if new else 0.0


def _old_precision(precision: Mapping[str, Tensor], name: str, like: Tensor) -> Tensor:
    """Return a parameter's Λ, with zeros where it is new or has grown, as a classifier does."""
    padded = torch.zeros_like(like, dtype=torch.float32)
    if name in precision:
        padded[tuple(map(slice, precision[name].shape))] = precision[name]
    return padded
