"""Records the covariance of the gradients at each layer's output, for methods that ask for it.

Each gradient is that of a sum of the model's outputs with random signs. The expected covariance is
then the sum of ``JᵀJ`` over the examples, with ``J`` the Jacobian of the model's outputs by the
layer's. That measures how far a change at the layer moves the outputs, whatever they stand for, so
it needs neither labels nor a loss.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from avalanche_sd.engine.batches.runner import BatchRunner, predictions_in
from avalanche_sd.engine.capture.budget import Budget
from avalanche_sd.engine.capture.padding import real_rows
from avalanche_sd.engine.capture.taps import Taps
from avalanche_sd.engine.layers import Layer
from avalanche_sd.errors import InputError, NumericalError, remedy
from avalanche_sd.maths.accumulator import CovarianceAccumulator, SketchAccumulator
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.tensors import CHUNK, random_signs
from avalanche_sd.utils.eval_mode import training_branches
from avalanche_sd.utils.nested import tensors_in

#: For a layer with more outputs than this, such as a language model's head, the gradients are mixed
#: into ``SKETCH_ROWS`` random combinations. Those keep the covariance's leading directions.
WIDEST, SKETCH_ROWS = 2048, 512
#: From fewer rows of output, chance would make some directions look important and others not. Such
#: data runs again with other signs, but at most ``MOST_PASSES`` times in all.
FEWEST_ROWS, MOST_PASSES = 1000, 32


class OutputGradients:
    """Sums the covariances over the batches that it is shown.

    The model must be in evaluation mode for both ``observe`` and ``covariances``.

    Args:
        readouts: Modules that will be fitted anew, such as a classifier on the features. If there
            are any, their inputs take the place of the model's outputs.
    """

    def __init__(
        self,
        runner: BatchRunner,
        layers: Iterable[Layer],
        random: np.random.Generator,
        budget: Budget,
        readouts: Sequence[nn.Module] = (),
    ) -> None:
        self._runner, self._layers, self._random = runner, list(layers), random
        self._budget, self._readouts = budget, readouts
        self._sums: dict[tuple[str, int | None], CovarianceAccumulator | SketchAccumulator] = {}
        self._rows = 0
        #: The batches with their masks, for as long as they have too few rows.
        self._few: list[tuple[Any, Tensor | None]] = []

    def observe(self, batch: Any, mask: Tensor | None) -> None:
        """Add one batch. The outputs at the tokens where ``mask`` is false do not count."""
        self._rows += self._pass(batch, mask)
        self._few = [*self._few, (batch, mask)] if self._rows < FEWEST_ROWS else []

    def covariances(self) -> dict[str, list[Covariance]]:
        """Return one covariance per group, for the layers in which every group got gradients."""
        passes = min(MOST_PASSES, math.ceil(FEWEST_ROWS / max(1, self._rows)))
        for batch, mask in self._few:
            self._pass(batch, mask, draws=passes - 1)
        result: dict[str, list[Covariance]] = defaultdict(list)
        for name, group in sorted(self._sums, key=lambda key: (key[0], key[1] or 0)):
            sums = self._sums.pop((name, group)).result()
            if not all(each.matrix.isfinite().all() for each in sums):
                raise NumericalError(
                    f"The gradient at layer {name!r} holds NaN or infinity, so nothing was "
                    "remembered. Check the data, or lower the learning rate if training diverged."
                )
            result[name] += [each.divided(passes) for each in sums]
        groups = {layer.name: layer.groups for layer in self._layers}
        return {name: own for name, own in result.items() if len(own) == groups[name]}

    @torch.enable_grad()
    def _pass(self, batch: Any, mask: Tensor | None, draws: int = 1) -> int:
        """Run a batch forwards, and backwards for each draw of signs. Return its rows of output."""
        taps = Taps(self._layers, self._add)
        if not (outputs := self._outputs(taps, batch)):
            with training_branches(self._runner.model):  # see `BatchRunner.differentiable`
                outputs = self._outputs(taps, batch)
        if not outputs:
            raise InputError(
                "This method needs the gradients of the model's output, but found no tensor there "
                "that has any. Return tensors, by themselves or in tuples, dicts or dataclasses, "
                "and without no_grad, detach or inference_mode."
                + remedy(python=" Or pass a forward= that does.", command="")
            )
        for left in reversed(range(draws)):
            taps.backward(outputs, [self._signs(each, mask) for each in outputs], again=left > 0)
        # A sequence has a row for each token. Any other output has one for each example.
        return outputs[0].shape[: 2 if outputs[0].ndim == 3 else 1].numel()

    def _outputs(self, taps: Taps, batch: Any) -> list[Tensor]:
        features: list[Tensor] = []

        def note(_: nn.Module, args: Any, kwargs: Any) -> None:
            features.extend(each.clone() for each in tensors_in([args, kwargs]))

        with ExitStack() as hooks, taps.watching():
            for module in self._readouts:
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            output = self._runner.output(batch)
        features = [each for each in features if each.requires_grad]
        return features or [each for each in predictions_in(output) if each.requires_grad]

    def _signs(self, output: Tensor, mask: Tensor | None) -> Tensor:
        signs = random_signs(output.shape, self._random, output)
        real = None if mask is None else real_rows(mask, signs)
        return signs if real is None else signs.mul_(real[..., None])

    def _add(self, layer: Layer, group: int | None, rows: Tensor) -> None:
        if (key := (layer.name, group)) not in self._sums:
            groups, _, size = rows.shape
            is_wide = size > WIDEST
            room = groups, SKETCH_ROWS if is_wide else size, size
            self._budget.claim(layer.name, group, room, rows.device, side="outputs")
            self._sums[key] = (
                SketchAccumulator(SKETCH_ROWS, self._random) if is_wide else CovarianceAccumulator()
            )
        for chunk in rows.split(max(1, CHUNK // rows[:, 0].numel()), dim=1):
            self._sums[key].add(chunk)
