"""AdNS's intra-task distillation, from the model as it is once the new head alone is fitted."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.engine.batches.runner import BatchRunner, logits_of, nothing_arrived
from avalanche_sd.engine.batches.tagged import tag_of
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.layers.norms import norm_tensors
from avalanche_sd.errors import InputError, NumericalError
from avalanche_sd.methods.adns import AdNSMethod
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.eval_mode import evaluating, swapped_values
from avalanche_sd.utils.module_tree import parameters_of, tensors_of


class Teacher:
    """Its logits are stored where batches say which examples they hold.

    For any other batch it is a copy of the model's values, lent back to the model.
    """

    def __init__(
        self,
        method: AdNSMethod,
        runner: BatchRunner,
        batches: Iterable[Any],
        protected: Collection[str],
    ) -> None:
        """Fits the head. A new head keeps that fit; a shared one has it in the teacher only."""
        if isinstance(batches, Iterator):
            raise InputError(
                "AdNS reads the batches once for each of its head_epochs, but an iterator can be "
                "read only once. Pass a loader or a list."
            )
        self._method, model = method, runner.model
        tensors, peers = tensors_of(model), Peers(model)
        with evaluating(model), torch.enable_grad():
            with peers.fail_together():
                head = _find_head(runner, batches, protected)
            head = {name: tensors[name] for name in peers.broadcast(0, list(head))}
            with swapped_values((part, part.clone()) for part in head.values()):
                with peers.fail_together():
                    self._fit(list(head.values()), runner, batches)
                peers.average([part.data for part in head.values()])
                self._values = {name: part.detach().clone() for name, part in tensors.items()}
                stores = method.store_logits and peers.count == 1
                self._stored = _all_logits(runner, batches) if stores else {}
        with torch.no_grad():
            for name in head.keys() - protected:
                head[name].copy_(self._values[name])

    def penalty(self, runner: BatchRunner, batch: Any, output: Any) -> Tensor:
        """β times the soft cross-entropy, with no factor of the temperature's square."""
        temperature = self._method.temperature
        targets = (self._logits(runner, batch) / temperature).softmax(-1)
        predictions = (logits_of(output) / temperature).log_softmax(-1)
        # A masked class has probability 0, and its logarithm may be infinite.
        terms = targets * predictions.masked_fill(targets == 0, 0)
        return -self._method.distillation * terms.sum(-1).mean()

    def _logits(self, runner: BatchRunner, batch: Any) -> Tensor:
        tag = tag_of(batch)
        if tag is not None and (tag.task, tag.total) in self._stored:
            return self._stored[tag.task, tag.total][tag.rows]
        pairs = (
            (tensor, self._values[name])
            for name, tensor in tensors_of(runner.model).items()
            if name in self._values and tensor.shape == self._values[name].shape
        )
        with evaluating(runner.model), swapped_values(pairs):
            return logits_of(runner.output(batch))

    def _fit(self, head: list[Tensor], runner: BatchRunner, batches: Iterable[Any]) -> None:
        with _training_only(head, runner.model):
            for _ in range(self._method.head_epochs if head else 0):
                for batch in batches:
                    gradients = torch.autograd.grad(runner.loss(batch), head, allow_unused=True)
                    for part, gradient in zip(head, gradients, strict=True):
                        if gradient is not None:
                            part.data.sub_(gradient, alpha=self._method.head_lr)
        if not all(part.isfinite().all() for part in head):
            raise NumericalError("Fitting the new head diverged. Lower head_lr, or check the data.")


@torch.no_grad()
def _all_logits(runner: BatchRunner, batches: Iterable[Any]) -> dict[tuple[int, int], Tensor]:
    """In the examples' order, under their task and count; nothing, unless each came once."""
    rows, logits, sources = [], [], set()
    for batch in batches:
        tag = tag_of(batch)
        if tag is None or tag.rows is None:
            return {}
        sources.add((tag.task, tag.total))
        rows.append(tag.rows)
        logits.append(logits_of(runner.output(batch)))
    if [total for _, total in sources] != [sum(map(len, rows))]:
        return {}
    return {sources.pop(): torch.cat(logits)[torch.cat(rows).argsort()]}


def _find_head(
    runner: BatchRunner, batches: Iterable[Any], protected: Collection[str]
) -> dict[str, Tensor]:
    """The parameters that only this task uses, or else those of its last layer."""
    model, batch = runner.model, next(iter(batches), None)
    if batch is None:
        raise nothing_arrived()
    norms = norm_tensors(model)
    trained = {
        name: part
        for name, part in parameters_of(model).items()
        if part.requires_grad and name not in norms
    }
    gradients = torch.autograd.grad(runner.loss(batch), list(trained.values()), allow_unused=True)
    used: dict[str, Tensor] = {
        name: trained[name]
        for name, gradient in zip(trained, gradients, strict=True)
        if gradient is not None
    }
    if new := {name: part for name, part in used.items() if name not in protected}:
        return new
    for layer in reversed(find_layers(model).values()):
        own = set(map(id, layer.parameters))
        if last := {name: part for name, part in used.items() if id(part) in own}:
            return last
    return {}


@contextmanager
def _training_only(head: list[Tensor], model: nn.Module) -> Iterator[None]:
    """So that no graph is recorded for the backbone."""
    own = set(map(id, head))
    rest = [part for part in model.parameters() if part.requires_grad and id(part) not in own]
    try:
        for part in rest:
            part.requires_grad_(False)
        yield
    finally:
        for part in rest:
            part.requires_grad_(True)
