"""Advanced Null Space (Kong, Liu, Wang and Tao, ECCV 2022).

Here are its spaces. ``companions/distillation.py`` has its teacher.
"""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from avalanche_sd.engine.method import Memory, Position
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.linalg import eigh
from avalanche_sd.methods.adam_nscl import AdamNSCLMethod, Ratio
from avalanche_sd.utils.settings import Count, Integer, NonNegative, Positive, Share

#: Squared singular values this close count as equal.
TIE = 1e-6


class AdNSMethod(AdamNSCLMethod):
    """Adam-NSCL with a tightening ratio, and a null space shared with the previous one."""

    #: The ratio at the end of the stream. ``None`` is 150, or ``ratio`` if that is set.
    last_ratio: Ratio | None = None
    #: The length of the stream. Where it is unknown, the ratio stays as it began.
    tasks: Count | None = None
    #: The shared null space's dimension, as a share of the mean of the two that it is made from.
    shared_rank: Share = 0.9

    #: The weight β of the intra-task distillation.
    distillation: NonNegative = 0.5
    temperature: Positive = 2.0
    head_epochs: Annotated[Integer, Field(ge=0)] = 10
    head_lr: Positive = 2e-3
    #: Run the teacher once for each example, where batches say which examples they hold.
    store_logits: bool = True

    default_ratio: ClassVar[float] = 160.0
    needs_dense_covariance: ClassVar[bool] = True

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
        values, vectors = eigh(previous @ previous.T + current @ current.T)
        cut = values[protected - 1] if protected else torch.inf
        clear, tied = vectors[:, values > cut + TIE], vectors[:, (values - cut).abs() <= TIE]
        rest = protected - clear.shape[1]
        return torch.cat([clear, self._most_used(tied, total)[:, :rest]], dim=1)

    def _most_used(self, space: Tensor, total: Covariance) -> Tensor:
        """Orders a tie by energy, and unused directions by position, so rounding has no say."""
        position = torch.linspace(1, 0, total.size, dtype=space.dtype).diag()
        nudge = (self.smallest(total) or 1.0) * 1e-2 * position
        return Covariance(total.dense() + nudge).spectrum_inside(space).vectors
