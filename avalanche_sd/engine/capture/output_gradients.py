"""Records the covariance of the gradients at each layer's output, for methods that ask for it.

Each gradient is that of a sum of the model's outputs with random signs. The expected covariance is
then the sum of ``JᵀJ`` over the examples, with ``J`` the Jacobian of the model's outputs by the
layer's. That measures how far a change at the layer moves the outputs, whatever they stand for, so
it needs neither labels nor a loss.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from avalanche_sd.engine.batches.runner import BatchRunner, has_gradients, predictions_in
from avalanche_sd.engine.capture.padding import real_rows
from avalanche_sd.engine.layers import Layer, attention
from avalanche_sd.engine.layers.registered import Registered
from avalanche_sd.errors import InputError, NumericalError
from avalanche_sd.maths.accumulator import CovarianceAccumulator, SketchAccumulator
from avalanche_sd.maths.covariance import Covariance
from avalanche_sd.utils.eval_mode import training_branches

#: For a layer with more outputs than this, such as a language model's head, the gradients are mixed
#: into ``SKETCH_ROWS`` random combinations. Those keep the covariance's leading directions.
WIDEST, SKETCH_ROWS = 2048, 512
_CHUNK_ROWS = 2**14


class OutputGradients:
    """Sums the covariances over the batches that it is shown. The model must be evaluating."""

    def __init__(
        self, runner: BatchRunner, layers: Iterable[Layer], random: np.random.Generator
    ) -> None:
        self._runner, self._layers, self._random = runner, list(layers), random
        self._sums: dict[tuple[str, int | None], CovarianceAccumulator | SketchAccumulator] = {}

    @torch.enable_grad()
    def observe(self, batch: Any, mask: Tensor | None) -> None:
        """Add one batch. The outputs at the tokens where ``mask`` is false do not count."""
        taps = _Taps(self._layers)
        if not has_gradients(output := taps.run(self._runner, batch)):
            with training_branches(self._runner.model):  # see `BatchRunner.differentiable`
                output = taps.run(self._runner, batch)
        if not (outputs := [each for each in predictions_in(output) if each.requires_grad]):
            raise InputError(
                "This method needs the gradients of the model's output, but it has none. Return "
                "the output without no_grad, detach or inference_mode."
            )
        if not taps.edges:
            return
        signs = [self._signs(each, mask) for each in outputs]
        edges = [edge for *_, edge in taps.edges]
        gradients = torch.autograd.grad(outputs, edges, signs, allow_unused=True)
        for (layer, group, _), gradient in zip(taps.edges, gradients, strict=True):
            if gradient is not None and gradient.numel():
                self._add(layer, group, taps.rows(layer, gradient))

    def covariances(self) -> dict[str, list[Covariance]]:
        """Return one covariance per group, for the layers in which every group got gradients."""
        result: dict[str, list[Covariance]] = defaultdict(list)
        for name, group in sorted(self._sums, key=lambda key: (key[0], key[1] or 0)):
            result[name] += self._sums.pop((name, group)).result()
            if not all(each.matrix.isfinite().all() for each in result[name]):
                raise NumericalError(
                    f"The gradient at layer {name!r} holds NaN or infinity, so nothing was "
                    "remembered. Check the data, or lower the learning rate if training diverged."
                )
        groups = {layer.name: layer.groups for layer in self._layers}
        return {name: own for name, own in result.items() if len(own) == groups[name]}

    def _signs(self, output: Tensor, mask: Tensor | None) -> Tensor:
        bits = torch.from_numpy(self._random.integers(2, size=output.numel(), dtype=np.int8))
        signs = (2 * bits.to(output.device) - 1).to(output.dtype).view(output.shape)
        if mask is None:
            return signs
        tokens = signs[..., None] if signs.shape == mask.shape else signs
        real = real_rows(mask, tokens)
        return signs if real is None else (tokens * real[..., None]).view(output.shape)

    def _add(self, layer: Layer, group: int | None, rows: Tensor) -> None:
        if (key := (layer.name, group)) not in self._sums:
            is_wide = rows.shape[2] > WIDEST
            self._sums[key] = (
                SketchAccumulator(SKETCH_ROWS, self._random) if is_wide else CovarianceAccumulator()
            )
        for chunk in rows.split(_CHUNK_ROWS, dim=1):
            self._sums[key].add(chunk)


class _Taps(TorchFunctionMode):
    """Notes where in the autograd graph the gradient of each use of a layer arrives."""

    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        self._layers = {id(layer.weight): layer for layer in layers}
        #: Each use's layer, its group or ``None`` for all, and its place in the graph.
        self.edges: list[tuple[Layer, int | None, GradientEdge]] = []
        self._energies: dict[Layer, list[Tensor]] = {}

    def run(self, runner: BatchRunner, batch: Any) -> Any:
        self.edges, self._energies = [], {}
        with ExitStack() as hooks, self:
            for layer in self._layers.values():
                if isinstance(layer, Registered) and layer.weight.requires_grad:
                    hook = partial(self._enter, layer)
                    handle = layer.module.register_forward_pre_hook(hook, with_kwargs=True)
                    hooks.enter_context(handle)
            return runner.output(batch)

    def rows(self, layer: Layer, gradient: Tensor) -> Tensor:
        """Return what arrived at an edge of this layer as rows, ``[groups, n, out]``.

        A registered module hides its product, so its weight's gradient ``δᵀ X`` stands in. Those
        columns have the covariance of ``δ``, with each row weighted by its input's energy.
        """
        if not isinstance(layer, Registered):
            return layer.output_rows(gradient)
        energy = torch.cat(self._energies[layer]).mean()
        return layer.join([gradient]).mT / energy.sqrt().clamp(min=1e-30)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, place = kwargs or {}, 2 if func is torch.addmm else 1
        if func is attention.ATTEND:
            return self._attend(attention.arguments_of(args, kwargs))
        weight = args[place] if len(args) > place else kwargs.get("weight")
        return self._tapped(func(*args, **kwargs), func, weight)

    def _attend(self, arguments: Mapping[str, Any]) -> Any:
        def tap(output: Tensor, weight: Tensor, group: int | None) -> Tensor:
            return self._tapped(output, attention.ATTEND, weight, group)

        output, *rest = attention.with_visible_projections(arguments, tap)
        return tap(output, arguments["out_proj_weight"], None), *rest

    def _tapped(self, output: Any, func: Any, weight: Any, group: int | None = None) -> Any:
        layer = self._layers.get(id(weight))
        if layer is None or func not in layer.operators or not torch.is_grad_enabled():
            return output
        # The edge of a copy stays in the graph even if the model goes on to write to it in place.
        output = (output if output.requires_grad else output.detach().requires_grad_()).clone()
        self.edges.append((layer, group, get_gradient_edge(output)))
        return output

    def _enter(self, layer: Registered, _: nn.Module, args: Any, kwargs: Any) -> None:
        if layer not in self._energies:
            self.edges.append((layer, None, get_gradient_edge(layer.weight)))
        energies = layer.input_of(args, kwargs).detach().float().square().sum(-1).flatten()
        self._energies.setdefault(layer, []).append(energies)
