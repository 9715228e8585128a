"""TRGP's scaling matrices: chosen when a task begins, trained with it, and kept for it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, Protocol, cast

import torch
from torch import Tensor

from avalanche_sd.engine.contexts import Context, Task
from avalanche_sd.engine.extension import Extension
from avalanche_sd.engine.installed import recompile
from avalanche_sd.engine.layers.norms import norm_tensors
from avalanche_sd.engine.method import Memory
from avalanche_sd.engine.selection import exempt
from avalanche_sd.engine.state import damaged
from avalanche_sd.errors import NumericalError
from avalanche_sd.methods.trgp.gradient_probe import probe_gradients
from avalanche_sd.methods.trgp.region import Region
from avalanche_sd.methods.trgp.rescaling import Rescaling
from avalanche_sd.utils.eval_mode import swapped_values

#: One task's matrices ``Q - I``: by layer, then by the position of the old task that each scales.
Offsets = dict[str, dict[int, Tensor]]

#: The limit on the norm of the matrices' gradient, in a network whose BatchNorm statistics are
#: frozen. The matrices scale the strongest input directions, and nothing normalises the result
#: there, so one early step can shrink the activations so far that the task learns only slowly.
MAX_NORM = 0.3


class _Choosing(Protocol):
    """What the scaling needs of TRGP's method."""

    trusted_tasks: int

    def trust_region(self, memories: Sequence[Memory], gradient: Tensor) -> list[int]: ...


class Scaling(Extension):
    """Lets each task rescale the frozen weights inside the spaces of the old tasks it trusts.

    While a task trains, its matrices are parameters of the model. When it is remembered they move
    into the stored state, by task label, and the model is plain again.
    """

    state_key: ClassVar[str] = "scalings"
    resumes_within_a_task: ClassVar[bool] = True

    def needs_calls(self, context: Context) -> bool:
        bases = (memory["basis"] for groups in context.memories.values() for memory in groups)
        return (
            any(basis.numel() for basis in bases)
            and cast(_Choosing, context.method).trusted_tasks > 0
        )

    def begin_task(self, task: Task) -> None:
        """Choose the trust regions, and add their matrices to the model.

        A task that has been remembered keeps its matrices frozen when it comes again, since its
        remembered outputs depend on them.
        """
        if "offsets" in task.scratch or task.label in task.state.labels:
            return
        offsets = task.stored[task.label] if task.label in task.stored else _choose(task)
        max_norm = MAX_NORM if _freezes_statistics(task) else None
        training: Offsets = {name: {} for name in offsets}
        for name, by_old_task in offsets.items():
            # An attention module may hold several weights, which need different names.
            weight = task.layers[name].attributes[0].removesuffix("weight")
            for old, offset in by_old_task.items():
                attribute = f"scaling_{task.label}_{old}{weight}"
                training[name][old] = task.added.add(
                    task.label,
                    task.layers[name],
                    attribute,
                    offset,
                    with_weight=True,
                    max_norm=max_norm,
                )
        task.scratch["offsets"] = training

    @contextmanager
    def as_task(self, context: Context, label: int, folded: bool) -> Iterator[None]:
        if context.open_tasks.get(label) and not folded:
            rescalings = _kept(context, label)
            try:
                for each in rescalings:
                    each.is_active = True
                yield
            finally:
                for each in rescalings:
                    each.is_active = False
                    each.restore()
            return
        with ExitStack() as stack:
            rescalings = list(_rescalings(context, label))
            if folded:
                stack.enter_context(swapped_values(_effective_values(rescalings)))
            elif rescalings:
                for each in rescalings:
                    stack.enter_context(each.hooked())
                # Compiling anew for each task that is evaluated would take longer than it saves.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def remember(self, task: Task) -> Mapping[int, Offsets]:
        # They soon are most of the state, so they keep the dtype in which they were trained.
        return {**task.stored, task.label: _offsets(task).get(task.label, {})}

    def check_state(self, context: Context) -> None:
        for offsets in context.stored.values():
            for name, by_old_task in offsets.items():
                for old, offset in by_old_task.items():
                    if offset.shape != _shape(context, name, old):
                        raise damaged()

    def report(self, context: Context) -> dict[str, Any]:
        labels = context.state.labels
        return {
            "trust_regions": {
                task: {name: [labels[old] for old in chosen] for name, chosen in offsets.items()}
                for task, offsets in _offsets(context).items()
            },
            # The dimension of each task's own space, in the layer's first group.
            "task_spaces": {
                name: [len(columns) for columns in memories[0]["columns"].values()]
                for name, memories in context.memories.items()
            },
        }


def _freezes_statistics(task: Task) -> bool:
    frozen = task.state.held - exempt(task.model, task.method)
    return any(name.endswith("running_var") for name in frozen & norm_tensors(task.model).keys())


def _choose(task: Task) -> Offsets:
    """Return zero offsets for the old tasks in each layer's trust region."""
    method = cast(_Choosing, task.method)
    layers = [task.layers[name] for name in task.memories if task.layers[name].weight.requires_grad]
    gradients = probe_gradients(layers, task.runner, task.sample()) if layers else {}
    return {
        name: {
            old: gradient.new_zeros(_shape(task, name, old))
            for old in method.trust_region(task.memories[name], gradient)
        }
        for name, gradient in gradients.items()
    }


def _offsets(context: Context) -> dict[int, Offsets]:
    """Return the matrices of all tasks: the stored ones, and those that are being trained."""
    training = {label: own["offsets"] for label, own in context.open_tasks.items() if own}
    return {**context.stored, **training}


def _kept(context: Context, label: int) -> list[Rescaling]:
    """Return those of a task in training. Their hooks stay on the model until that task ends."""
    kept = context.cache.get(label) if label in context.hooks else None
    if kept is None or not all(e.layer.is_current and e.region.fits(e.layer.weight) for e in kept):
        for handle in context.hooks.pop(label, ()):
            handle.remove()
        kept = context.cache[label] = list(_rescalings(context, label))
        context.hooks[label] = [handle for each in kept for handle in each.hook()]
        if kept:
            recompile()
        for each in kept:
            with torch.inference_mode(False):
                each.region.prepare_merging()
    return kept


def _rescalings(context: Context, label: int) -> Iterator[Rescaling]:
    offsets = {name: own for name, own in _offsets(context).get(label, {}).items() if own}
    is_training, layers = bool(context.open_tasks.get(label)), context.layers
    if not all(name in layers and layers[name].is_current for name in offsets):
        layers = context.state.layers_of(context.model)
    for name, by_old_task in offsets.items():
        layer, matrices = layers[name], list(by_old_task.values())
        key = label, name, is_training
        if key not in context.cache or not context.cache[key][0].fits(layer.weight):
            # A tensor made in inference mode could not be trained with later.
            with torch.inference_mode(False):
                bases = [memory["basis"] for memory in context.memories[name]]
                spaces = [_columns(context, name, old) for old in by_old_task]
                moved = [] if is_training else [matrix.to(layer.weight) for matrix in matrices]
                context.cache[key] = Region(bases, spaces, like=layer.weight), moved
        region, moved = context.cache[key]
        yield Rescaling(layer, region, moved or matrices)


@torch.no_grad()
def _effective_values(rescalings: Iterable[Rescaling]) -> list[tuple[Tensor, Tensor]]:
    """Return each scaled parameter with the value that it has under the scaling."""
    pairs: list[tuple[Tensor, Tensor]] = []
    for rescaling in rescalings:
        if not all(offset.isfinite().all() for offset in rescaling.offsets):
            raise NumericalError(
                f"The scaling of layer {rescaling.layer.name!r} holds NaN or infinity, so the "
                "task cannot be remembered or exported. Lower the learning rate."
            )
        pairs += rescaling.folded()
    return pairs


def _columns(context: Context, layer: str, old: int) -> list[list[int]]:
    """Return, for each group of the layer, the columns of its basis that an old task uses."""
    return [memory["columns"][old] for memory in context.memories[layer]]


def _shape(context: Context, layer: str, old: int) -> tuple[int, int, int]:
    ranks = [len(columns) for columns in _columns(context, layer, old)]
    return len(ranks), max(ranks), max(ranks)
