"""Parameters that extensions add to the model for the duration of one task."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.enforcement.optimizers import restart_lbfgs, start_momentum
from avalanche_sd.engine.layers import Layer
from avalanche_sd.engine.parameter_order import list_last
from avalanche_sd.errors import InputError
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.gradient_sync import GradientAverager
from avalanche_sd.utils.module_tree import names_by_id, unwrapped


class _Added(NamedTuple):
    label: int
    layer: Layer
    attribute: str
    #: Whether it stays untrained if no optimizer has the layer's weight.
    only_with_weight: bool
    max_norm: float | None

    @property
    def parameter(self) -> nn.Parameter:
        return getattr(self.layer.module, self.attribute)


class AddedParameters:
    """Registers such parameters on modules, and keeps optimizers and ranks up to date.

    As ordinary parameters of the model, they are covered by whatever saves and restores the best
    epoch, clips gradients or moves the model to a device.
    """

    def __init__(self) -> None:
        self._entries: list[_Added] = []
        self._averager: GradientAverager | None = None
        #: By task label, the hooks through which the model uses the parameters.
        self._hooks: dict[int, list[RemovableHandle]] = {}

    def add(
        self,
        label: int,
        layer: Layer,
        attribute: str,
        value: Tensor,
        only_with_weight: bool = False,
        max_norm: float | None = None,
    ) -> nn.Parameter:
        for entry in self._entries:  # the task has begun before
            if (entry.label, entry.layer.module, entry.attribute) == (
                label,
                layer.module,
                attribute,
            ):
                return entry.parameter
        if hasattr(layer.module, attribute):
            raise InputError(
                f"Layer {layer.name!r} already has an attribute {attribute!r}. Choose another "
                "name for the added parameter, such as one that ends in the task's label."
            )
        parameter = nn.Parameter(value.detach().to(layer.weight, copy=True))
        layer.module.register_parameter(attribute, parameter)
        self._entries.append(_Added(label, layer, attribute, only_with_weight, max_norm))
        return parameter

    def keep_hooks(self, label: int, handles: Iterable[RemovableHandle]) -> None:
        if label not in self._hooks:
            torch.compiler.reset()  # an already compiled graph would skip the new hooks
        self._hooks.setdefault(label, []).extend(handles)

    def names(self, model: nn.Module) -> set[str]:
        own = {id(entry.parameter) for entry in self._entries}
        return {name for key, name in names_by_id(model).items() if key in own}

    def join(self, optimizers: Sequence[Optimizer]) -> None:
        """Put each parameter in the group of its layer's weight, as schedulers allow no new one.

        If no optimizer has that weight, as in a frozen layer, the parameter joins the first group
        of the last optimizer.
        """
        groups = {
            optimizer: {
                id(each): group for group in optimizer.param_groups for each in group["params"]
            }
            for optimizer in (optimizers if self._entries else ())
        }
        for entry in self._entries if groups else ():
            weight = id(entry.layer.weight)
            homes = [(each, own[weight]) for each, own in groups.items() if weight in own]
            if not homes and not entry.only_with_weight:
                homes = [(optimizers[-1], optimizers[-1].param_groups[0])]
            for optimizer, group in homes:
                if id(entry.parameter) not in groups[optimizer]:
                    restart_lbfgs(optimizer)
                    start_momentum(optimizer, group, entry.parameter)
                    group["params"].append(entry.parameter)
                    if "param_names" in group:
                        group["param_names"].append(f"{entry.layer.name}.{entry.attribute}")

    def clip_gradients(self, optimizer: Optimizer) -> None:
        """Limit the joint norm of the gradients of this optimizer's that have a ``max_norm``."""
        entries = [each for each in self._entries if each.max_norm is not None]
        groups = optimizer.param_groups if entries else []
        own = {id(each) for group in groups for each in group["params"]}
        parameters = [each.parameter for each in entries if id(each.parameter) in own]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if gradients:
            limit = min(each.max_norm for each in entries if each.max_norm is not None)
            scale = getattr(optimizer, "grad_scale", None)  # see `add_gradient`
            norm = nn.utils.get_total_norm(gradients) / (1 if scale is None else scale)
            torch._foreach_mul_(gradients, (limit / norm).clamp(max=1).reshape(()))

    def leave(self, optimizer: Optimizer, labels: Collection[int] | None = None) -> None:
        """Remove the parameters of these tasks, or of all tasks, from the optimizer."""
        own = {
            id(each.parameter) for each in self._entries if labels is None or each.label in labels
        }
        for group in optimizer.param_groups:
            for index in reversed(range(len(group["params"]))):
                if id(group["params"][index]) in own:
                    restart_lbfgs(optimizer)
                    optimizer.state.pop(group["params"].pop(index), None)
                    del group.get("param_names", [])[index : index + 1]

    def remove(self, labels: Collection[int], optimizers: Iterable[Optimizer]) -> None:
        """Remove the parameters of these tasks from the optimizers and the model."""
        for optimizer in optimizers:
            self.leave(optimizer, labels)
        for label in self._hooks.keys() & labels:
            for handle in self._hooks.pop(label):
                handle.remove()
            torch.compiler.reset()
        for entry in self._entries:
            if entry.label in labels:
                delattr(entry.layer.module, entry.attribute)
        self._entries = [entry for entry in self._entries if entry.label not in labels]

    def remove_from_copy(self, copy: nn.Module, memo: dict[int, Any]) -> None:
        """Delete the parameters from a copy of the model, given its ``deepcopy``'s ``memo``."""
        for entry in self._entries:
            delattr(memo[id(entry.layer.module)], entry.attribute)
        list_last(copy, [])

    def settle(self, model: nn.Module) -> None:
        """Bring the model up to date, after parameters have been added or removed."""
        for module in {model, unwrapped(model)}:
            list_last(module, [entry.parameter for entry in self._entries])
        self._synchronise_gradients(model)

    def _synchronise_gradients(self, model: nn.Module) -> None:
        """Average their gradients over the ranks, which a DDP wrapper built earlier would not."""
        if self._averager is not None:
            self._averager.remove()
        self._averager, peers = None, Peers(model)
        if peers.count > 1 and self._entries:
            parameters = [entry.parameter for entry in self._entries]
            weights = [entry.layer.weight for entry in self._entries]
            self._averager = GradientAverager(peers, parameters, triggers=weights)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_averager": None}
