"""Interference-free low-rank adaptation (InfLoRA; Liang and Li, CVPR 2024).

Each task trains ``W + B A``, where ``A`` is fixed and holds the task's strongest input directions
outside the protected ones. No step needs projecting, and ``B A`` is merged when the task ends.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, cast

import torch
from pydantic import field_validator
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.contexts import Task
from avalanche_sd.engine.extension import Extension
from avalanche_sd.engine.layers import Layer
from avalanche_sd.engine.layers.adapters import adapters_in
from avalanche_sd.engine.method import Memory, Position
from avalanche_sd.engine.override import WeightOverride
from avalanche_sd.engine.selection import check_pattern, matching_layers
from avalanche_sd.errors import InputError, NumericalError
from avalanche_sd.maths.constraint import Constraint
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.maths.linalg import eigh
from avalanche_sd.maths.ranks import numerical_rank
from avalanche_sd.methods.gpm import GPMMethod
from avalanche_sd.methods.thresholds import Threshold
from avalanche_sd.utils.module_tree import modules_of, owner_of
from avalanche_sd.utils.settings import Count, Patterns

#: The authors' factor on the orthonormal rows of ``A``.
SCALE = 3**-0.5
#: The attention modules whose ``qkv`` or ``c_attn`` is known to list all of the query first. Others
#: may interleave query, key and value by head.
_QUERY_FIRST = (
    *(f"timm.models.{name}" for name in ("beit", "eva", "swin_transformer", "swin_transformer_v2")),
    "timm.layers.attention",
    "torchvision.models.swin_transformer",
    "transformers.models.gpt2.modeling_gpt2",
)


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

    @field_validator("two_sided")
    @classmethod
    def _refuse_two_sided(cls, two_sided: bool) -> bool:
        if two_sided:
            raise InputError(
                "InfLoRA constrains only its adapters' inputs. Leave it out, or use GPM or TRGP."
            )
        return two_sided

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
        task.scratch["is_merged"] = False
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
            zeros = down.new_zeros(*layer.join([layer.weight]).shape[:2], method.adapter_rank)
            up = task.add_parameter(name, own := f"inflora_{layer.attributes[0]}", zeros)
            # A is saved with B, since another machine may give its rows other signs.
            down = task.added.add(task.label, layer, f"{own}_down", SCALE * down, trains=False)
            skips_query = not method.adapt_query and _lists_query_first(task.model, layer)
            adapters.append(_Adapter(layer, down, up, skips_query, task.scratch))
            task.keep_hooks(adapters[-1].hook())
            task.added.installed.undoing(task.label, adapters[-1].merge, is_merge=True)

    def end_task(self, task: Task) -> None:
        adapters = task.scratch.get("adapters", [])
        if not all(adapter.up.isfinite().all() for adapter in adapters):
            raise NumericalError("An adapter holds NaN or infinity. Lower the learning rate.")
        for adapter in adapters:
            adapter.merge()
        task.scratch["is_merged"] = True


class _Adapter(WeightOverride):
    """Makes a layer compute with ``W + B A``, of which only ``B`` gets a gradient."""

    follows_copies = True
    #: Its task's ``scratch``, which says whether the task has ended.
    _task: Mapping[str, Any] = {}

    def __init__(
        self, layer: Layer, down: Tensor, up: Tensor, skips_query: bool, task: Mapping[str, Any]
    ) -> None:
        super().__init__(layer)
        self.down, self.up, self._task = down, up, task
        self.mask = torch.ones_like(up[..., :1])
        if skips_query:
            self.mask.view(3, -1)[0] = 0

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._task.get("is_merged"):
            super().before(module, args, kwargs)

    def hook(self) -> list[RemovableHandle]:
        return [*super().hook(), self.layer.module.register_load_state_dict_post_hook(self._loaded)]

    def _loaded(self, *_: Any) -> None:
        if self._task.get("is_merged"):  # the weights are from before the task ended
            self.merge()

    def effective_parameters(self) -> list[Tensor]:
        layer, up = self.layer, self.up * self.mask.to(self.up)
        frozen = layer.join([parameter.detach() for parameter in layer.parameters])
        adapted = torch.baddbmm(frozen, up, self.down)
        return [tensor.contiguous() for tensor in layer.split(adapted, like=layer.parameters)]

    @torch.no_grad()
    def merge(self) -> None:
        self.restore()
        for parameter, value in self.folded():
            parameter.copy_(value)
        self.up.zero_()


def _lists_query_first(model: nn.Module, layer: Layer) -> bool:
    """Return whether the layer computes query, key and value, in three blocks in that order."""
    if layer.attributes[0] == "in_proj_weight":
        return True
    parent, (_, outputs, inputs) = (
        modules_of(model)[owner_of(layer.name)],
        layer.join([layer.weight]).shape,
    )
    is_known = any(kind.__module__ in _QUERY_FIRST for kind in type(parent).__mro__)
    return is_known and layer.name.endswith(("qkv", "c_attn")) and outputs == 3 * inputs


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
            hooks.enter_context(layer.callers[0].register_forward_hook(partial(note, name)))
        yield last


def _squared(covariance: Covariance) -> Covariance:
    """Return the covariance with the same eigenvectors, and the squares of its eigenvalues."""
    values, vectors = covariance.spectrum()
    return Covariance.of((vectors * values).T)
