"""All that happens around one step of an attached optimizer, in the order in which it happens.

A step of plain SGD is a multiple of the gradient, so there the gradient is projected. Momentum,
weight decay and adaptive learning rates would undo that, so with those the finished update is
projected instead. ``Planner`` makes that choice, and its ``StepPlan`` runs the tensor operations.
"""

from collections.abc import Callable
from functools import partial
from operator import not_
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_sd.engine.batches.runner import BatchRunner
from avalanche_sd.engine.enforcement import buffers, unattached
from avalanche_sd.engine.enforcement.adapters import AdapterCheck, project_zero_init_lora
from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.enforcement.optimizers import (
    add_gradient,
    is_predictable,
    may_write_weights,
    restart_lbfgs,
)
from avalanche_sd.engine.enforcement.planner import Planner
from avalanche_sd.engine.enforcement.step_plan import StepPlan
from avalanche_sd.engine.enforcement.wrappers import WrapperCheck
from avalanche_sd.engine.extension_set import ExtensionSet
from avalanche_sd.engine.installed import Installed, Scope
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.layers.adapters import adapters_in, fresh_adapters_in
from avalanche_sd.engine.lifecycle import IN_EACH_STEP, Lifecycle, Phase, incomplete
from avalanche_sd.engine.protection import Constraints, Protection
from avalanche_sd.errors import InputError, abridge
from avalanche_sd.utils.module_tree import parameters_of


class StepGuard:
    """Keeps the steps of its optimizers within the constraints. It lasts for one attachment."""

    def __init__(
        self,
        protection: Protection,
        extensions: ExtensionSet,
        lifecycle: Lifecycle,
        installed: Installed,
    ) -> None:
        self._protection, self._extensions = protection, extensions
        self._lifecycle, self._installed = lifecycle, installed
        self._drift, self._planner = protection.drift, Planner()
        self._has_penalty = bool(extensions.with_hook("penalty"))
        self._hooks_to_reach = [hook for hook in IN_EACH_STEP if extensions.with_hook(hook)]
        self._attached: list[ref[Optimizer]] = []
        self._wrappers: list[WrapperCheck] = []
        self._buffers: tuple[buffers.Frozen, bool] = {}, False
        #: The parameters that the model and the optimizers had when the layers were last found.
        self._known: dict[int, Tensor] = {}
        #: The optimizers whose gradients have got the penalties that need no call, in this step.
        self._penalised: WeakSet[Optimizer] = WeakSet()
        #: The plan of the step that is running, and whether that step is nested in another.
        self._running: StepPlan | None = None
        self._is_nested = False
        #: If false, only the frozen tensors are kept, as in weight merging's second phase.
        self.projects = True

    # One step, from top to bottom

    @torch.no_grad()
    def before_backward(self, optimizer: Optimizer, loss: Tensor) -> None:
        """Have the backward pass of ``loss`` form projected gradients directly, where it can.

        This is the fast path, and is optional. Nothing may touch the gradients until the step.
        """
        if type(optimizer) is torch.optim.SGD and optimizer in self.optimizers:
            self._plan(optimizer).expect_backward(loss)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self._extensions.end_step()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is not None:  # the gradients do not exist until it has run
            closure = self._guarded(optimizer, closure)
            if len(args) > 1:
                return (args[0], closure, *args[2:]), kwargs
            return args, {**kwargs, "closure": closure}
        if not self._is_nested:
            self._complete_gradients(optimizer)
        return self._begin_update(optimizer)

    def _complete_gradients(self, optimizer: Optimizer) -> Tensor | None:
        """Refuse a loop that has left out a part of the method, unless that can be made up for."""
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if not self._extensions.keys or all(each.grad is None for each in parameters):
            return None
        self._lifecycle.check(None, "step", self._extensions.needing)
        for hook in self._hooks_to_reach:
            if not self._has_reached(hook, optimizer) and (names := self._extensions.needing(hook)):
                raise incomplete(names, f"{IN_EACH_STEP[hook]}, but this step went without that")
        self._extensions.added.clip_gradients(optimizer)
        penalty = self.add_penalties(optimizer)
        self._penalised.discard(optimizer)
        self._lifecycle.note_step(optimizer)
        return penalty

    def _has_reached(self, hook: str, optimizer: Optimizer) -> bool:
        lifecycle, label = self._lifecycle, self._extensions.label
        if hook != "as_task":
            return lifecycle.has_happened(hook, optimizer)
        if label is not None:  # the block may span many steps
            self.note_task(label)
        if lifecycle.has_happened("as_task", optimizer):
            is_rehearsal = lifecycle.has_happened("as_old_task", optimizer)
            return is_rehearsal or not self._extensions.added.were_left_out()
        # Once the new task has trained, a step may rehearse a remembered one.
        return lifecycle.has_happened("as_old_task", optimizer) and lifecycle.has_happened(
            "as_task"
        )

    def note_task(self, label: int) -> None:
        """Record that a pass with gradients may have run as this task."""
        phases = self._lifecycle.phases
        is_training = not phases or phases.get(label) is Phase.BEGUN
        self._lifecycle.note("as_task" if is_training else "as_old_task")

    def add_penalties(self, optimizer: Optimizer) -> Tensor | None:
        """Add the gradients of the penalties that need no call, once, and return their sum."""
        if not self._has_penalty or optimizer in self._penalised:
            return None
        self._penalised.add(optimizer)
        if self._lifecycle.has_happened("all penalties", optimizer):
            return None
        with torch.enable_grad():
            penalty = self._extensions.penalty(
                not_, BatchRunner(self._protection.model), batch=None
            )
        return None if penalty is None else add_gradient(optimizer, penalty)

    # The step of an optimizer's subclass may call its parent's step, and both run the hooks. So for
    # an unpredictable optimizer, the update between any two hook calls is projected separately.
    def _begin_update(self, optimizer: Optimizer) -> None:
        with torch.no_grad():
            if self._is_nested:
                self._end_update()
            self._running = plan = self.project_gradients(optimizer, final=True, is_stepping=True)
            self._drift.before_update()
            plan.before_update()
        self._is_nested = not is_predictable(optimizer)

    def project_gradients(
        self, optimizer: Optimizer, final: bool, is_stepping: bool = False
    ) -> StepPlan:
        """Drop the gradients of frozen parameters, and project the others under plain SGD."""
        plan = self._plan(optimizer)
        self._adapters.check_active()
        if thawed := [name for name, each in self._frozen_by_user.items() if each.grad is not None]:
            raise InputError(
                f"{abridge(thawed)} cannot learn: they were frozen when a task was remembered, so "
                "they have no basis. Freeze them again and clear their gradients, or unfreeze "
                "them before the first remember."
            )
        for parameter in self._held:
            parameter.grad = None  # with zeros, momentum and weight decay would still move it
        plan.constrain_gradients(final, is_stepping)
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

    # Here the optimizer updates the weights.

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        with torch.no_grad():
            self._end_update()
            if self._is_nested and self._running is not None:
                self._running.before_update()
        self._is_nested = False
        self._drift.after_step()

    def _end_update(self) -> None:
        if self._running is not None:
            self._running.after_update()
        self._drift.after_update()

    def _guarded(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Return the closure with the same sequence after it."""
        is_outermost, has_begun = not self._is_nested, not is_predictable(optimizer)
        if has_begun:  # it may move the weights before it calls the closure
            self._begin_update(optimizer)

        def guarded() -> Any:
            nonlocal has_begun
            try:
                loss = closure()
                term = self._complete_gradients(optimizer) if is_outermost else None
            except BaseException:
                self._after_step(optimizer)  # the optimizer will not get that far
                raise
            if has_begun:
                with torch.no_grad():
                    self.project_gradients(optimizer, final=True)
            else:
                self._begin_update(optimizer)
            has_begun = True
            return loss if loss is None or term is None else loss + term

        return guarded

    # Between steps

    @property
    def optimizers(self) -> list[Optimizer]:
        return [each for reference in self._attached if (each := reference()) is not None]

    def attach(self, optimizer: Optimizer, outer: Any) -> None:
        """Hook an optimizer. ``outer`` is the wrapper around it, or the optimizer itself."""
        if optimizer not in self.optimizers:
            self._attached.append(ref(optimizer))
            self._lifecycle.follow(optimizer)
            handles = [
                optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)),
                optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)),
            ]
            self._installed.hooks(Scope.ATTACHMENT, handles, is_copied=False)
        unattached.register(self._installed, optimizer, outer)
        is_new = all(check.wrapper is not outer for check in self._wrappers)
        if outer is not optimizer and is_new and may_write_weights(outer):
            self._wrappers.append(WrapperCheck(self._installed, outer, optimizer))

    def outdate_optimizers(self, clears_state: bool) -> None:
        """Deal with what optimizers keep from before the task that has just been remembered."""
        for check in self._wrappers:
            check.is_stale = True
        for optimizer in self.optimizers:
            restart_lbfgs(optimizer)  # its history points into directions that are now protected
            if clears_state:
                optimizer.state.clear()

    @torch.no_grad()
    def discard_rounding_residuals(self) -> None:
        """Drop the rounding error that each layer carries over from one step to the next."""
        for plan in self._planner.plans:
            plan.discard_rounding_residuals()

    def refresh(self) -> None:
        """Enforce what is protected now, on the layers that the model has now."""
        model, (constraints, names) = self._protection.model, self._protection.enforced()
        layers, parameters = find_layers(model), parameters_of(model)
        if missing := [name for name in self._protection.constraints if name not in layers]:
            raise InputError(
                f"The model has lost the remembered layers {abridge(missing)}. Add adapters and "
                "other wrappers before the first remember."
            )
        constraints = constraints if self.projects else {}
        self._running, self._is_nested = None, False
        self._known = {id(parameter): parameter for parameter in parameters.values()}
        held = {name: each for name, each in parameters.items() if name in names}
        self._held = list(held.values())
        self._frozen_by_user = {
            name: each
            for name, each in held.items()
            if not each.requires_grad and each.grad is None
        }
        self._adapters = AdapterCheck(model, layers, [*constraints, *names])
        self._installed.close(Scope.ADAPTER_LOADING)
        for down, up in adapters_in(layers):
            if down.name in constraints:  # loaded weights may hold an adapter that is not projected
                hook = LocalHook(
                    partial(_after_loading, model, {down.name: constraints[down.name]})
                )
                handle = up.module.register_load_state_dict_post_hook(hook)
                self._installed.hooks(Scope.ADAPTER_LOADING, [handle])
        if any(down.name in constraints for down, _ in fresh_adapters_in(layers)):
            self._drift.check()
            self._held += project_zero_init_lora(layers, constraints)
            self._drift.mark_again()
        on_batches = self._protection.norms_train_on_batches
        if (
            frozen := (buffers.buffers_named(model, names, on_batches), on_batches)
        ) != self._buffers:
            buffers.freeze(self._installed, model, *frozen)
            self._buffers = frozen
        self._planner.restart(layers, constraints, self._held)
        self._drift.follow(layers, self._held)

    def _plan(self, optimizer: Optimizer) -> StepPlan:
        is_known = self._planner.knows(optimizer)
        if not is_known:  # the model may have a new adapter, or a new layer in place of a head
            own = {id(each): each for group in optimizer.param_groups for each in group["params"]}
            if self._protection.adopt_adapters() or own.keys() - self._known.keys():
                self.refresh()
                self._known |= own
        return self._planner.plan(optimizer, is_known)


def _after_loading(model: nn.Module, constraints: Constraints, *_: Any) -> None:
    project_zero_init_lora(find_layers(model), constraints)
