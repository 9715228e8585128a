"""The ways in which Space Decoupling can be read, each applied to the covariances of one run."""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from typing import Literal, NamedTuple

from torch import Tensor

from avalanche_sd.engine.method import Memory, Position
from avalanche_sd.maths import bases
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.ranks import energy_rank
from avalanche_sd.methods.gpm import GPMMethod
from avalanche_sd.methods.trgp.method import TRGPMethod


class Reading(NamedTuple):
    min_cosine: float = bases.MIN_COSINE
    accumulate: bool = False
    #: Whether S_t meets each earlier task's space, rather than their sum.
    pairwise: bool = False
    #: What a task would protect alone, or the old and new directions that TRGP picks for it.
    task_space: Literal["own", "trgp"] = "own"
    #: Whether ε is a share of the energy in the part, or of that in the whole covariance.
    epsilon_of: Literal["part", "whole"] = "part"


READINGS = [
    reading._replace(accumulate=accumulate)
    for reading in (
        Reading(min_cosine=0.9999),
        Reading(),
        Reading(min_cosine=0.99),
        Reading(pairwise=True),
        Reading(task_space="trgp"),
        Reading(epsilon_of="whole"),
    )
    for accumulate in (False, True)
]


class Spaces(NamedTuple):
    """S̄(t) and S_t, for each task."""

    historic: list[Tensor]
    tasks: list[Tensor]


class Layer:
    def __init__(self, name: str, covariances: Sequence[Covariance], method: GPMMethod) -> None:
        self._name, self._covariances, self._method = name, covariances, method

    def dimensions(self, reading: Reading) -> Iterator[list[int]]:
        """R, R̂, I and Î after each task but the first."""
        historic, tasks = self._own if reading.task_space == "own" else self._trgp
        stability, ranking = bases.empty(len(historic[0])), self._covariances[0].normalised()
        for task in range(1, len(tasks)):
            earlier = tasks[:task] if reading.pairwise else [historic[task - 1]]
            overlaps = [bases.intersect(old, tasks[task], reading.min_cosine) for old in earlier]
            stability = reduce(
                lambda first, second: bases.add(first, second, reading.min_cosine),
                [stability, *overlaps] if reading.accumulate else overlaps,
            )
            # A task's own space lies in S̄ only nearly, so pairwise overlaps are taken from there.
            stability = bases.intersect(historic[task], stability, 0.5)
            ranking += self._covariances[task].normalised()
            parts = bases.without(historic[task], stability), stability
            yield [
                size
                for part, epsilon in zip(parts, reversed(GPMMethod.epsilons), strict=True)
                for size in (part.shape[1], _kept(part, epsilon, ranking, reading))
            ]

    @cached_property
    def _own(self) -> Spaces:
        return Spaces(
            [memory["basis"] for memory in self._memories(self._method)],
            [self._method.task_space(covariance, at) for covariance, at in self._tasks()],
        )

    @cached_property
    def _trgp(self) -> Spaces:
        memories = list(self._memories(TRGPMethod(**dict(self._method))))
        return Spaces(
            [memory["basis"] for memory in memories],
            [memory["basis"][:, memory["columns"][task]] for task, memory in enumerate(memories)],
        )

    def _memories(self, method: GPMMethod) -> Iterator[Memory]:
        memory = method.empty(self._covariances[0].size)
        for covariance, at in self._tasks():
            memory = method.remember(memory, covariance, at)
            yield memory

    def _tasks(self) -> list[tuple[Covariance, Position]]:
        return [(each, Position(self._name, task)) for task, each in enumerate(self._covariances)]


def _kept(part: Tensor, epsilon: float, ranking: Covariance, reading: Reading) -> int:
    values = ranking.spectrum_inside(part).values
    total = ranking.trace() if reading.epsilon_of == "whole" else float(values.sum())
    return energy_rank(values, epsilon, total)
