"""Hooks on a model and its optimizers that keep every step within the constraints."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.enforcement import unattached
from avalanche_sd.engine.enforcement.adapters import project_zero_init_lora
from avalanche_sd.engine.enforcement.buffers import FrozenBuffers
from avalanche_sd.engine.enforcement.drift import DriftDetector
from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.enforcement.optimizers import is_predictable, may_write_weights
from avalanche_sd.engine.enforcement.planner import Planner
from avalanche_sd.engine.enforcement.step_plan import StepPlan
from avalanche_sd.engine.enforcement.wrappers import WrapperCheck
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.layers.adapters import adapters_in, fresh_adapters_in
from avalanche_sd.errors import InputError, abridge
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.utils.module_tree import parameters_of


class StepEvents(NamedTuple):
    """What the owner of the hooks is told."""

    #: Is called before a step is planned, and may call ``enforce``.
    on_planning: Callable[[], None]
    #: Is called first in each step of an attached optimizer.
    on_step: Callable[[], None]
    #: Is called in each such step once its gradients exist. It may add to them, and then returns
    #: the term of the loss that it has differentiated.
    on_gradients: Callable[[Optimizer], Tensor | None]


class StepHooks:
    """Projects the updates of layers and keeps other tensors frozen, until it is removed.

    A step of plain SGD is a multiple of the gradient, so there the gradient is projected. Momentum,
    weight decay and adaptive learning rates would undo that, so with those the finished update is
    projected instead. ``Planner`` makes that choice, and a ``StepPlan`` does the work.
    """

    def __init__(self, model: nn.Module, drift: DriftDetector, events: StepEvents) -> None:
        self._model, self._drift, self._events = model, drift, events
        self._planner, self._buffers = Planner(), FrozenBuffers(model)
        self._constraints: Mapping[str, Sequence[Constraint]] = {}
        self._held_names: Collection[str] = ()
        #: The parameters that may not change, and by name those of them that the user has frozen.
        self._held: list[Tensor] = []
        self._frozen_by_user: dict[str, Tensor] = {}
        #: The parameters that the model and the optimizers had when the layers were last found.
        self._known: dict[int, Tensor] = {}
        #: The plan of the step that is running, and whether that step is nested in another.
        self._running: StepPlan | None = None
        self._is_nested = False
        self._wrappers: list[WrapperCheck] = []
        self._listeners: list[RemovableHandle] = []
        self._optimizer_hooks: WeakKeyDictionary[Optimizer, list[RemovableHandle]]
        self._optimizer_hooks = WeakKeyDictionary()

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizer_hooks)

    def enforce(
        self, constraints: Mapping[str, Sequence[Constraint]], held: Collection[str]
    ) -> None:
        """From now on, apply these constraints by layer name, and freeze the ``held`` tensors."""
        self._constraints, self._held_names = constraints, held
        self._running, self._is_nested = None, False
        self._hook_model()

    def attach(self, optimizer: Optimizer, outer: Any) -> None:
        """Hook an optimizer. ``outer`` is the wrapper around it, or the optimizer itself."""
        if optimizer not in self._optimizer_hooks:
            self._optimizer_hooks[optimizer] = [
                optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)),
                optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)),
            ]
        unattached.attached.update([optimizer, outer])
        is_new = all(check.wrapper is not outer for check in self._wrappers)
        if outer is not optimizer and is_new and may_write_weights(outer):
            self._wrappers.append(WrapperCheck(outer, optimizer))

    def mark_wrappers_stale(self) -> None:
        for check in self._wrappers:
            check.is_stale = True

    def remove(self) -> None:
        self.enforce({}, ())
        for check in self._wrappers:
            check.remove()
        for optimizer in (*self.optimizers, *(check.wrapper for check in self._wrappers)):
            unattached.attached.discard(optimizer)
        for handles in self._optimizer_hooks.values():
            for handle in handles:
                handle.remove()
        self._optimizer_hooks.clear()

    @torch.no_grad()
    def discard_rounding_residuals(self) -> None:
        """Drop the rounding error that each layer carries over from one step to the next."""
        for plan in self._planner.plans:
            plan.discard_rounding_residuals()

    @torch.no_grad()
    def expect_backward(self, optimizer: Optimizer, loss: Tensor) -> None:
        """Have the backward pass of ``loss`` form projected gradients directly, where it can.

        This is the fast path. Nothing may touch the gradients from here to ``project_gradients``.
        """
        if type(optimizer) is torch.optim.SGD:
            self._plan(optimizer).expect_backward(loss)

    @torch.no_grad()
    def project_gradients(self, optimizer: Optimizer, final: bool) -> StepPlan:
        """Drop the gradients of frozen parameters, and project the others under plain SGD."""
        plan = self._plan(optimizer)
        if thawed := [name for name, each in self._frozen_by_user.items() if each.grad is not None]:
            raise InputError(
                f"{abridge(thawed)} cannot learn: they were frozen when a task was remembered, so "
                "they have no basis. Freeze them again and clear their gradients, or unfreeze "
                "them before the first remember."
            )
        for parameter in self._held:
            parameter.grad = None  # with zeros, momentum and weight decay would still move it
        plan.constrain_gradients(final)
        return plan

    @torch.no_grad()
    def applied_gradients(self, optimizer: Optimizer) -> list[Tensor]:
        """Return the gradients of the running step, as far as they will move the weights.

        SGD's update is linear in its gradients, even with momentum, so constraining the one
        constrains the others. An adaptive optimizer uses all of a gradient.
        """
        is_linear = type(optimizer) is torch.optim.SGD
        late = self._running.constrained_copies() if self._running and is_linear else {}
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        return [late.get(id(each), each.grad) for each in parameters if each.grad is not None]

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        self._events.on_step()
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            if not self._is_nested:
                self._events.on_gradients(optimizer)
            self._begin_update(optimizer)
            return None
        is_outermost, has_begun = not self._is_nested, not is_predictable(optimizer)
        if has_begun:  # it may move the weights before it calls the closure
            self._begin_update(optimizer)

        # The gradients do not exist until the closure has run.
        def projecting_closure() -> Any:
            nonlocal has_begun
            loss = closure()
            term = self._events.on_gradients(optimizer) if is_outermost else None
            if has_begun:
                self.project_gradients(optimizer, final=True)
            else:
                self._begin_update(optimizer)
            has_begun = True
            return loss if loss is None or term is None else loss + term

        if len(args) > 1:
            return (args[0], projecting_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": projecting_closure}

    # The step of an optimizer's subclass may call its parent's step, and both run the hooks. So for
    # an unpredictable optimizer, the update between any two hook calls is projected separately.
    @torch.no_grad()
    def _begin_update(self, optimizer: Optimizer) -> None:
        if self._is_nested:
            self._end_update()
        self._running = plan = self.project_gradients(optimizer, final=True)
        self._drift.before_update()
        plan.before_update()
        self._is_nested = not is_predictable(optimizer)

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._end_update()
        if self._running is not None and not is_predictable(optimizer):
            self._running.before_update()
        self._is_nested = False
        self._drift.after_step()

    def _end_update(self) -> None:
        if self._running is not None:
            self._running.after_update()
        self._drift.after_update()

    def _plan(self, optimizer: Optimizer) -> StepPlan:
        is_known = self._planner.knows(optimizer)
        if not is_known:
            self._events.on_planning()
            own = {id(each): each for group in optimizer.param_groups for each in group["params"]}
            if own.keys() - self._known.keys():  # a layer may have been replaced, as heads are
                self._hook_model()
                self._known |= own
        return self._planner.plan(optimizer, is_known)

    def _hook_model(self) -> None:
        layers, parameters = find_layers(self._model), parameters_of(self._model)
        if missing := [name for name in self._constraints if name not in layers]:
            raise InputError(
                f"The model has lost the remembered layers {abridge(missing)}. Add adapters and "
                "other wrappers before the first remember."
            )
        for handle in self._listeners:
            handle.remove()
        self._listeners = [  # loaded weights may hold a LoRA adapter that is not projected
            up.module.register_load_state_dict_post_hook(LocalHook(self._after_loading))
            for down, up in adapters_in(layers)
            if down.name in self._constraints
        ]
        self._known = {id(parameter): parameter for parameter in parameters.values()}
        held = {name: each for name, each in parameters.items() if name in self._held_names}
        self._frozen_by_user = {
            name: each
            for name, each in held.items()
            if not each.requires_grad and each.grad is None
        }
        self._held = list(held.values())
        if any(down.name in self._constraints for down, _ in fresh_adapters_in(layers)):
            self._drift.check()
            self._held += project_zero_init_lora(layers, self._constraints)
            self._drift.mark_again()
        self._buffers.hold(self._held_names)
        self._planner.restart(layers, self._constraints, self._held)
        self._drift.follow(layers, self._held)

    def _after_loading(self, module: nn.Module, _: Any) -> None:
        layers = find_layers(self._model)
        for down, up in adapters_in(layers):
            if up.module is module:
                project_zero_init_lora(layers, {down.name: self._constraints[down.name]})
