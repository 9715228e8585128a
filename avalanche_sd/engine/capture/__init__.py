"""Runs forward passes to record each layer's input covariance, and which other tensors are used."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avalanche_sd.engine.batches.runner import BatchRunner
from avalanche_sd.engine.capture.budget import Budget
from avalanche_sd.engine.capture.hidden_uses import used_in_switching_modes, used_out_of_sight
from avalanche_sd.engine.capture.observer import Observer, Use
from avalanche_sd.engine.capture.output_gradients import OutputGradients
from avalanche_sd.engine.capture.padding import Padding, real_rows
from avalanche_sd.engine.layers import Layer
from avalanche_sd.errors import InputError, NumericalError
from avalanche_sd.maths.accumulator import CovarianceAccumulator
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.precision import without_tf32
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.eval_mode import evaluating
from avalanche_sd.utils.module_tree import names_by_id


class Captured(NamedTuple):
    """What ``capture`` recorded."""

    #: For each layer that ran, one covariance per group.
    covariances: dict[str, list[Covariance]]
    #: Names of the parameters and buffers used other than as a captured layer's weight or bias.
    others: set[str]
    #: By layer, the names of other modules that applied its weight without calling its module.
    callers: Mapping[str, set[str]]
    #: The covariances of the gradients at the layers' outputs, if they were asked for.
    gradients: dict[str, list[Covariance]]

    def pooled(self, peers: Peers) -> "Captured":
        """Combine the records of all ranks, summing the covariances. Every rank must call this."""
        pairs = [(name, caller) for name, own in self.callers.items() for caller in own]
        own = [sorted(self.covariances), sorted(self.gradients), sorted(self.others), pairs]
        seen = zip(*list(peers.all_gather(own)), strict=True)
        layers, reached, others, all_pairs = (set().union(*ranks) for ranks in seen)
        callers = {name: {b for a, b in all_pairs if a == name} for name, _ in sorted(all_pairs)}
        covariances = _summed(self.covariances, layers, peers)
        return Captured(covariances, others, callers, _summed(self.gradients, reached, peers))


def _summed(
    own: Mapping[str, list[Covariance]], layers: set[str], peers: Peers
) -> dict[str, list[Covariance]]:
    sums: dict[str, list[Covariance]] = {}
    for name in sorted(layers):
        for matrices in filter(None, peers.all_gather([each.matrix for each in own.get(name, ())])):
            groups = [Covariance(matrix) for matrix in matrices]
            if name in sums:
                groups = [a + b for a, b in zip(sums[name], groups, strict=True)]
            sums[name] = groups
    return sums


def capture(
    runner: BatchRunner,
    layers: Sequence[Layer],
    batches: Iterable[Any],
    *,
    differentiate: Callable[[Any], None] | None = None,
    average_batches: bool = False,
    budget: Budget | None = None,
    added: Collection[str] = (),
    gradients: OutputGradients | None = None,
) -> Captured:
    """Run the batches in evaluation mode, and record the input covariances of ``layers``.

    Args:
        runner: Runs a batch through the model.
        layers: The layers whose inputs are recorded.
        batches: The data, which is iterated over once.
        differentiate: Called with each output and its autograd graph, so that gradients can be
            computed in the same pass over the data. Without it, gradients are disabled.
        average_batches: Record the mean of each batch in place of its examples.
        budget: The memory that the covariances may take.
        added: The names of parameters that need no protection, so that their use does not matter.
        gradients: Is shown each batch too.
    """
    recorder, padding = _Recorder(average_batches, budget or Budget()), Padding(runner)
    observer = Observer(runner.model, layers, recorder.record)
    model, batch = runner.model, None
    with evaluating(model):
        switched = used_in_switching_modes(model)
    # Run eagerly, since the observer cannot see the operators inside a compiled graph. The rounding
    # of TF32 would add directions to the covariances that the inputs do not have.
    with (
        evaluating(model),
        torch.compiler.set_stance("force_eager"),
        without_tf32(layers_too=False),
    ):
        for batch in batches:
            recorder.mask = padding.mask_of(batch)
            with torch.set_grad_enabled(differentiate is not None):
                with observer.watching():
                    output = runner.output(batch)
                if differentiate is not None:
                    differentiate(runner.differentiable(batch, output))
            if gradients is not None:
                gradients.observe(batch, recorder.mask)
        covariances, names = recorder.covariances(), names_by_id(model)
        at_outputs = {} if gradients is None else gradients.covariances()
        ran = [layer for layer in layers if layer.name in covariances]
        seen = {*observer.others, *added, *(names[id(p)] for each in ran for p in each.parameters)}
        hidden = used_out_of_sight(runner, batch, observer.called, seen)
    return Captured(covariances, observer.others | switched | hidden, observer.callers, at_outputs)


class _Recorder:
    """Adds each input that the observer reports to the covariance of its layer."""

    def __init__(self, average_batches: bool, budget: Budget) -> None:
        self._average_batches, self._budget = average_batches, budget
        self._streams: dict[tuple[str, int | None], CovarianceAccumulator]
        self._streams = defaultdict(CovarianceAccumulator)
        self.mask: Tensor | None = None

    def record(self, use: Use) -> Tensor:
        if torch._C._functorch.is_functorch_wrapped_tensor(use.input):
            raise InputError(
                f"Layer {use.layer.name!r} runs inside vmap or another torch.func transform, where "
                "its inputs cannot be recorded. Have the forward pass run the batch directly."
            )
        layer, input = use.layer, self._examples(use)
        if not input.numel():
            return use.input
        stream = self._streams[layer.name, use.group]
        shape, chunks, windows = layer.rows(input, *use.args, **use.kwargs)
        if use.group is None and shape[0] != layer.groups:
            raise InputError(
                f"Layer {layer.name!r} has {layer.groups} group(s), but its weight is applied with "
                f"{shape[0]}. Build the module with that number, or freeze it."
            )
        room = shape[0], stream.count + shape[1], layer.size
        self._budget.claim(layer.name, use.group, room, input.device)
        # Use the windowed sum only from `size` rows on. Below that, storing the rows is cheaper.
        if windows is not None and room[1] >= layer.size and use.bias is layer.bias:
            stream.add_windows(windows, shape[1], constant=layer.bias is not None)
            return use.input
        for rows in chunks:
            if layer.bias is not None:
                rows = nn.functional.pad(rows, (0, 1), value=float(use.bias is layer.bias))
            stream.add(rows)
        return use.input

    def covariances(self) -> dict[str, list[Covariance]]:
        result: dict[str, list[Covariance]] = defaultdict(list)
        # Layers come in execution order, so an error names the first one with a non-finite input.
        for name, group in list(self._streams):
            result[name] += self._streams.pop((name, group)).result()
            if not all(group.matrix.isfinite().all() for group in result[name]):
                raise NumericalError(
                    f"The input of layer {name!r} holds NaN or infinity, so nothing was "
                    "remembered. Check the data, or lower the learning rate if training diverged."
                )
        return dict(result)

    def _examples(self, use: Use) -> Tensor:
        """Return the input without padding tokens, averaged over the batch if so configured."""
        input, real = use.input.detach().to_dense(), None
        if self.mask is not None and use.layer.takes_tokens:
            real = real_rows(self.mask, input)
        # An input with fewer axes than the weight is unbatched, so there is nothing to average.
        if not (self._average_batches and input.numel() and input.ndim >= use.layer.weight.ndim):
            return input if real is None else input[real]
        if real is None:
            return (input / len(input)).sum(0, keepdim=True)  # divide first, to avoid overflow
        shares = real / real.sum(0).clamp(min=1)
        return (input * shares[..., None]).sum(0)[real.any(0)]
