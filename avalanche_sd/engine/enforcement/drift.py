"""Detects changes to protected tensors that are made outside an attached optimizer's step.

No hook can prevent such changes, so they are reported with a warning.
"""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.enforcement.soft_drift import SoftDrift
from avalanche_sd.engine.installed import Installed, Scope
from avalanche_sd.engine.layers import Layer, find_layers
from avalanche_sd.engine.layers.adapters import adapters_in
from avalanche_sd.errors import ProjectionWarning, abridge
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.utils.module_tree import modules_of, tensors_of, unwrapped

#: The relative change that counts as drift. It is far above floating-point noise.
TOLERANCE = 1e-3
STEPS_BETWEEN_CHECKS = 100
#: Avalanche's heads record their classes in these buffers, so they are expected to change.
_MEANT_TO_CHANGE = re.compile("active_units|class_means")


class DriftDetector:
    """Compares a model with the fingerprints that ``mark`` has taken.

    A projected layer's fingerprint is its output for one random input from its hard-constrained
    directions. A frozen tensor's fingerprint is its sum and its norm. ``SoftDrift`` covers the soft
    directions.

    It checks by itself every ``STEPS_BETWEEN_CHECKS`` steps. On an accelerator a check forces a
    synchronisation, so there it is skipped unless a version counter shows that a parameter was
    written between two steps.
    """

    def __init__(self, installed: Installed) -> None:
        self._installed = installed
        self._probes: dict[Constraint, Tensor | None] = {}
        self._parameters: list[Tensor] = []
        self._steps = self._last_version = 0
        self._has_reason = False
        self.mark(nn.Module(), {}, ())

    def mark(
        self,
        model: nn.Module,
        constraints: Mapping[str, Sequence[Constraint]],
        held: Collection[str],
    ) -> None:
        """Take the model as it is now for the one whose outputs must stay."""
        self._installed.close(Scope.LOADING)
        self._model, self._constraints, self._has_stepped = model, constraints, False
        self._held = sorted(name for name in held if not _MEANT_TO_CHANGE.search(name))
        self._probes = {
            each: self._probes[each] if each in self._probes else _protected_input(each)
            for groups in constraints.values()
            for each in groups
        }
        self.mark_again()

    @torch.inference_mode(False)  # its buffers are updated in later steps
    def mark_again(self) -> None:
        """Take new fingerprints of the same tensors, after a change that is no drift."""
        layers, constraints = find_layers(self._model), self._constraints
        self._marks, self._soft = self._measure(layers), SoftDrift(layers, constraints)
        self._is_partly_loaded = False
        self._trained_adapters = {
            each.up.name for each in adapters_in(layers) if constraints and not each.is_fresh
        }

    def expect_weights(self) -> None:
        """Let state dicts be loaded into the model or its parts, after a projector's state was.

        Until the next step that is no drift at all, as the weights that belong to the state may
        come after it. Until the next ``mark`` it is none in soft directions: the task may have
        begun before the state was stored, so a rollback can go further than the steps seen here.
        """
        hook, modules = LocalHook(self._after_loading), modules_of(self._model).values()
        handles = (each.register_load_state_dict_post_hook(hook) for each in modules)
        self._installed.hooks(Scope.LOADING, handles)

    def follow(self, layers: Mapping[str, Layer], held: Sequence[Tensor]) -> None:
        """Watch the steps of these layers and frozen parameters, which the model has now."""
        self._soft.follow(layers)
        projected = (layers[name] for name in self._constraints if name in layers)
        self._parameters = [*(each for layer in projected for each in layer.parameters), *held]
        self._last_version = self._version()

    def before_update(self) -> None:
        self._accept_loaded()
        self._has_stepped = True
        self._has_reason |= self._version() != self._last_version
        self._soft.before_update()

    def after_update(self) -> None:
        self._soft.after_update()
        self._last_version = self._version()

    def after_step(self) -> None:
        self._steps += 1
        if self._steps % STEPS_BETWEEN_CHECKS == 0:
            if self._has_reason or all(parameter.is_cpu for parameter in self._parameters):
                self.check()
            self._has_reason = False

    def check(self) -> None:
        """Warn about the layers and tensors that have drifted. Each is reported only once."""
        self._accept_loaded()
        layers = find_layers(self._model)
        self._soft.follow(layers)
        moved = self._soft.drifted(TOLERANCE)
        for key, (now, _) in self._measure(layers).items():
            before, size = self._marks.get(key, (now, 0))
            # Compare only the outputs that both have, since a head may have grown.
            change = now[..., : before.shape[-1]] - before[..., : now.shape[-1]]
            if change.norm() > TOLERANCE * size:
                moved.append(key[0])
                del self._marks[key]
        # Merging an adapter into its layer and resetting it changes weights, but no output.
        merged = tuple(
            each.prefix
            for each in adapters_in(layers)
            if moved and each.up.name in self._trained_adapters and each.is_fresh
        )
        if names := [name or "the model" for name in moved if not name.startswith(merged)]:
            warnings.warn(
                f"{abridge(dict.fromkeys(names))} changed outside the step of an attached "
                "optimizer, so remembered outputs have changed too. Attach every optimizer before "
                "training goes on, and stop whatever else writes to them, or put them in exclude.",
                ProjectionWarning,
                stacklevel=2,
            )

    def _after_loading(self, module: nn.Module, _: Any) -> None:
        # Each module reports, and the model last. Marking anew for each would take quadratic time.
        self._is_partly_loaded = True
        if module is unwrapped(self._model):
            self._accept_loaded()

    def _accept_loaded(self) -> None:
        if not self._is_partly_loaded:
            return
        if self._has_stepped:
            with torch.inference_mode(False):
                self._soft = SoftDrift(find_layers(self._model), self._constraints)
            self._is_partly_loaded = False
        else:
            self.mark_again()

    @torch.no_grad()
    def _measure(self, layers: Mapping[str, Layer]) -> dict[tuple[str, int], tuple[Tensor, float]]:
        """Return each fingerprint, with the scale that its change is measured against.

        The key holds the name and the size, so that a resized tensor is not compared.
        """
        tensors, marks = tensors_of(self._model), {}
        for name, groups in self._constraints.items():
            layer, probes = layers.get(name), [self._probes[each] for each in groups]
            if (
                layer is None
                or layer.size != len(groups[0].basis)
                or all(p is None for p in probes)
            ):
                continue
            zero = groups[0].basis.new_zeros(layer.size)
            probe = torch.stack([zero if each is None else each for each in probes])
            matrix = layer.join(layer.parameters).float()
            # Multiply and sum, since autocast would lower the precision of a matmul.
            outputs = (matrix * probe.to(matrix)[:, None]).sum(-1).cpu()
            marks[name, layer.size] = outputs, float(matrix.norm()) / layer.size**0.5
        for name in self._held:
            if (tensor := tensors.get(name)) is not None and tensor.layout == torch.strided:
                values = (tensor.abs() if tensor.is_complex() else tensor).float()
                sums = torch.stack([values.sum(), values.norm()]).cpu()
                marks[name, -tensor.numel()] = sums, float(sums[1] + TOLERANCE * sums[0].abs())
        return marks

    def _version(self) -> int:
        return sum(parameter._version for parameter in self._parameters)


def _protected_input(constraint: Constraint) -> Tensor | None:
    """Return a random unit vector in the span of the hard directions, if there are any."""
    is_hard, generator = constraint.hard_directions, torch.Generator().manual_seed(0)
    weights = torch.empty_like(constraint.strengths).normal_(generator=generator) * is_hard
    return nn.functional.normalize(constraint.basis @ weights, dim=0) if is_hard.any() else None
