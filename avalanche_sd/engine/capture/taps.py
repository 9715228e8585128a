"""Shows the gradient at each layer's output, in a forward and a backward pass of its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from avalanche_sd.engine.layers import Layer, attention
from avalanche_sd.engine.layers.registered import Registered


class Taps(TorchFunctionMode):
    """Calls ``visit`` for each use of one of ``layers``, as the backward pass gets there.

    ``visit`` takes the layer, its group or ``None`` for all, and gradients as ``[groups, n, out]``.
    """

    def __init__(
        self, layers: Iterable[Layer], visit: Callable[[Layer, int | None, Tensor], None]
    ) -> None:
        super().__init__()
        self._layers, self._visit = {id(layer.weight): layer for layer in layers}, visit
        #: It is added to each output. Asking for its gradient thus reaches all of those, even in
        #: frozen layers, without computing the weights' gradients or keeping any.
        self._zero = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        #: For each registered layer that has run, the energies of its input rows.
        self._energies: dict[Layer, list[Tensor]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Prepare the forward pass that runs inside this context."""
        self._energies = {}
        with ExitStack() as hooks, self:
            for layer in self._layers.values():
                if isinstance(layer, Registered) and layer.weight.requires_grad:
                    hook = partial(self._enter, layer)
                    handle = layer.module.register_forward_pre_hook(hook, with_kwargs=True)
                    hooks.enter_context(handle)
            yield

    def backward(self, outputs: list[Tensor], gradients: list[Tensor], again: bool) -> None:
        """Run the backward pass from these gradients at the outputs. No ``.grad`` changes.

        With ``again``, the graph is kept for another such pass.
        """
        inputs = [self._zero, *(layer.weight for layer in self._energies)]
        _, *found = torch.autograd.grad(outputs, inputs, gradients, again, allow_unused=True)
        # A registered module hides its product, so its weight's gradient δᵀ X stands in. Those
        # columns have the covariance of δ, with each row weighted by its input's energy.
        for (layer, energies), gradient in zip(self._energies.items(), found, strict=True):
            if gradient is not None and (energy := torch.cat(energies).mean()) > 0:
                self._visit(layer, None, layer.join([gradient]).mT / energy.sqrt())

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, place = kwargs or {}, 2 if func is torch.addmm else 1
        # Activation checkpointing repeats just this call, and expects it to save the same tensors.
        output = func(*args, **kwargs)
        if func is attention.ATTEND:
            with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                return self._attend(attention.arguments_of(args, kwargs))
        return self._tapped(
            func, output, args[place] if len(args) > place else kwargs.get("weight")
        )

    def _attend(self, arguments: Mapping[str, Any]) -> Any:
        tap = partial(self._tapped, attention.ATTEND)
        output, *rest = attention.with_visible_projections(arguments, tap)
        return tap(output, arguments["out_proj_weight"]), *rest

    def _tapped(self, func: Any, output: Any, weight: Any, group: int | None = None) -> Any:
        layer = self._layers.get(id(weight))
        if layer is None or func not in layer.operators:
            return output
        if (output := output + self._zero).requires_grad and output.numel():
            output.register_hook(partial(self._on_gradient, layer, group))
        return output

    def _on_gradient(self, layer: Layer, group: int | None, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._visit(layer, group, layer.output_rows(gradient))

    def _enter(self, layer: Registered, _: nn.Module, args: Any, kwargs: Any) -> None:
        energies = layer.input_of(args, kwargs).detach().float().square().sum(-1).flatten()
        self._energies.setdefault(layer, []).append(energies)
