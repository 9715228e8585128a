"""AdNS's intra-task distillation, from the model as it is once only the new head is fitted."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from avalanche_sd.engine.batches.runner import (
    BatchRunner,
    has_gradients,
    logits_of,
    nothing_arrived,
)
from avalanche_sd.engine.batches.tagged import tag_of
from avalanche_sd.engine.contexts import Context, Step, Task
from avalanche_sd.engine.extension import Extension
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.layers.adapters import adapters_in
from avalanche_sd.engine.layers.norms import norm_tensors
from avalanche_sd.errors import InputError, NumericalError, setting
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.eval_mode import evaluating, swapped_values, training_branches
from avalanche_sd.utils.module_tree import names_by_id, parameters_of, tensors_of


class Distillation(Extension):
    """From the second task on, pulls the model's predictions towards those of a teacher.

    The teacher is the model as the task begins, after its head alone is fitted to the task. The
    settings are those of ``AdNSMethod``.
    """

    weight: float
    temperature: float
    head_epochs: int
    head_lr: float
    store_logits: bool

    resumes_within_a_task: ClassVar[bool] = True

    def needs_calls(self, context: Context) -> bool:
        return context.tasks > 0

    def begin_task(self, task: Task) -> None:
        if task.tasks:
            # A new adapter is no new head: the model must not keep a fit that was not projected.
            adapters = [layer for adapter in adapters_in(task.layers) for layer in adapter]
            names = names_by_id(task.model)
            protected = task.state.protected(task.model)
            protected |= {names[id(each)] for layer in adapters for each in layer.parameters}
            task.cache["teacher"] = _Teacher(self, task.runner, task.batches, protected)

    def penalty(self, step: Step) -> Tensor | None:
        """Return the weighted soft cross-entropy, with no factor of the temperature's square."""
        if not step.tasks:
            return None
        if "teacher" not in step.cache or step.batch is None or step.output is None:
            raise InputError(
                "AdNS's distillation needs begin_task(loader) before each task, and "
                "penalty(batch, output) in each step. Call those, or set distillation=0."
            )
        teacher = step.cache["teacher"].logits(step.runner, step.batch)
        targets = (teacher / self.temperature).softmax(-1)
        predictions = (logits_of(step.output) / self.temperature).log_softmax(-1)
        # A masked class has probability 0, and its logarithm may be infinite.
        terms = targets * predictions.masked_fill(targets == 0, 0)
        return -self.weight * terms.sum(-1).mean()


class _Teacher:
    """A snapshot of the model's values, which are swapped into the model to compute logits.

    If the batches say which examples they hold, the logits are instead computed once and stored.
    """

    def __init__(
        self,
        settings: Distillation,
        runner: BatchRunner,
        batches: Iterable[Any],
        protected: Collection[str],
    ) -> None:
        """Fit the head. The model keeps the fit of a new head, but not that of a shared one."""
        self._settings, model = settings, runner.model
        tensors, peers = tensors_of(model), Peers(model)
        with evaluating(model), torch.enable_grad():
            with peers.fail_together():
                if (batch := next(iter(batches), None)) is None:
                    raise nothing_arrived()
                #: Whether the model predicts by something other than the logits that it trains.
                self._needs_branches = not has_gradients(runner.output(batch))
                head = _find_head(runner, batch, protected)
            head = {name: tensors[name] for name in peers.broadcast(0, list(head))}
            with swapped_values((tensor, tensor.clone()) for tensor in head.values()):
                with peers.fail_together():
                    self._fit(list(head.values()), runner, batches)
                peers.average([tensor.data for tensor in head.values()])
                self._values = {name: tensor.detach().clone() for name, tensor in tensors.items()}
                stores = settings.store_logits and peers.count == 1
                with self._branches(model):
                    self._stored = _all_logits(runner, batches) if stores else {}
        with torch.no_grad():
            for name in head.keys() - protected:
                head[name].copy_(self._values[name])

    def logits(self, runner: BatchRunner, batch: Any) -> Tensor:
        # A replay of a CUDA graph would look up the rows of the captured batch again.
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        tag = None if is_captured else tag_of(batch)
        if tag is not None and (tag.task, tag.total) in self._stored:
            return self._stored[tag.task, tag.total][tag.rows]
        pairs = (
            (tensor, self._values[name])
            for name, tensor in tensors_of(runner.model).items()
            if name in self._values and tensor.shape == self._values[name].shape
        )
        with evaluating(runner.model), self._branches(runner.model), swapped_values(pairs):
            return logits_of(runner.output(batch))

    def _branches(self, model: nn.Module) -> AbstractContextManager[None]:
        return training_branches(model) if self._needs_branches else nullcontext()

    def _fit(self, head: list[Tensor], runner: BatchRunner, batches: Iterable[Any]) -> None:
        with _training_only(head, runner.model):
            for _ in range(self._settings.head_epochs if head else 0):
                for batch in batches:
                    gradients = torch.autograd.grad(runner.loss(batch), head, allow_unused=True)
                    for tensor, gradient in zip(head, gradients, strict=True):
                        if gradient is not None:
                            tensor.data.sub_(gradient, alpha=self._settings.head_lr)
                    torch.clear_autocast_cache()  # it holds casts of the head before this update
        if not all(tensor.isfinite().all() for tensor in head):
            raise NumericalError(
                f"Fitting the new head diverged. Lower {setting('method.head_lr')}, or check the "
                "data."
            )


@torch.no_grad()
def _all_logits(runner: BatchRunner, batches: Iterable[Any]) -> dict[tuple[int, int], Tensor]:
    """Return all examples' logits in their order, keyed by their task and their number.

    The result is empty unless the batches are tagged and hold each example exactly once.
    """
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


def _find_head(runner: BatchRunner, batch: Any, protected: Collection[str]) -> dict[str, Tensor]:
    """Return the parameters that only this task uses, or else those of its last layer."""
    model = runner.model
    norms = norm_tensors(model)
    trained = {
        name: tensor
        for name, tensor in parameters_of(model).items()
        if tensor.requires_grad and name not in norms
    }
    gradients = torch.autograd.grad(runner.loss(batch), list(trained.values()), allow_unused=True)
    used: dict[str, Tensor] = {
        name: trained[name]
        for name, gradient in zip(trained, gradients, strict=True)
        if gradient is not None
    }
    if new := {name: tensor for name, tensor in used.items() if name not in protected}:
        return new
    for layer in reversed(find_layers(model).values()):
        own = set(map(id, layer.parameters))
        if last := {name: tensor for name, tensor in used.items() if id(tensor) in own}:
            return last
    return {}


@contextmanager
def _training_only(head: list[Tensor], model: nn.Module) -> Iterator[None]:
    """Freeze all but the head, so that autograd records no graph for the backbone."""
    own = set(map(id, head))
    rest = [
        tensor for tensor in model.parameters() if tensor.requires_grad and id(tensor) not in own
    ]
    try:
        for tensor in rest:
            tensor.requires_grad_(False)
        yield
    finally:
        for tensor in rest:
            tensor.requires_grad_(True)
