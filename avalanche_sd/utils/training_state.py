"""Saves and restores optimizer and random number generator state, as tensors and plain data."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_sd.utils.module_tree import names_by_id

#: An optimizer's options that choose its kernels. They belong to a machine, and are not restored.
SPEED_ONLY = ("foreach", "fused", "capturable")


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    """Return the optimizer's state, keyed by parameter name.

    ``state_dict`` keys it by position, which depends on when the model's heads were added.
    """
    stored, names = optimizer.state_dict(), names_in(optimizer, model)
    return {
        "state": {names[index]: state for index, state in stored["state"].items()},
        "groups": [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in stored["param_groups"]
        ],
    }


def restore_optimizer(optimizer: Optimizer, model: nn.Module, stored: dict[str, Any]) -> None:
    """Load the state that ``optimizer_state`` returned."""
    indices = {name: index for index, name in enumerate(names_in(optimizer, model))}
    groups = zip(optimizer.state_dict()["param_groups"], stored["groups"], strict=True)
    rates = [group["lr"] for group in optimizer.param_groups]
    optimizer.load_state_dict(
        {
            "state": {indices[name]: state for name, state in stored["state"].items()},
            "param_groups": [
                group | {key: value for key, value in saved.items() if key not in SPEED_ONLY}
                for group, saved in groups
            ],
        }
    )
    filled: dict[int, float] = {}
    for group, own in zip(optimizer.param_groups, rates, strict=True):
        rate = group["lr"] = float(group["lr"])
        if isinstance(
            own, Tensor
        ):  # a captured step reads this very tensor, which groups may share
            group["lr"] = (own if filled.setdefault(id(own), rate) == rate else own.clone()).fill_(
                rate
            )


def generator_states(device: torch.device) -> dict[str, Tensor]:
    """Return the states of torch's random number generators for the CPU and for ``device``."""
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def restore_generators(states: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def names_in(optimizer: Optimizer, model: nn.Module) -> list[str]:
    names = names_by_id(model)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [names.get(id(parameter), str(index)) for index, parameter in enumerate(parameters)]
