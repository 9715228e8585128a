"""How far a layer's newest task overlaps its earlier ones, as Space Decoupling measures it."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from avalanche_sd.engine.method import Memory
from avalanche_sd.maths.covariance import Covariance

#: The memory's entry for an ``Overlap``. It is absent until two tasks have used the layer, and in
#: the states of the first release.
ENTRY = "task_overlap"


class Overlap(NamedTuple):
    """Compares a task's inputs, and its own space S_t, with the historic space before it."""

    #: The number of tasks before this one.
    task: int
    #: The share of the task's input energy that lies in the historic space.
    energy: float
    #: These three summarise the principal cosines between the two spaces.
    largest_cosine: float
    median_cosine: float
    smallest_cosine: float
    #: The cosine from which a direction counted as shared.
    tolerance: float


def stored_overlap(memory: Memory) -> Overlap | None:
    return Overlap(**memory[ENTRY]) if ENTRY in memory else None


def energy_share(covariance: Covariance, basis: Tensor) -> float:
    """Return the share of the energy that lies in a subspace. Zero inputs lie in every one."""
    total = covariance.trace()
    return min(1.0, float(covariance.energies(basis).sum()) / total) if total else 1.0


def overlaps_of(layers: Mapping[str, Sequence[Memory]], task: int) -> dict[str, dict[str, float]]:
    """Return this task's overlap in each layer that measured one, as the mean over its groups."""
    report = {}
    for name, memories in layers.items():
        groups = [each for each in map(stored_overlap, memories) if each and each.task == task]
        if groups:
            keys = [key for key in Overlap._fields if key != "task"]
            report[name] = {key: fmean(getattr(each, key) for each in groups) for key in keys}
    return report
