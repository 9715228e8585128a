"""GPM+SD by the rule of the script from the lab of SD's authors.

    avalanche-sd run cifar100-10-short/gpm method.name=examples/gpm_sd_lab.py:LabGPMSD \
        method.plain=conv1

That script is ``MS/GPM_cifar.py`` in github.com/dmcv-ecnu/MindSpore_ModelZoo, at commit 40113488.
This file follows its rule and has none of its code. The script also averages its predictions over
each test image and its mirror image, which a run with this method does not.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from avalanche_sd import InputError
from avalanche_sd.methods import Constraint, Covariance, GPMMethod, Memory, Position
from avalanche_sd.subspace import intersection

#: The script's tolerance is a singular value of 0.025 in the matrix of both bases.
MIN_COSINE = 1 - 0.025**2
#: The shares of energy that are kept of I, of a task's own inputs, and of the union and of R.
STABLE_SHARE, TASK_SHARE, UNION_SHARE = 0.99, 0.94, 0.999
#: The slacks on I and on R, and the factor by which both shrink with each task.
STABLE_SLACK, PLASTIC_SLACK, SLACK_DECAY = 5e-5, 1e-6, 0.9


class LabGPMSD(GPMMethod):
    """Runs GPM alongside, and from the third task on protects I and R in place of its basis.

    I accumulates the intersections of GPM's basis with each new task's space. R is what lies
    outside I of the union of the tasks' leading directions, from the second task on.
    """

    plain: tuple[str, ...] | str = ()
    """The names of the layers that keep plain GPM. In the script that is the first layer."""

    def check(self, layers: Sequence[str]) -> None:
        super().check(layers)
        if unknown := sorted(self._plain_layers() - set(layers)):
            raise InputError(f"plain: no layer is named {unknown[0]!r}. Choose from {layers}.")

    def empty(self, size: int) -> Memory:
        memory = super().empty(size)
        # "tasks" counts the tasks so far, and stays 0 while the layer follows plain GPM.
        return {**memory, **dict.fromkeys(["I", "union", "R"], memory["basis"]), "tasks": 0}

    def remember(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        grown = {**memory, **super().remember(memory, covariance, at)}
        if at.layer in self._plain_layers() or not memory["basis"].numel():
            return grown
        own = _leading(*covariance.spectrum(), self.threshold_at(at))
        shared = intersection(memory["basis"], own, MIN_COSINE) / 2**0.5
        stable = _leading(*_of_columns(shared, memory["I"]).spectrum(), STABLE_SHARE)

        stack = torch.cat(
            [memory["union"], shared, _leading(*covariance.spectrum(), TASK_SHARE)], dim=1
        )
        if memory["tasks"]:
            stack = stack[:, : covariance.size]
        union = _leading(*_of_columns(stack).spectrum(), UNION_SHARE)
        plastic = _leading(*_of_columns(union).new_directions(stable), UNION_SHARE)
        return {**grown, "I": stable, "union": union, "R": plastic, "tasks": at.task + 1}

    def constrain(self, memory: Memory) -> Constraint:
        if not memory["tasks"]:
            return super().constrain(memory)
        stable, plastic, decay = memory["I"], memory["R"], SLACK_DECAY ** memory["tasks"]
        strengths = [
            stable.new_full((stable.shape[1],), 1 - STABLE_SLACK * decay),
            plastic.new_full((plastic.shape[1],), 1 - PLASTIC_SLACK * decay),
        ]
        spaces = {"I_hat": stable.shape[1], "R_hat": plastic.shape[1]}
        return Constraint(torch.cat([stable, plastic], dim=1), torch.cat(strengths), spaces=spaces)

    def _plain_layers(self) -> set[str]:
        return {self.plain} if isinstance(self.plain, str) else set(self.plain)


def _of_columns(*blocks: Tensor) -> Covariance:
    """Return the covariance whose eigenvectors are the left singular vectors of these columns."""
    return Covariance.of(torch.cat(blocks, dim=1).T)


def _leading(values: Tensor, vectors: Tensor, share: float) -> Tensor:
    """Return the leading eigenvectors whose cumulative share of the energy stays below ``share``.

    Unlike the script, this keeps at least one, so that a very narrow layer is protected too.
    """
    below = int((values.cumsum(0) < min(share, 1) * values.sum()).sum())
    return vectors[:, : max(below, int(values.sum() > 0))]
