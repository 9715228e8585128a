"""Detects changes to protected tensors that are made outside an attached optimizer's step.

No hook can prevent such changes, so they are reported with a warning.
"""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from avalanche_sd.engine.layers import find_layers
from avalanche_sd.errors import ProjectionWarning, abridge
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.utils.module_tree import tensors_of

#: The relative change that counts as drift. It is far above floating-point noise.
TOLERANCE = 1e-3
STEPS_BETWEEN_CHECKS = 100
#: Avalanche's heads record their active classes in this buffer, so it is expected to change.
_MEANT_TO_CHANGE = "active_units"


class DriftDetector:
    """Compares a model with fingerprints taken when the detector was created.

    A projected layer's fingerprint is its output for one random input from its hard-constrained
    directions. A frozen tensor's fingerprint is its sum and its norm.
    """

    def __init__(
        self,
        model: nn.Module,
        constraints: Mapping[str, Sequence[Constraint]],
        held: Collection[str],
    ) -> None:
        self._model, generator = model, torch.Generator().manual_seed(0)
        self._probes = {
            name: torch.stack([_protected_input(each, generator) for each in groups])
            for name, groups in constraints.items()
        }
        self._held = sorted(name for name in held if _MEANT_TO_CHANGE not in name)
        self._marks = self._measure()

    def check(self) -> None:
        """Warn about the layers and tensors that have drifted. Each is reported only once."""
        moved = []
        for key, (now, _) in self._measure().items():
            before, size = self._marks.get(key, (now, 0))
            # Compare only the outputs that both have, since a head may have grown.
            if (
                now[..., : before.shape[-1]] - before[..., : now.shape[-1]]
            ).norm() > TOLERANCE * size:
                moved.append(key[0] or "the model")
                del self._marks[key]
        if moved:
            warnings.warn(
                f"{abridge(moved)} changed outside the step of an attached optimizer, so "
                "remembered outputs have changed too. Attach every optimizer before training goes "
                "on, and stop whatever else writes to them, or put them in exclude.",
                ProjectionWarning,
                stacklevel=2,
            )

    @torch.no_grad()
    def _measure(self) -> dict[tuple[str, int], tuple[Tensor, float]]:
        """Return each fingerprint, with the scale that its change is measured against.

        The key holds the name and the size, so that a resized tensor is not compared.
        """
        layers, tensors, marks = find_layers(self._model), tensors_of(self._model), {}
        for name, probe in self._probes.items():
            if (layer := layers.get(name)) is not None and layer.size == probe.shape[1]:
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


class DriftCheckTimer:
    """Calls ``check`` every ``STEPS_BETWEEN_CHECKS`` optimizer steps.

    On an accelerator a check forces a synchronisation. There it is skipped unless a watched
    parameter was modified between two steps, which its version counter shows.
    """

    def __init__(self, check: Callable[[], None]) -> None:
        self._check, self._steps = check, 0
        self.watch([])

    def watch(self, parameters: Sequence[Tensor]) -> None:
        self._parameters, self._has_reason = parameters, False
        self._last_version = self._version()

    def before_step(self) -> None:
        self._has_reason |= self._version() != self._last_version

    def after_step(self) -> None:
        self._steps += 1
        self._last_version = self._version()
        if self._steps % STEPS_BETWEEN_CHECKS == 0:
            if self._has_reason or all(parameter.is_cpu for parameter in self._parameters):
                self._check()
            self._has_reason = False

    def _version(self) -> int:
        return sum(parameter._version for parameter in self._parameters)


def _protected_input(constraint: Constraint, generator: torch.Generator) -> Tensor:
    """A random unit vector in the span of the hard directions, or zero if there are none."""
    weights = torch.randn(len(constraint.strengths), generator=generator, dtype=torch.float64)
    return nn.functional.normalize(
        constraint.basis @ (weights * (constraint.strengths == 1)), dim=0
    )
