"""The methods as a paper writes them: dense projectors, and effective weights for each step."""

from typing import Any

import torch
from avalanche.models import MultiTaskModule
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.func import functional_call

from avalanche_sd import Projector
from avalanche_sd.engine.layers import Layer, find_layers
from avalanche_sd.maths.bases import stack
from avalanche_sd.projector import core_of
from avalanche_sd.utils.module_tree import names_by_id, parameters_of


class Textbook(SupervisedTemplate):
    """It leaves out AdNS's distillation, which would only add to its time."""

    def imitate(self, projector: Projector, task: int) -> None:
        state, layers = projector.state_dict(), find_layers(self.model)
        self._names, parameters = names_by_id(self.model), parameters_of(self.model)
        self._projectors: dict[Layer, Tensor] = {}
        self._regions: dict[Layer, list[tuple[Tensor, Tensor]]] = {}
        for name, constraints in core_of(projector).protection.constraints.items():
            layer, identity = layers[name], torch.eye(layers[name].size)
            dense = [c.gain * (identity - c.basis * c.strengths @ c.basis.T) for c in constraints]
            self._projectors[layer] = torch.stack(dense).to(layer.weight)
            for old, offset in state["scalings"].get(task, {}).get(name, {}).items():
                space = stack([m["basis"][:, m["columns"][old]] for m in state["layers"][name]])
                offset = nn.Parameter(offset.to(layer.weight, copy=True))
                self.model.register_parameter(f"offset_{old}_{id(layer)}", offset)
                self._regions.setdefault(layer, []).append((space.to(layer.weight), offset))
        self._anchors = [
            (parameters[name], *(part.to(parameters[name]) for part in anchor.values()))
            for name, anchor in state["anchors"].items()
        ]
        self._held = [
            part
            for name, part in parameters.items()
            if name in set(state["held"]) - state["anchors"].keys()
        ]

    def forward(self) -> Any:
        effective: dict[str, Tensor] = {}
        for layer, region in self._regions.items():
            weight = layer.join(layer.parameters)
            weight = weight + sum(weight @ space @ offset @ space.mT for space, offset in region)
            names = [self._names[id(part)] for part in layer.parameters]
            effective |= dict(zip(names, layer.split(weight, layer.parameters), strict=True))
        if not effective:
            return super().forward()
        tasks = [self.mb_task_id] if isinstance(self.model, MultiTaskModule) else []
        return functional_call(self.model, effective, (self.mb_x, *tasks))

    def criterion(self) -> Tensor:
        terms = (weight * (part - centre) ** 2 for part, weight, centre in self._anchors)
        return sum((100 * term.sum() for term in terms), start=super().criterion())

    @torch.no_grad()
    def optimizer_step(self) -> None:
        for part in self._held:
            part.grad = None
        moving = [layer for layer in self._projectors if layer.weight.grad is not None]
        if isinstance(self.optimizer, torch.optim.SGD):
            for layer in moving:
                gradients = self._projected(layer, [part.grad for part in layer.parameters])
                for part, gradient in zip(layer.parameters, gradients, strict=True):
                    part.grad = gradient
            self.optimizer.step()
            return
        before = {part: part.clone() for layer in moving for part in layer.parameters}
        self.optimizer.step()
        for layer in moving:
            steps = self._projected(layer, [part - before[part] for part in layer.parameters])
            for part, step in zip(layer.parameters, steps, strict=True):
                part.copy_(before[part] + step)

    def _projected(self, layer: Layer, parts: list[Any]) -> list[Tensor]:
        return layer.split(layer.join(parts) @ self._projectors[layer], like=parts)
