"""Advanced Null Space (Kong, Liu, Wang and Tao, ECCV 2022)."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from avalanche_sd.engine.extension import Extension
from avalanche_sd.engine.method import Memory, Position
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.linalg import eigh, orthonormalise, product
from avalanche_sd.methods.adam_nscl import AdamNSCLMethod, Ratio
from avalanche_sd.methods.extensions.distillation import Distillation
from avalanche_sd.utils.settings import Count, Integer, NonNegative, Positive, Share

#: Squared singular values this close count as equal.
TIE = 1e-6


class AdNSMethod(AdamNSCLMethod):
    """Adam-NSCL with a tightening ratio, and a null space shared with the previous one."""

    last_ratio: Ratio | None = None
    """The ratio at the end of the stream. ``None`` means ``ratio`` if that is set. If neither is,
    the ratio falls from 160 to 150. With SD, ``ratio`` defaults to 5."""
    tasks: Count | None = None
    """The number of tasks, by default the stream's. If it is unknown, the ratio stays constant."""
    shared_rank: Share = 0.9
    """The shared null space's dimension, as a share of the mean of the two it is made from."""

    distillation: NonNegative = 0.5
    """The weight β of the intra-task distillation."""
    temperature: Positive = 2.0
    """The temperature of the distillation's softmax."""
    head_epochs: Annotated[Integer, Field(ge=0)] = 10
    """The epochs for which the teacher's head is fitted."""
    head_lr: Positive = 2e-3
    """The learning rate with which the teacher's head is fitted."""
    store_logits: bool = True
    """Under ``TensorBatches`` on our benchmarks, whether to run the teacher once per example."""

    default_ratio: ClassVar[float] = 160.0
    needs_dense_covariance: ClassVar[bool] = True

    def make_extensions(self) -> list[Extension]:
        distillation = Distillation(
            weight=self.distillation,
            temperature=self.temperature,
            head_epochs=self.head_epochs,
            head_lr=self.head_lr,
            store_logits=self.store_logits,
        )
        return [*super().make_extensions(), *([distillation] if self.distillation else [])]

    def ratio_at(self, at: Position) -> float:
        first, last = super().ratio_at(at), self.last_ratio or self.ratio or 150.0
        tasks = self.tasks or at.tasks or 1
        return first + (last - first) * min(1, at.task / (tasks - 1)) if tasks > 1 else first

    def historic_space(self, memory: Memory, total: Covariance, at: Position) -> Tensor:
        previous, current = memory["basis"], super().historic_space(memory, total, at)
        if not len(memory["ranking"]):  # the layer's first task
            return current
        mean_free = total.size - (previous.shape[1] + current.shape[1]) / 2
        protected = total.size - int(self.shared_rank * mean_free + 1e-9)

        # The left singular vectors of two null bases side by side are the eigenvectors of the sum
        # of their projectors, and so of their complements', in the opposite order.
        values, vectors = eigh(product(previous, previous.T) + product(current, current.T))
        cut = values[protected - 1] if protected else torch.inf
        clear, tied = vectors[:, values > cut + TIE], vectors[:, (values - cut).abs() <= TIE]
        # At full width nearly all directions are tied, and the authors' SVD frees arbitrary ones.
        # A seeded random subspace does the same without depending on floating-point noise. Each
        # task needs its own seed, since the last task's draw is already protected.
        shape, generator = (total.size, protected - clear.shape[1]), torch.Generator()
        draw = tied.new_empty(shape).normal_(generator=generator.manual_seed(at.task))
        return torch.cat([clear, product(tied, orthonormalise(product(tied.T, draw)))], dim=1)
