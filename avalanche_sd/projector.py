"""The engine, and the interface for plain PyTorch."""

import copy
import operator
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_sd.engine.batches.runner import (
    BatchRunner,
    Criterion,
    Forward,
    Mask,
    check_iterable,
    without_labels,
)
from avalanche_sd.engine.batches.sampling import Indexed, sample
from avalanche_sd.engine.enforcement.drift import DriftDetector
from avalanche_sd.engine.enforcement.optimizers import innermost
from avalanche_sd.engine.enforcement.step_hooks import StepHooks
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.layers.support import check_initialised, check_supported
from avalanche_sd.engine.overview import Overview, dimensions
from avalanche_sd.engine.remember import remembered
from avalanche_sd.engine.selection import check_coverage, exempt
from avalanche_sd.engine.state import State
from avalanche_sd.errors import InputError, ProjectionWarning, suggest
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.methods import decouple, make_base
from avalanche_sd.methods.adam_nscl import AdamNSCLMethod
from avalanche_sd.methods.adns import AdNSMethod
from avalanche_sd.methods.decoupling import SpaceDecoupling
from avalanche_sd.methods.extensions.distillation import Teacher
from avalanche_sd.methods.extensions.norm_ewc import AnchorPenalty
from avalanche_sd.methods.trgp.method import TRGPMethod
from avalanche_sd.methods.trgp.scaling import Scaling
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.module_tree import names_by_id, parameters_of, unwrapped
from avalanche_sd.utils.settings import Seed, Settings


class _Sampling(Settings):
    seed: Seed


class Projector:
    """Remembers which inputs a model's layers have met, and keeps later steps away from them.

    ``attach`` and ``remember`` are all that projection needs. The other three calls here add
    TRGP's scaling, the null-space methods' penalty and AdNS's distillation::

        projector = Projector(model, method="trgp", threshold=0.97)
        projector.attach(optimizer)
        for task, loader in enumerate(loaders):
            projector.begin_task(loader)
            for x, y in loader:
                optimizer.zero_grad()
                with projector.task(task):
                    output = model(x)
                    (criterion(output, y) + projector.penalty(x, output)).backward()
                optimizer.step()
            projector.remember(loader)

    Args:
        model: Any module. Its linear, convolutional and attention layers are projected. Whatever
            else takes part in a remembered forward pass is held still, and the rest stays free.
        method: ``"gpm"``, ``"sgp"``, ``"trgp"``, ``"adam-nscl"`` or ``"adns"``.
        decoupling: Turns Space Decoupling on.
        seed: Seeds the choice of examples. The global generators are left alone.
        **settings: ``samples``, ``include``, ``exclude``, ``hold_norms`` and the method's own, as
            its plugin lists them.
    """

    def __init__(
        self,
        model: nn.Module | None,
        method: str = "gpm",
        *,
        decoupling: SpaceDecoupling | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        self._base = make_base(method, **settings)
        self._method = decouple(self._base, decoupling)
        self._variant = method if decoupling is None else f"{method}-sd"
        self._seed = _Sampling(seed=seed).seed
        self._state = State()
        self._constraints: dict[str, list[Constraint]] = {}
        self._guard: StepHooks | None = None
        self._watchdog: DriftDetector | None = None
        self._scaling = Scaling(self._base) if isinstance(self._base, TRGPMethod) else None
        self._anchors = AnchorPenalty({})
        self._teacher: Teacher | None = None
        #: The labels of the tasks that are begun and not yet remembered.
        self._begun: list[int] = []
        #: The number of tasks, which a plugin reads from its stream.
        self._stream_length: int | None = None
        self._warnings_given: set[str] = set()
        self._model: nn.Module | None = None
        if model is not None:
            self.model = model

    @property
    def model(self) -> nn.Module:
        """The protected model. A plugin's projector gets it when training starts."""
        if self._model is None:
            raise InputError("The projector has no model yet. Train first, or set projector.model.")
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        check_coverage(model, self._base)
        self._state.check_fits(model)
        self.detach()
        if self._model is not None and unwrapped(model) is not unwrapped(self._model):
            self._end_tasks(self._begun)
            self._watchdog = None
        self._model = model

    def begin_task(
        self,
        batches: Iterable[Any] | Indexed,
        *,
        task: int | None = None,
        forward: Forward | None = None,
        criterion: Criterion | None = None,
    ) -> None:
        """Before a task trains, choose TRGP's trust regions, or fit AdNS's teacher.

        Args:
            batches: The new task's ``(x, y, ...)`` tuples, or dicts that hold ``labels``.
            task: Its label; by default the number of tasks remembered.
            forward: As for ``remember``.
            criterion: The loss of an output and its targets; by default cross-entropy.
        """
        state, base, runner = self._state, self._base, BatchRunner(self.model, forward, criterion)
        label = state.tasks if task is None else _label(task)
        check_iterable(batches)
        self._check_model()
        if self._scaling is not None:
            self._scaling.begin(label, runner, self._sample(batches, draw=1))
            for optimizer in self._optimizers():
                self._scaling.enrol(optimizer)
        if isinstance(base, AdNSMethod) and base.distillation and state.tasks:
            assert not isinstance(batches, Indexed)
            self._teacher = Teacher(base, runner, batches, state.protected(self.model))
        self._begun = [*(other for other in self._begun if other != label), label]

    def task(self, task: int) -> AbstractContextManager[None]:
        """Within this block the model computes as that task: under TRGP, with its scaling."""
        label = _label(task)
        return self._scaling.applied(self.model, label) if self._scaling else nullcontext()

    def penalty(
        self, batch: Any = None, output: Any = None, *, forward: Forward | None = None
    ) -> Tensor:
        """What the method adds to the loss; zero for GPM, SGP and TRGP.

        Only AdNS needs the arguments: the batch, the model's output for it, and ``forward`` as
        for ``remember``.
        """
        base, penalty = self._base, next(self.model.parameters()).new_zeros(())
        if isinstance(base, AdamNSCLMethod) and self._state.anchors:
            penalty = base.norm_penalty * self._anchors(parameters_of(self.model))
        if isinstance(base, AdNSMethod) and base.distillation and self._state.tasks:
            if self._teacher is None or batch is None or output is None:
                raise InputError(
                    "AdNS's distillation needs begin_task(loader) before each task, and "
                    "penalty(batch, output) in each step. Call those, or set distillation=0."
                )
            penalty = penalty + self._teacher.penalty(
                BatchRunner(self.model, forward), batch, output
            )
        return penalty

    def remember(
        self,
        batches: Iterable[Any] | Indexed,
        *,
        task: int | None = None,
        forward: Forward | None = None,
        mask: Mask | None = None,
    ) -> None:
        """Protect the model's present outputs on one task. If this fails, nothing has changed.

        Args:
            batches: Tensors, ``(x, y, ...)`` tuples, or dicts of keyword arguments.
            task: Its label; by default that of ``begin_task``, or the number of tasks remembered.
            forward: Runs the model on one batch, where ``model(x)`` or ``model(**batch)`` is not
                enough: ``lambda batch: model(batch[0], task)``.
            mask: Gives a batch's ``[batch, tokens]`` mask, true at real tokens, so that padding
                takes no directions. By default that is a dict's ``attention_mask``.
        """
        model, scaling = self.model, self._scaling
        label = [self._state.tasks, *self._begun][-1] if task is None else _label(task)
        check_iterable(batches)
        self._check_model()
        check_initialised(model)
        self._check_unmoved()
        if forward is None and mask is None and not isinstance(batches, Indexed):
            batches = without_labels(batches)

        scalings = {label: scaling.finished(label)} if scaling else {}
        with scaling.folded(model, label) if scaling else nullcontext():
            state = remembered(
                self._state,
                self._method,
                BatchRunner(model, forward, mask=mask),
                self._sample(batches),
                self._stream_length,
            )
        labels, scalings = (*state.labels, label), {**state.scalings, **scalings}
        self._commit(replace(state, labels=labels, scalings=scalings), ending=[label])
        self._watchdog = DriftDetector(model, *self._enforced())
        if isinstance(self._base, AdamNSCLMethod):  # Adam restarts with each task
            for optimizer in self._optimizers():
                optimizer.state.clear()

    def attach(self, optimizer: Optimizer) -> None:
        """From here on ``optimizer.step()`` keeps what has been, or will be, remembered.

        Any optimizer will do whose ``step`` makes the change, and several may be attached.
        """
        self._check_model()
        optimizer = innermost(optimizer, self.model)
        self._warn(self._overview())
        is_first = self._guard is None
        if is_first:
            self._check_unmoved()
        self._guard = self._guard or StepHooks(self.model, self._check_unmoved)
        self._guard.attach(optimizer)
        if self._scaling is not None:
            self._scaling.enrol(optimizer)
        self._enforce()
        if is_first or self._watchdog is None:  # anew, since adapters may have been turned
            self._watchdog = DriftDetector(self.model, *self._enforced())

    def step(self, optimizer: Optimizer, loss: Tensor) -> None:
        """``loss.backward()`` and ``optimizer.step()``, with the same result in less time.

        As nothing comes between the two, wide linear layers can be projected on their input side.
        """
        self._expect_backward(optimizer, loss)
        loss.backward()
        optimizer.step()

    def project_gradients(self, optimizer: Optimizer) -> None:
        """Drop now the parts of the gradients that the step would drop, before you clip them.

        That is the gradients of held parameters and, under plain SGD, the hard-protected
        directions. A soft constraint waits for the step, so that it acts once.
        """
        self._project_gradients(optimizer, final=False)

    def detach(self) -> None:
        """Take all hooks off the model and the optimizers. What was remembered stays."""
        if self._scaling is not None:
            for optimizer in self._optimizers():
                self._scaling.withdraw(optimizer)
        if self._guard is not None:
            self._guard.remove()
            self._guard = None
            self._check_unmoved()

    def basis(self, name: str, *, group: int = 0) -> Tensor:
        """The protected directions of the module ``name``: ``d x k``, orthonormal columns.

        A bias adds a last row, for its constant input. Under Space Decoupling the columns span
        Î and R̂. Each group of a grouped convolution has its own basis, and so have the query, key
        and value of ``nn.MultiheadAttention``.
        """
        layers = find_layers(self.model)
        if name not in layers:
            raise InputError(f"No projectable layer is named {name!r}. {suggest(name, layers)}")
        layer = layers[name]
        if not 0 <= group < layer.groups:
            raise InputError(f"Layer {name!r} has groups 0 to {layer.groups - 1}, not {group}.")
        if name not in self._constraints:
            return layer.weight.new_zeros(layer.size, 0)
        return self._constraints[name][group].basis.to(layer.weight, copy=True)

    def dimensions(self) -> dict[str, dict[str, float]]:
        """For each remembered layer, how large its spaces are (the mean over its groups).

        The keys are ``S`` for the historic space S̄; with Space Decoupling ``I``, ``I_hat``, ``R``
        and ``R_hat``; and ``free``, the share of directions under no constraint.
        """
        return dimensions(self._state, self._constraints)

    def report(self) -> str:
        """A table of each parameter's treatment, each layer's directions, and the memory held."""
        return self._overview().table()

    def trust_regions(self) -> dict[int, dict[str, list[int]]]:
        """Under TRGP, for each task and layer, the old tasks that it reuses, best first."""
        return {
            task: {
                layer: [self._state.labels[old] for old in by_old_task]
                for layer, by_old_task in offsets.items()
            }
            for task, offsets in (self._scaling.offsets if self._scaling else {}).items()
        }

    def export(self, task: int) -> nn.Module:
        """A copy of the model that computes as that task by itself, with its scaling folded in."""
        label, known = _label(task), sorted({*self._state.labels, *self._begun})
        if label not in known:
            raise InputError(f"No task has the label {label}. Those trained so far are {known}.")
        if self._scaling is None:
            return copy.deepcopy(unwrapped(self.model))
        return self._scaling.export(self.model, label)

    def state_dict(self) -> dict[str, Any]:
        """All that was remembered, in a form that ``torch.load(..., weights_only=True)`` reads."""
        return self._state.to_dict(self._variant)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace what was remembered. The settings stay those of this projector."""
        loaded = State.from_dict(state, self._variant, self._method)
        if self._model is not None:
            loaded.check_fits(self._model)
        self._commit(loaded, ending=self._begun)
        self._watchdog = None  # the weights that go with it may yet be loaded

    def __getstate__(self) -> dict[str, Any]:
        # A copy is detached, as the hooks in a copied model or optimizer are gone.
        return {**self.__dict__, "_guard": None}

    @property
    def _has_penalty(self) -> bool:
        return isinstance(self._base, AdamNSCLMethod)

    def _optimizers(self) -> list[Optimizer]:
        return [] if self._guard is None else self._guard.optimizers

    def _sample(self, batches: Iterable[Any] | Indexed, draw: int = 0) -> Iterable[Any]:
        random = np.random.default_rng([self._seed, self._state.tasks, draw])
        peers = Peers(self.model)
        return sample(batches, self._base.samples, random, peers.rank, peers.count)

    def _check_model(self) -> None:
        check_supported(self.model)  # FSDP and the like may have changed it in place
        self._state.check_fits(self.model)

    def _check_unmoved(self) -> None:
        if self._watchdog is not None:
            self._watchdog.check()

    def _expect_backward(self, optimizer: Optimizer, loss: Tensor) -> None:
        guard = self._attached()
        if optimizer in guard.optimizers:  # a wrapper may edit the gradients
            guard.expect_backward(optimizer, loss)

    def _project_gradients(self, optimizer: Optimizer, final: bool) -> None:
        guard = self._attached()
        if optimizer not in guard.optimizers:
            optimizer = innermost(optimizer, self.model)
        guard.project_gradients(optimizer, final)

    def _attached(self) -> StepHooks:
        if self._guard is None:
            raise InputError("The projector is not attached. Call attach(optimizer) first.")
        return self._guard

    def _overview(self) -> Overview:
        return Overview(self.model, self._base, self._state, self._constraints)

    def _warn(self, overview: Overview) -> None:
        for concern in overview.concerns():
            if concern not in self._warnings_given:
                warnings.warn(concern, ProjectionWarning, stacklevel=3)
                self._warnings_given.add(concern)

    def _enforce(self) -> None:
        if self._guard is not None:
            self._guard.enforce(*self._enforced())

    def _enforced(self) -> tuple[dict[str, list[Constraint]], frozenset[str]]:
        unprotected, names = exempt(self.model, self._base), names_by_id(self.model)
        constraints = {
            name: self._constraints[name]
            for name, layer in find_layers(self.model).items()
            if name in self._constraints and names[id(layer.weight)] not in unprotected
        }
        return constraints, self._state.held - unprotected

    def _commit(self, state: State, ending: list[int]) -> None:
        constraints = {
            name: self._constraints[name]
            if memories is self._state.layers.get(name)
            else [self._method.constrain(memory) for memory in memories]
            for name, memories in state.layers.items()
        }
        if self._model is not None:  # first, since a warning may be an error
            self._warn(Overview(self._model, self._base, state, constraints))
        self._state, self._constraints = state, constraints
        self._anchors = AnchorPenalty(state.anchors)
        if self._scaling is not None:
            self._scaling.use(state)
        self._end_tasks(ending)
        self._enforce()

    def _end_tasks(self, labels: list[int]) -> None:
        self._begun, self._teacher = [label for label in self._begun if label not in labels], None
        if self._scaling is not None:
            for label in labels:
                self._scaling.close(label, self.model, self._optimizers())


def _label(task: Any) -> int:
    try:
        return operator.index(task)
    except TypeError:
        raise InputError(
            f"A task's label is one whole number, not {type(task).__name__}. "
            "Run a batch of several tasks once for each."
        ) from None
