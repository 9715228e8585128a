"""Parameters that extensions add to the model for the duration of one task."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_sd.engine.enforcement.optimizers import add_to_group, remove_from_groups
from avalanche_sd.engine.installed import Installed, Scope
from avalanche_sd.engine.layers import Layer
from avalanche_sd.engine.parameter_order import list_last
from avalanche_sd.errors import InputError
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.gradient_sync import GradientAverager
from avalanche_sd.utils.module_tree import names_by_id


class _Added(NamedTuple):
    label: int
    layer: Layer
    attribute: str
    parameter: nn.Parameter
    #: Whether it scales the layer's weight. It then trains only with it, and in every such step.
    with_weight: bool
    max_norm: float | None


class AddedParameters:
    """Registers such parameters on modules, and keeps optimizers and ranks up to date.

    As ordinary parameters of the model, they are covered by whatever saves and restores the best
    epoch, clips gradients or moves the model to a device.
    """

    def __init__(self, installed: Installed) -> None:
        self.installed = installed
        self.entries: list[_Added] = []

    def add(
        self,
        label: int,
        layer: Layer,
        attribute: str,
        value: Tensor,
        *,
        with_weight: bool = False,
        max_norm: float | None = None,
        trains: bool = True,
    ) -> nn.Parameter:
        for entry in self.entries:  # the task has begun before
            if entry.label == label and entry.parameter is layer.module._parameters.get(attribute):
                return entry.parameter
        if hasattr(layer.module, attribute):
            raise InputError(
                f"Layer {layer.name!r} already has an attribute {attribute!r}. Choose another "
                "name for the added parameter, such as one that ends in the task's label."
            )
        parameter = nn.Parameter(value.detach().to(layer.weight, copy=True), trains)
        self.installed.item(label, layer.module._parameters, attribute, parameter)
        self.entries.append(_Added(label, layer, attribute, parameter, with_weight, max_norm))
        return parameter

    def names(self, model: nn.Module) -> set[str]:
        own = {id(entry.parameter) for entry in self.entries}
        return {name for key, name in names_by_id(model).items() if key in own}

    def discard(self, labels: Collection[int]) -> None:
        """Remove all that these tasks have put on the model and the optimizers."""
        self.installed.close(*labels)
        self.entries = [entry for entry in self.entries if entry.label not in labels]

    def settle(self, model: nn.Module, optimizers: Sequence[Optimizer] = ()) -> None:
        """Put the parameters back if they were off, and have the optimizers and ranks see them."""
        if self.installed.resume():
            for entry in self.entries:  # the model may have moved in the meantime
                entry.parameter.data = entry.parameter.data.to(entry.layer.weight)
        self.installed.close(Scope.ADDED_PARAMETERS)
        if not self.entries:
            return
        list_last(self.installed, model, [entry.parameter for entry in self.entries])
        trained = [entry for entry in self.entries if entry.parameter.requires_grad]
        self._join(trained, optimizers)
        if (peers := Peers(model)).count > 1:  # a DDP wrapper that was built earlier ignores them
            parameters, weights = (
                [e.parameter for e in trained],
                [e.layer.weight for e in trained],
            )
            handles = GradientAverager(peers, parameters, triggers=weights).handles
            self.installed.hooks(Scope.ADDED_PARAMETERS, handles, is_copied=False)

    def would_be_lost(self, label: int) -> bool:
        """Return whether this task has parameters that nothing merges when they come off."""
        return any(e.label == label for e in self.entries) and not self.installed.merges(label)

    def were_left_out(self) -> bool:
        """Return whether weights have gradients, but none of the parameters that scale them."""
        scaling = [e for e in self.entries if e.with_weight and e.layer.weight.grad is not None]
        return bool(scaling) and all(entry.parameter.grad is None for entry in scaling)

    def clip_gradients(self, optimizer: Optimizer) -> None:
        """Limit the joint norm of the gradients of this optimizer's that have a ``max_norm``."""
        entries = [each for each in self.entries if each.max_norm is not None]
        groups = optimizer.param_groups if entries else []
        own = {id(each) for group in groups for each in group["params"]}
        parameters = [each.parameter for each in entries if id(each.parameter) in own]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if gradients:
            limit = min(each.max_norm for each in entries if each.max_norm is not None)
            scale = getattr(optimizer, "grad_scale", None)  # see `add_gradient`
            norm = nn.utils.get_total_norm(gradients) / (1 if scale is None else scale)
            torch._foreach_mul_(gradients, (limit / norm).clamp(max=1).reshape(()))

    def _join(self, entries: list[_Added], optimizers: Sequence[Optimizer]) -> None:
        """Put each parameter in the group of its layer's weight, as schedulers allow no new one.

        If no optimizer has that weight, as in a frozen layer, the parameter joins the first group
        of the last optimizer.
        """
        groups = {
            each: {id(part): group for group in each.param_groups for part in group["params"]}
            for each in optimizers
        }
        for entry in entries if groups else ():
            weight, parameter = id(entry.layer.weight), entry.parameter
            homes = [(each, own[weight]) for each, own in groups.items() if weight in own]
            if not homes and not entry.with_weight:
                last = next((o for o in optimizers if id(parameter) in groups[o]), optimizers[-1])
                homes = [(last, last.param_groups[0])]
            for optimizer, group in homes:
                if id(parameter) not in groups[optimizer]:
                    name = f"{entry.layer.name}.{entry.attribute}"
                    add_to_group(optimizer, group, parameter, name)
                leave = partial(remove_from_groups, optimizer, parameter)
                self.installed.undoing(entry.label, leave, is_copied=False)
