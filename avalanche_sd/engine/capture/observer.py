"""Detects how a model uses its parameters and buffers in a forward pass.

It intercepts torch functions, since module hooks would miss a weight that is used outside its
module's ``forward``.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from avalanche_sd.engine.layers import Layer, attention
from avalanche_sd.engine.layers.registered import Registered
from avalanche_sd.maths.precision import without_tf32
from avalanche_sd.utils.module_tree import modules_of, names_by_id
from avalanche_sd.utils.nested import tensors_in

# Functions that read only the shape, dtype or device of some arguments, which is not a use of their
# values. The first set does so for all arguments but the first, and the second for the first.
_BORROW_FROM_REST = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_BORROW_FROM_FIRST = {
    *(f"{fill}_like" for fill in ("zeros", "ones", "empty", "full")),
    *(f"new_{fill}" for fill in ("zeros", "ones", "empty", "full", "tensor")),
}
# These may return their argument itself. That is not a use, and later uses are still detected.
_CASTS = {"to", "type", "type_as", "float", "double", "contiguous", "requires_grad_"}
# Functions that read a tensor's values although they return no tensor.
_READERS = {"__setitem__", "item", "tolist", "numpy", "data_ptr"} | {
    f"__{kind}__" for kind in ("array", "bool", "float", "index", "int")
}
# The functions for which cuDNN uses TF32 by default.
_CUDNN = re.compile("conv|lstm|gru|rnn")


class Use(NamedTuple):
    """One application of a layer's weight to an input, reported before it is computed."""

    layer: Layer
    input: Tensor
    bias: Tensor | None
    #: The group that receives this input, or ``None`` if it is for all groups.
    group: int | None = None
    #: The operator's arguments after the bias, such as a convolution's stride.
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = MappingProxyType({})


class Observer(TorchFunctionMode):
    """Calls ``visit`` for each use of one of ``layers``, and records all other uses of tensors.

    ``visit`` returns the input that the layer is then applied to, so it can replace that input.
    """

    def __init__(
        self, model: nn.Module, layers: Iterable[Layer], visit: Callable[[Use], Tensor]
    ) -> None:
        super().__init__()
        self._model, self._visit = model, visit
        self._layers = {id(layer.weight): layer for layer in layers}
        self._names = names_by_id(model)
        #: By id, the parameters of registered layers whose modules are running. Their uses during
        #: that call are expected, and are not added to ``others``.
        self._excused: Counter[int] = Counter()
        #: Names of the parameters and buffers used other than as a layer's weight or bias.
        self.others: set[str] = set()
        #: Names of the modules that were called and have parameters of their own.
        self.called: set[str] = set()
        #: By layer, the names of the modules that applied its weight outside its known callers.
        self.callers: dict[str, set[str]] = defaultdict(set)
        self._running: list[tuple[str, nn.Module]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Observe the forward passes that run inside this context."""
        with ExitStack() as hooks:
            for name, module in modules_of(self._model).items():
                if module._parameters or module._modules:
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._ran, name)))
                    hooks.enter_context(module.register_forward_hook(self._done, always_call=True))
            for layer in self._layers.values():
                if isinstance(layer, Registered):
                    module = layer.module
                    enter, leave = partial(self._enter, layer), partial(self._leave, layer)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave, prepend=True))
            with self:
                yield

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with without_tf32() if _CUDNN.match(getattr(func, "__name__", "")) else nullcontext():
            return self._observe(func, args, kwargs or {})

    def _observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is attention.ATTEND:
            return self._attend(attention.arguments_of(args, kwargs))
        if func is torch.addmm:
            if len(args) == 3 and not kwargs and (layer := self._layer(func, args[2])):
                return func(args[0], self._use(Use(layer, args[1], args[0])), args[2])
        elif layer := self._layer(func, args[1] if len(args) > 1 else kwargs.get("weight")):
            return self._apply(func, layer, *args, **kwargs)

        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if name in _BORROW_FROM_FIRST:
            self._note([args[1:], kwargs])
        elif name in _CASTS and args and result is args[0]:
            pass
        elif name in _READERS or next(tensors_in(result), None) is not None:
            self._note(args[:1] if name in _BORROW_FROM_REST else (args, kwargs))
        return result

    def _layer(self, func: Any, weight: Any) -> Layer | None:
        layer = self._layers.get(id(weight))
        return layer if layer is not None and func in layer.operators else None

    def _apply(
        self,
        func: Any,
        layer: Layer,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        input = self._use(Use(layer, input, bias, None, args, kwargs))
        return func(input, weight, bias, *args, **kwargs)

    def _attend(self, arguments: dict[str, Any]) -> Any:
        """Report the input of each projection in a multi-head attention call, then run it."""
        unexplained = set(arguments)
        for input, weight, group in attention.projections_in(arguments):
            if layer := self._layer(attention.ATTEND, arguments[weight]):
                tokens = attention.swap_batch_axis(arguments[input])
                seen = self._use(Use(layer, tokens, arguments["in_proj_bias"], group))
                if seen is not tokens:
                    arguments[input] = attention.swap_batch_axis(seen)
                unexplained -= {weight, "in_proj_bias"}
        if layer := self._layer(attention.ATTEND, arguments["out_proj_weight"]):
            context = attention.swap_batch_axis(attention.context_of(arguments))
            self._use(Use(layer, context, arguments["out_proj_bias"]))
            unexplained -= {"out_proj_weight", "out_proj_bias"}
        self._note([arguments[name] for name in unexplained])
        return attention.ATTEND(**arguments)

    def _enter(
        self, layer: Registered, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        input = layer.input_of(args, kwargs)
        seen = self._use(Use(layer, input, layer.bias))
        self._excused.update(map(id, layer.parameters))
        return tuple(seen if arg is input else arg for arg in args), {
            key: seen if value is input else value for key, value in kwargs.items()
        }

    def _leave(self, layer: Registered, *_: Any) -> None:
        self._excused.subtract(map(id, layer.parameters))

    def _ran(self, name: str, module: nn.Module, *_: Any) -> None:
        self._running.append((name, module))
        if module._parameters:
            self.called.add(name)

    def _done(self, module: nn.Module, *_: Any) -> None:
        if self._running and self._running[-1][1] is module:
            self._running.pop()

    def _use(self, use: Use) -> Tensor:
        self._note([use.input] if use.bias is use.layer.bias else [use.input, use.bias])
        if self._running and not any(each in use.layer.callers for _, each in self._running):
            self.callers[use.layer.name].add(self._running[-1][0])
        return self._visit(use)

    def _note(self, arguments: Any) -> None:
        """Add the model's parameters and buffers among ``arguments`` to ``others``."""
        keys = map(id, tensors_in(arguments))
        self.others.update(
            self._names[key] for key in keys if key in self._names and not self._excused[key]
        )
