"""The projector: the one stateful object of the library, and its interface for plain PyTorch."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_sd.engine.batches.runner import BatchRunner, Criterion, Forward, Mask
from avalanche_sd.engine.batches.sampling import Indexed
from avalanche_sd.engine.core import Core
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.overview import dimensions
from avalanche_sd.engine.state import State
from avalanche_sd.errors import InputError, suggest
from avalanche_sd.methods.decoupling import SpaceDecoupling, decouple
from avalanche_sd.methods.overlap import overlaps_of
from avalanche_sd.methods.registry import (
    ExtensionChoice,
    MethodChoice,
    make_extensions,
    make_method,
    name_of,
)
from avalanche_sd.utils.settings import Seed, Settings
from avalanche_sd.utils.variant import Variant


class _Sampling(Settings):
    seed: Seed


class Projector:
    """Remembers which inputs a model's layers have seen, and keeps later updates away from them.

    ``attach`` and ``remember`` are all that GPM, SGP and Adam-NSCL need. The other calls in this
    loop run extensions, such as TRGP's scaling and AdNS's distillation::

        projector = Projector(model, method="trgp", threshold=0.97)
        projector.attach(optimizer)
        for task, loader in enumerate(loaders):

            def train():
                for x, y in loader:
                    optimizer.zero_grad()
                    with projector.task(task, batch=(x, y)):
                        output = model(x)
                        (criterion(output, y) + projector.penalty(x, output)).backward()
                    optimizer.step()

            projector.begin_task(loader)
            train()
            projector.end_task(loader, train=train)
            projector.remember(loader)

    Args:
        model: Any module. Its linear, convolutional and attention layers are projected. Whatever
            else takes part in a remembered forward pass is frozen, and the rest stays free.
        method: ``"gpm"``, ``"sgp"``, ``"trgp"``, ``"adam-nscl"``, ``"adns"`` or ``"inflora"``, or a
            subclass of ``avalanche_sd.methods.Method``, or an instance of one.
        decoupling: Turns Space Decoupling on.
        extensions: Further extensions, as instances, classes or names.
        seed: Seeds the choice of examples. The global generators are left alone.
        **settings: The fields of the method's class, such as ``samples`` and ``threshold``.
    """

    def __init__(
        self,
        model: nn.Module | None,
        method: MethodChoice = "gpm",
        *,
        decoupling: SpaceDecoupling | None = None,
        extensions: Sequence[ExtensionChoice] = (),
        seed: int = 0,
        **settings: Any,
    ) -> None:
        chosen, given = make_method(method, **settings), make_extensions(extensions)
        rule, seed = decouple(chosen, decoupling), _Sampling(seed=seed).seed
        self._name = str(Variant(name_of(type(chosen)), decoupling is not None))
        self._chosen = chosen, decoupling, given, seed
        self._core = Core(chosen, rule, given, seed)
        self._protection = self._core.protection
        if model is not None:
            self.model = model

    @property
    def model(self) -> nn.Module:
        """The protected model. A plugin's projector gets it when training starts."""
        return self._core.model

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._core.set_model(model)

    @property
    def tasks(self) -> int:
        """The number of tasks that have been remembered."""
        return self._protection.state.tasks

    # Training

    def attach(self, optimizer: Optimizer) -> None:
        """From here on, ``optimizer.step()`` keeps what has been, or will be, remembered.

        Any optimizer works whose ``step`` makes the update, and several may be attached. If another
        projector acts on the same parameters, it is detached.
        """
        self._core.attach(optimizer)

    def begin_task(
        self,
        batches: Iterable[Any] | Indexed,
        *,
        task: int | None = None,
        forward: Forward | None = None,
        criterion: Criterion | None = None,
    ) -> None:
        """Let the extensions prepare for a task: TRGP chooses its trust regions here, for one.

        Args:
            batches: The new task's ``(x, y, ...)`` tuples, or dicts that hold ``labels``.
            task: Its label; by default the number of tasks remembered.
            forward: As for ``remember``.
            criterion: The loss of an output and its targets. By default it is the output's own
                ``loss``, or else cross-entropy.
        """
        self._core.begin_task(batches, _optional(task), self._core.runner(forward, criterion))

    def task(
        self,
        task: int,
        batch: Any = None,
        *,
        forward: Forward | None = None,
        criterion: Criterion | None = None,
    ) -> AbstractContextManager[None]:
        """Return a context in which the model computes as that task, as with TRGP's scaling.

        With a labelled ``batch``, the block is also one training step for the extensions, and
        must hold the forward pass, ``penalty`` and the backward pass. ``forward`` and
        ``criterion`` are as for ``begin_task``.
        """
        block = self._core.as_task(_label(task))
        if batch is None:
            return block
        return _as_step(self._core, block, self._core.runner(forward, criterion), batch)

    def penalty(
        self, batch: Any = None, output: Any = None, *, forward: Forward | None = None
    ) -> Tensor:
        """Return what the extensions add to the loss, which is zero for plain GPM, SGP and TRGP.

        Some, such as AdNS's distillation, need the arguments: the batch, the model's output for
        it, and ``forward`` as for ``remember``.
        """
        penalty = self._core.penalty(self._core.runner(forward), batch=batch, output=output)
        return next(self.model.parameters()).new_zeros(()) if penalty is None else penalty

    def step(self, optimizer: Optimizer, loss: Tensor) -> None:
        """Run ``loss.backward()`` and ``optimizer.step()``, with the same result in less time.

        As nothing comes between the two, wide linear layers can be projected on their input side.
        """
        self._core.guard.before_backward(optimizer, loss)
        loss.backward()
        optimizer.step()

    @torch.no_grad()
    def project_gradients(self, optimizer: Optimizer, *, final: bool = False) -> None:
        """Drop now the parts of the gradients that the step would drop, before you clip them.

        Those are the gradients of frozen parameters and, under plain SGD, the hard-protected
        directions. A soft constraint must act only once, so it waits for the step, unless you
        promise with ``final`` that nothing will edit the gradients any more.
        """
        self._core.guard.project_gradients(self._core.attached(optimizer), final)

    def end_task(
        self,
        batches: Iterable[Any] | Indexed,
        *,
        train: Callable[[], None] | None = None,
        task: int | None = None,
        forward: Forward | None = None,
        criterion: Criterion | None = None,
    ) -> None:
        """Let the extensions act on a trained task before it is remembered, as merging does.

        Args:
            train: Trains on the task once more, for all its epochs, from the present weights.
            batches, forward, criterion: As for ``begin_task``.
            task: As for ``remember``.
        """
        self._core.end_task(batches, _optional(task), self._core.runner(forward, criterion), train)

    def remember(
        self,
        batches: Iterable[Any] | Indexed,
        *,
        task: int | None = None,
        forward: Forward | None = None,
        mask: Mask | None = None,
        criterion: Criterion | None = None,
        stream_length: int | None = None,
    ) -> None:
        """Protect the model's present outputs on one task. If this fails, nothing has changed.

        Args:
            batches: Tensors, ``(x, y, ...)`` tuples, or dicts of keyword arguments.
            task: Its label; by default that of ``begin_task``, or the number of tasks remembered.
            forward: Runs the model on one batch, where ``model(x)`` or ``model(**batch)`` is not
                enough: ``lambda batch: model(batch[0], task)``.
            mask: Gives a batch's ``[batch, tokens]`` mask, true at real tokens, so that padding
                takes no directions. By default that is a dict's ``attention_mask``.
            criterion: As for ``begin_task``. Only an extension may need it here.
            stream_length: The total number of tasks, for methods whose settings follow it.
        """
        runner = replace(self._core.runner(forward, criterion), mask=mask)
        self._core.remember(batches, _optional(task), runner, stream_length)

    def detach(self) -> None:
        """Take all that is ours off the model, the optimizers and any strategy.

        What was remembered stays. An open task keeps what it has learned, and goes on after the
        next ``attach``. InfLoRA's adapters are merged into the weights.
        """
        self._core.detach()

    # Inspecting and storing

    def basis(self, name: str, *, group: int = 0) -> Tensor:
        """Return the protected directions of the module ``name``: ``d x k``, orthonormal columns.

        A bias adds a last row, for its constant input. Under Space Decoupling the columns span
        Î and R̂. Each group of a grouped convolution has its own basis, and so have the query, key
        and value of ``nn.MultiheadAttention``.
        """
        layers, constraints = find_layers(self.model), self._protection.constraints
        if name not in layers:
            raise InputError(f"No projectable layer is named {name!r}. {suggest(name, layers)}")
        layer = layers[name]
        if not 0 <= group < layer.groups:
            raise InputError(f"Layer {name!r} has groups 0 to {layer.groups - 1}, not {group}.")
        if name not in constraints:
            return layer.weight.new_zeros(layer.size, 0)
        return constraints[name][group].basis.to(layer.weight, copy=True)

    def dimensions(self) -> dict[str, dict[str, float]]:
        """Return how large each remembered layer's spaces are, as the mean over its groups.

        The keys are ``S`` for the historic space S̄; with Space Decoupling ``I``, ``I_hat``, ``R``
        and ``R_hat``; and ``free``, the share of directions under no constraint.
        """
        return dimensions(self._protection.state, self._protection.constraints)

    def overlaps(self) -> dict[str, dict[str, float]]:
        """Under Space Decoupling, return how far the last task overlaps the others, by layer.

        ``largest_cosine``, ``median_cosine`` and ``smallest_cosine`` summarise the principal
        cosines between its space and the historic one. Those from ``tolerance`` up make I.
        ``energy`` is the share of its input energy that lies in the historic space.
        """
        layers, is_decoupled = self._protection.state.layers, Variant.parse(self._name).decoupled
        return overlaps_of(layers, self.tasks - 1) if is_decoupled else {}

    def report(self) -> str:
        """Return a table of each parameter's treatment, each layer's directions and the memory."""
        return self._protection.overview().table()

    def extension_reports(self) -> dict[str, Any]:
        """Return what the extensions report, such as the coefficients of weight merging."""
        reports = self._core.extensions.reports(self._protection.bound, self._protection.state)
        return {key: value for key, value in reports.items() if key != "treatments"}

    def trust_regions(self) -> dict[int, dict[str, list[int]]]:
        """Under TRGP, return for each task and layer the old tasks that it reuses, best first."""
        return self.extension_reports().get("trust_regions", {})

    def export(self, task: int) -> nn.Module:
        """Return a copy of the model that computes as that task without the projector."""
        label, known = _label(task), sorted(self._core.labels)
        if label not in known:
            raise InputError(f"No task has the label {label}. Those trained so far are {known}.")
        return self._core.export(label)

    def state_dict(self) -> dict[str, Any]:
        """Return all that was remembered, as ``torch.load(..., weights_only=True)`` can read it."""
        return self._protection.state.to_dict(self._name)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace what was remembered. The settings stay those of this projector."""
        keys = self._core.extensions.keys
        with torch.inference_mode(False):
            self._core.load(State.from_dict(state, self._name, self._protection.rule, keys))


def core_of(projector: Projector) -> Core:
    """Return the interface for frameworks, which get callbacks and cannot use ``with`` blocks."""
    return projector._core  # noqa: SLF001


def settings_of(projector: Projector) -> dict[str, Any]:
    """Return all settings as plain data, so that a checkpoint can be compared with them."""
    method, decoupling, extensions, seed = projector._chosen  # noqa: SLF001
    return {
        **method.model_dump(),
        "decoupling": decoupling and decoupling.model_dump(mode="json"),
        "extensions": {type(each).__name__: each.model_dump() for each in extensions},
        "seed": seed,
    }


@contextmanager
def _as_step(
    core: Core, as_task: AbstractContextManager[None], runner: BatchRunner, batch: Any
) -> Iterator[None]:
    with as_task:
        core.begin_step(runner, batch, None)
        try:
            yield
            core.extensions.end_step()
        finally:
            core.extensions.end_step(abandon=True)


def _optional(task: Any) -> int | None:
    return None if task is None else _label(task)


def _label(task: Any) -> int:
    try:
        return operator.index(task)
    except TypeError:
        raise InputError(
            f"A task's label is one whole number, not {type(task).__name__}. "
            "Run a batch of several tasks once for each."
        ) from None
