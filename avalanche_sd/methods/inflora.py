"""Interference-free low-rank adaptation (InfLoRA; Liang and Li, CVPR 2024).

Each task trains ``W + B A``, where ``A`` is fixed and holds the task's strongest input directions
outside the protected ones. No step needs projecting, and ``B A`` is merged when the task ends.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from avalanche_sd.engine.contexts import Task
from avalanche_sd.engine.extension import Extension
from avalanche_sd.engine.layers import Layer
from avalanche_sd.engine.layers.adapters import adapters_in
from avalanche_sd.engine.layers.substitution import around_calls, put
from avalanche_sd.engine.method import Memory, Position
from avalanche_sd.engine.selection import check_pattern, matching_layers
from avalanche_sd.errors import InputError, NumericalError
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.linalg import eigh
from avalanche_sd.maths.precision import exact_products
from avalanche_sd.maths.ranks import numerical_rank
from avalanche_sd.methods.gpm import GPMMethod
from avalanche_sd.methods.thresholds import Threshold
from avalanche_sd.utils.settings import Count, Patterns

#: The authors' factor on the orthonormal rows of ``A``.
SCALE = 3**-0.5


class InfLoRAMethod(GPMMethod):
    """GPM's basis, grown by squared eigenvalues, and for each task an adapter outside it."""

    threshold: Threshold = 0.95
    """The share of a task's *squared* eigenvalues that the basis must cover, as in the authors'
    code. That protects far fewer directions than the same value does under GPM."""
    rising: bool = True
    """Whether the threshold rises towards 1 over the stream, if the number of tasks is known."""
    adapter_rank: Count = 10
    """The most rows of ``A``."""
    adapt: Patterns | None = None
    """Patterns of the modules that get adapters. ``None`` means each projected layer that runs, but
    for the last, which is taken for the head. The others train under GPM's projection."""
    adapt_query: bool = False
    """Whether the query is adapted too, in a layer that computes query, key and value at once."""
    samples: Count | None = None

    remembers_frozen_layers: ClassVar[bool] = True

    def make_extensions(self) -> list[Extension]:
        return [Adapters()]

    def grow(self, memory: Memory, covariance: Covariance, at: Position) -> Memory:
        # Squaring would push weak directions below floating-point noise, and 1 must keep them all.
        keeps_all = self.threshold_at(at) >= 1
        return super().grow(memory, covariance if keeps_all else _squared(covariance), at)

    def threshold_at(self, at: Position) -> float:
        first = super().threshold_at(at)
        return first + (1 - first) * at.task / at.tasks if self.rising and at.tasks else first

    def down_projection(self, covariance: Covariance, constraint: Constraint | None) -> Tensor:
        """Return the unscaled ``A = Uᵀ F``, for the leading left singular vectors of ``F C``.

        ``F`` is the constraint's matrix, so a soft direction lets through the same share of an
        update as under projection. Directions that hold only floating-point noise get a zero row.
        """

        def damped(rows: Tensor) -> Tensor:
            if constraint is None:
                return rows
            return rows - rows @ constraint.basis * constraint.strengths @ constraint.basis.T

        half = damped(covariance.matrix)
        spectrum = Covariance(half if covariance.is_thin else damped(half.T)).spectrum()
        used = damped(spectrum.vectors[:, : numerical_rank(spectrum.values, covariance.trace())].T)
        image = used @ covariance.dense()
        rows = eigh(image @ image.T).leading(self.adapter_rank).vectors.T @ used
        return torch.nn.functional.pad(rows, (0, 0, 0, self.adapter_rank - len(rows)))


class Adapters(Extension):
    """Adds InfLoRA's adapters when a task begins, and merges them when it ends."""

    resumes_within_a_task: ClassVar[bool] = True

    def begin_task(self, task: Task) -> None:
        if "adapters" in task.scratch:
            return
        method = cast(InfLoRAMethod, task.method)
        for pattern in method.adapt or ():
            check_pattern(task.model, "adapt", pattern)
        with _last_to_run(task.layers) as head:
            covariances = task.covariances()
        # The factors of the model's own adapters are protected together, and must not be changed.
        factors = {layer.name for adapter in adapters_in(task.layers) for layer in adapter}
        names = [name for name in covariances if name not in factors]
        if method.adapt is None:
            names = [name for name in names if name not in head] or names
        else:
            names = [name for name in matching_layers(task.model, method.adapt) if name in names]
        if not names:
            raise InputError(
                "InfLoRA finds no layer to adapt. Set adapt to layers that include allows, and "
                "whose weights are used only in their own modules."
            )
        for name in names:  # even a frozen weight is written when its adapter is merged
            if task.layers[name].weight.dtype.itemsize < 4:
                raise InputError(
                    f"Layer {name!r} is stored in half precision, so merging an adapter would "
                    "round its protection away. Keep it in float32, and use autocast."
                )
        task.scratch["adapters"] = adapters = []
        for name in names:
            layer = task.layers[name]
            constraints: Any = task.constraints.get(name) or [None] * layer.groups
            down = torch.stack(list(map(method.down_projection, covariances[name], constraints)))
            zeros = torch.zeros(*layer.join([layer.weight]).shape[:2], method.adapter_rank)
            up = task.add_parameter(name, f"inflora_{layer.attributes[0]}", zeros)
            adapters.append(_Adapter(layer, (SCALE * down).to(up), up, method.adapt_query))
            task.keep_hooks(around_calls(layer, adapters[-1].before, adapters[-1].after))

    @torch.no_grad()
    def end_task(self, task: Task) -> None:
        adapters = task.scratch.get("adapters", [])
        if not all(adapter.up.isfinite().all() for adapter in adapters):
            raise NumericalError("An adapter holds NaN or infinity. Lower the learning rate.")
        for adapter in adapters:
            adapter.merge()


class _Adapter:
    """Makes a layer compute with ``W + B A``, of which only ``B`` gets a gradient."""

    def __init__(self, layer: Layer, down: Tensor, up: Tensor, adapts_query: bool) -> None:
        self.layer, self.down, self.up, self.is_merged = layer, down, up, False
        self.mask = torch.ones_like(up[..., :1])
        is_packed = layer.attributes[0] == "in_proj_weight" or layer.name.endswith(
            ("qkv", "c_attn")
        )
        if is_packed and not adapts_query and self.mask.numel() % 3 == 0:
            self.mask.view(3, -1)[0] = 0

    def before(self, *_: Any) -> None:
        if not self.is_merged:
            put(self.layer, self._adapted())

    def after(self, *_: Any) -> None:
        put(self.layer, self.layer.parameters)

    def merge(self) -> None:
        self.after()  # in case an interrupt has skipped that hook
        for parameter, value in zip(self.layer.parameters, self._adapted(), strict=True):
            parameter.copy_(value)
        self.up.zero_()
        self.is_merged = True

    def _adapted(self) -> list[Tensor]:
        layer, up = self.layer, self.up * self.mask.to(self.up)
        frozen = layer.join([parameter.detach() for parameter in layer.parameters])
        with exact_products(up.device):
            adapted = torch.baddbmm(frozen, up, self.down.to(up))
        return [tensor.contiguous() for tensor in layer.split(adapted, like=layer.parameters)]


@contextmanager
def _last_to_run(layers: Mapping[str, Layer]) -> Iterator[set[str]]:
    """Yield a set that gets the name of the last layer to run, other than a LoRA factor."""
    last: set[str] = set()

    def note(name: str, *_: Any) -> None:
        if "lora_" not in name:
            last.clear()
            last.add(name)

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.caller.register_forward_hook(partial(note, name)))
        yield last


def _squared(covariance: Covariance) -> Covariance:
    """Return the covariance with the same eigenvectors, and the squares of its eigenvalues."""
    values, vectors = covariance.spectrum()
    return Covariance.of((vectors * values).T)
