"""Reads and writes the parameters of the module that turns features into logits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.errors import InputError
from avalanche_sd.maths.class_statistics import LinearClassifier

#: The logit of a class without statistics. The best of the others is never below 0. A far lower one
#: would keep a later fine-tuning from learning that class.
UNSEEN = -10.0


class Head:
    """A view of a linear or cosine head, with a row for each class.

    The rows may be spread over several matrices, as in Avalanche's growing cosine head. Scalar
    parameters, such as a temperature, are left alone.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = module
        named = list(getattr(module, "base_layer", module).named_parameters())
        matrices = [each for _, each in named if each.ndim == 2]
        biases = [each for name, each in named if name.endswith("bias")]
        others = [each for name, each in named if each.ndim != 2 and not name.endswith("bias")]
        self._parts = [matrices, biases] if biases else [matrices]
        self.has_bias, self.rows = bool(biases), sum(map(len, matrices))
        #: The label of each row.
        self.labels: Sequence[int] = getattr(module, "class_order", range(self.rows))
        #: Whether these are all the parameters that tell the classes apart.
        self.is_plain = (
            len({each.shape[1] for each in matrices}) == 1
            and sum(map(len, biases)) in (0, self.rows)
            and all(each.numel() == 1 for each in others)
        )

    @property
    def parameters(self) -> list[Tensor]:
        return [each for part in self._parts for each in part]

    @torch.no_grad()
    def read(self, earlier: Sequence[Tensor] = ()) -> list[Tensor]:
        """Return the weight and any bias. An ``earlier`` result takes the place of its rows."""
        now = [torch.cat(part).cpu() for part in self._parts]
        pairs = zip(earlier, now, strict=False)
        return [torch.cat([old, new[len(old) :]]) for old, new in pairs] or now

    @torch.no_grad()
    def write(self, values: Sequence[Tensor]) -> None:
        """Set the rows to what ``read`` returned, even if the head has grown or shrunk since."""
        for part, rows in zip(self._parts, self.read(values), strict=True):
            for parameter, own in zip(
                part, rows[: self.rows].split([*map(len, part)]), strict=True
            ):
                parameter.copy_(own)
        torch.clear_autocast_cache()

    @torch.no_grad()
    def predict_by(self, classifier: LinearClassifier, norm: float = math.inf) -> None:
        """Make the head rank the classes as this classifier does, with a weight up to this norm."""
        weight, bias = classifier.as_layer()
        if (own := float(weight.norm())) > norm:
            weight, bias = weight * (norm / own), bias * (norm / own)
        places, labels = {label: row for row, label in enumerate(self.labels)}, classifier.labels
        if missing := sorted(set(labels.tolist()) - places.keys()):
            raise InputError(
                f"The head has no output for the class {missing[0]}. Pass a model like the one "
                "that was trained, with its head grown as far."
            )
        rows = [places[label] for label in labels.tolist()]
        values = [weight.new_zeros(self.rows, weight.shape[1]), bias.new_full([self.rows], UNSEEN)]
        values[0][rows], values[1][rows] = weight, bias - bias.mean()
        if self.has_bias:  # the scores then add up to zero
            values[0][rows] -= weight.mean(0)
        module = self._module
        for name in getattr(module, "active_adapters", ()):  # what LoRA adds to the weight
            if name in module.lora_A and name not in module.merged_adapters:
                values[0] -= module.get_delta_weight(name).cpu()
        self.write(values[: len(self._parts)])
