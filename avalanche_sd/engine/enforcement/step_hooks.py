"""Hooks on a model and its optimizers that keep every step within the constraints."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.enforcement import unattached
from avalanche_sd.engine.enforcement.adapters import project_zero_init_lora
from avalanche_sd.engine.enforcement.buffers import FrozenBuffers
from avalanche_sd.engine.enforcement.drift import DriftCheckTimer
from avalanche_sd.engine.enforcement.graph import sole_products
from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.enforcement.optimizers import (
    Group,
    is_predictable,
    may_write_weights,
    steps_along_gradient,
)
from avalanche_sd.engine.enforcement.projected import ProjectedLayer
from avalanche_sd.engine.enforcement.wrappers import WrapperCheck
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.engine.layers.adapters import adapters_in
from avalanche_sd.errors import InputError, ProjectionWarning, abridge
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.utils.module_tree import parameters_of


class StepHooks:
    """Projects the updates of layers and keeps other tensors frozen, until it is removed.

    A step of plain SGD is a multiple of the gradient, so there the gradient is projected. Momentum,
    weight decay and adaptive learning rates would undo that, so with those the finished update is
    projected instead.

    Args:
        check_drift: Is called now and then, to look for changes made outside the optimizers.
        on_step: Is called first in each step of an attached optimizer.
        check_calls: Is called in each such step, as soon as its forward pass is sure to have run.
    """

    def __init__(
        self,
        model: nn.Module,
        check_drift: Callable[[], None],
        on_step: Callable[[], None],
        check_calls: Callable[[], None],
    ) -> None:
        self._model, self._drift_timer = model, DriftCheckTimer(check_drift)
        self._on_step, self._check_calls = on_step, check_calls
        self._wrappers: list[WrapperCheck] = []
        #: Held parameters with ``requires_grad=False``. If one is unfrozen, the user is warned.
        self._frozen: dict[str, Tensor] = {}
        self._idle_biases: set[str] = set()
        self._constraints: Mapping[str, Sequence[Constraint]] = {}
        self._held_names: Collection[str] = ()
        #: False once a step has found no layer for the fast path, so later steps skip the search.
        self._has_fast_layers = True
        self._layers: dict[str, ProjectedLayer] = {}
        self._held: list[Tensor] = []
        self._buffers = FrozenBuffers(model)
        self._known: dict[int, Tensor] = {}
        #: Held parameters and their values, during the step of an unpredictable optimizer.
        self._held_before: list[tuple[Tensor, Tensor]] = []
        self._is_stepping = False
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
        self._constraints, self._held_names, self._is_stepping = constraints, held, False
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

    def discard_rounding_residuals(self) -> None:
        """Drop the rounding error that each layer carries over from one step to the next."""
        for projected in self._layers.values():
            projected.discard_rounding_residuals()

    @torch.no_grad()
    def expect_backward(self, optimizer: Optimizer, loss: Tensor) -> None:
        """Have the backward pass of ``loss`` form projected gradients directly, where it can.

        This is the fast path. Nothing may touch the gradients from here to ``project_gradients``.
        """
        groups = self._groups(optimizer) if self._has_fast_layers else {}
        if not (groups and self._layers and type(optimizer) is torch.optim.SGD):
            return
        by_weight = {id(projected.layer.weight): projected for projected in self._layers.values()}
        self._has_fast_layers = False
        for product in sole_products(loss):
            own = [groups[id(part)] for part in product.parameters if id(part) in groups]
            projected = by_weight.get(id(product.parameters[0]))
            moves_whole = len(own) == len(product.parameters)
            if projected and moves_whole and steps_along_gradient(optimizer, own):
                self._has_fast_layers |= projected.expect(product)

    @torch.no_grad()
    def project_gradients(self, optimizer: Optimizer, final: bool) -> None:
        """Drop the gradients of frozen parameters, and project the others under plain SGD.

        Unless the gradients are ``final``, only hard directions are removed, as that is idempotent.
        """
        groups = self._groups(optimizer)
        if thawed := [name for name, part in self._frozen.items() if part.grad is not None]:
            self._frozen = {name: p for name, p in self._frozen.items() if name not in thawed}
            _warn(
                f"{abridge(thawed)} will not learn: they were frozen when remembered, so they are "
                "held still. Unfreeze a layer before remember, to have it projected."
            )
        for parameter in self._held:
            parameter.grad = None  # with zeros, momentum and weight decay would still move it
        for projected, moving in self._moving(optimizer, groups):
            if steps_along_gradient(optimizer, [groups[id(parameter)] for parameter in moving]):
                projected.project_gradient(moving, final)
            elif isinstance(optimizer, LBFGS) and all(each.grad is not None for each in moving):
                # Its line search must try only points that the projected step can reach.
                projected.project_gradient(moving, final=False)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        self._on_step()
        self._drift_timer.before_step()
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._check_calls()
            self._prepare(optimizer)
            return None
        calls = 0
        if not is_predictable(optimizer):  # it may move the weights before it calls the closure
            self._prepare(optimizer)
            calls = 1

        # The gradients do not exist until the closure has run.
        def projecting_closure() -> Any:
            nonlocal calls
            loss, calls = closure(), calls + 1
            self._check_calls()
            if calls == 1:
                self._prepare(optimizer)
            else:
                self.project_gradients(optimizer, final=True)
            return loss

        if len(args) > 1:
            return (args[0], projecting_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": projecting_closure}

    # The step of an optimizer's subclass may call its parent's step, and both run the hooks. So for
    # an unpredictable optimizer, the update between any two hook calls is projected separately.
    @torch.no_grad()
    def _prepare(self, optimizer: Optimizer) -> None:
        if self._is_stepping:
            self._finish()
        self.project_gradients(optimizer, final=True)
        self._watch(optimizer)
        self._is_stepping = not is_predictable(optimizer)

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._finish()
        self._is_stepping = False
        if not is_predictable(optimizer):
            self._watch(optimizer)
        self._drift_timer.after_step()

    def _watch(self, optimizer: Optimizer) -> None:
        groups = self._groups(optimizer)
        for projected in self._layers.values():
            projected.watch_step([])
        for projected, moving in self._moving(optimizer, groups):
            if not steps_along_gradient(optimizer, [groups[id(part)] for part in moving]):
                projected.watch_step(moving)
        at_risk = [] if is_predictable(optimizer) else self._held
        self._held_before = [(part, part.clone()) for part in at_risk if id(part) in groups]

    def _finish(self) -> None:
        for projected in self._layers.values():
            projected.finish_step()
        for parameter, before in self._held_before:
            parameter.copy_(before)
        self._held_before = []

    def _groups(self, optimizer: Optimizer) -> dict[int, Group]:
        groups = {id(part): group for group in optimizer.param_groups for part in group["params"]}
        if groups.keys() - self._known.keys():  # a layer may have been replaced, as heads are
            self._hook_model()
            for group in optimizer.param_groups:
                self._known.update((id(part), part) for part in group["params"])
        return groups

    def _moving(
        self, optimizer: Optimizer, groups: dict[int, Group]
    ) -> Iterator[tuple[ProjectedLayer, list[Tensor]]]:
        """Yield each layer that this step may change, with the parameters that may change."""
        needs_gradient = is_predictable(optimizer)
        for projected in self._layers.values():
            layer = projected.layer
            moving = [
                part
                for part in layer.parameters
                if id(part) in groups
                and (part.grad is not None if needs_gradient else part.requires_grad)
            ]
            if moving and moving[0] is layer.weight:
                yield projected, moving
            elif moving:  # a bias cannot move alone without shifting every output
                moving[0].grad = None
                if layer.name not in self._idle_biases:
                    self._idle_biases.add(layer.name)
                    _warn(
                        f"The bias of layer {layer.name!r} will not learn: it can move only in one "
                        "step with its weight. Put both in one optimizer, or freeze the bias."
                    )

    def _hook_model(self) -> None:
        layers, parameters = find_layers(self._model), parameters_of(self._model)
        if missing := [name for name in self._constraints if name not in layers]:
            raise InputError(
                f"The model has lost the remembered layers {abridge(missing)}. Add adapters and "
                "other wrappers before the first remember."
            )
        # A layer that is as it was keeps its operators, which an online stream relies on.
        self._layers = {
            name: kept
            if (kept := self._layers.get(name)) and kept.is_for(layers[name], constraints)
            else ProjectedLayer(layers[name], constraints)
            for name, constraints in self._constraints.items()
        }
        for handle in self._listeners:
            handle.remove()
        self._has_fast_layers = True
        self._listeners = [  # loaded weights may hold a LoRA adapter that is not projected
            up.module.register_load_state_dict_post_hook(LocalHook(self._after_loading))
            for _, up in adapters_in({name: layers[name] for name in self._constraints})
        ]
        self._known = {id(parameter): parameter for parameter in parameters.values()}
        self._held = [part for name, part in parameters.items() if name in self._held_names]
        self._frozen = {
            name: part
            for name, part in parameters.items()
            if name in self._held_names and not part.requires_grad and part.grad is None
        }
        self._held += project_zero_init_lora(layers, self._constraints)
        self._buffers.hold(self._held_names)
        weights = [part for each in self._layers.values() for part in each.layer.parameters]
        self._drift_timer.watch(weights + self._held)

    def _after_loading(self, module: nn.Module, _: Any) -> None:
        layers = {name: projected.layer for name, projected in self._layers.items()}
        for down, up in adapters_in(layers):
            if up.module is module:
                project_zero_init_lora(
                    layers, {x.name: self._constraints[x.name] for x in (down, up)}
                )


def _warn(message: str) -> None:
    warnings.warn(message, ProjectionWarning, stacklevel=3)
