"""What a baseline needs in order to resume from a checkpoint."""

from collections.abc import Iterable
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.utils import ParamData

from avalanche_sd.utils.nested import bytes_in, map_leaves, map_tensors


class Baseline:
    """A mixin that lets an Avalanche plugin or strategy resume from a checkpoint.

    A subclass can list the attributes to save in ``stored``. If it lists none, its state is rebuilt
    by running the end-of-task callback again for each finished task. That selects the same replay
    examples, because the random number generators are reseeded at the end of each task.
    """

    #: The attributes that depend on earlier weights, and so must be saved rather than rebuilt.
    stored: tuple[str, ...] = ()
    #: Whether a run can resume at an epoch within a task, and not only at the start of a task.
    resumes_within_a_task = True

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.stored}
        return map_leaves(lambda wrapper: wrapper.data, state, ParamData)

    def state_bytes(self) -> int:
        """Return the size of all that the method carries from one task to the next."""
        return bytes_in(self.state_dict())

    def restore(
        self, state: dict[str, Any], strategy: SupervisedTemplate, endings: Iterable[None]
    ) -> None:
        """Load the saved attributes, or rebuild the state if there are none.

        Each iteration of ``endings`` sets the strategy up as at the end of the next finished task.
        """

        def wrap(tensor: torch.Tensor) -> ParamData:
            return ParamData("", device=strategy.device, init_tensor=tensor.to(strategy.device))

        for name in self.stored:
            setattr(self, name, map_tensors(wrap, state[name]))
        for _ in () if self.stored else endings:
            self.end_again(strategy)

    def end_again(self, strategy: SupervisedTemplate) -> None:
        """Repeat what the method does with the data of a finished task."""
        self.after_training_exp(strategy)  # type: ignore[attr-defined]


def bytes_of_examples(dataset: Any) -> int:
    """Return the size of the inputs as the model gets them. Avalanche keeps only their indices."""
    return len(dataset) and len(dataset) * bytes_in(dataset[0][0])
