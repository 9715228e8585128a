"""The null-space methods' EWC penalty on the scales and shifts of normalisation layers."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from avalanche_sd.engine.batches.runner import logits_of
from avalanche_sd.engine.checks import in_float64
from avalanche_sd.engine.contexts import Context, Step, Task
from avalanche_sd.engine.extension import Extension
from avalanche_sd.engine.fisher import Fisher
from avalanche_sd.engine.layers.norms import norm_tensors
from avalanche_sd.engine.selection import excluded_names
from avalanche_sd.engine.state import damaged
from avalanche_sd.errors import InputError, setting
from avalanche_sd.maths.tensors import to_cpu_float64, upload
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.module_tree import modules_of, parameters_of, tensors_of
from avalanche_sd.utils.settings import NonNegative

_ENTRIES = "importance", "centre"


class NormEWC(Extension):
    """Adds ``weight * Σ importance (θ - centre)²`` to the loss.

    Each task contributes ``F (θ - θ_task)²``, with ``F`` estimated from the model's most likely
    classes, as the authors of Adam-NSCL do. Up to a constant, the sum over tasks is one such term,
    so only one ``importance`` and one ``centre`` are stored for each parameter.
    """

    weight: NonNegative

    state_key: ClassVar[str] = "anchors"
    resumes_within_a_task: ClassVar[bool] = True

    def needs_calls(self, context: Context) -> bool:
        return False

    def penalty(self, step: Step) -> Tensor | None:
        if not step.stored:
            return None
        if "parameters" not in step.cache:
            modules, places = modules_of(step.model), (name.rpartition(".") for name in step.stored)
            step.cache["parameters"] = [(modules[owner], key) for owner, _, key in places]
        values = torch.cat(
            [getattr(module, key).flatten() for module, key in step.cache["parameters"]]
        )
        key = values.device, values.dtype
        if key not in step.cache:
            anchors = step.stored.values()
            flat = (torch.cat([each[entry].flatten() for each in anchors]) for entry in _ENTRIES)
            step.cache[key] = [upload(each.to(values.dtype), values.device) for each in flat]
        importance, centre = step.cache[key]
        return self.weight * (importance * (values - centre).square()).sum()

    def watch_outputs(self, task: Task) -> Callable[[Any], None] | None:
        excluded = excluded_names(task.model, task.method)
        parameters = {
            name: tensor
            for name, tensor in norm_tensors(task.model).items()
            if self.weight and not task.method.hold_norms
            if tensor.requires_grad and name not in excluded
        }
        task.scratch["fisher"] = fisher = Fisher(parameters)

        def observe(output: Any) -> None:
            if not logits_of(output).requires_grad:
                raise InputError(
                    "The penalty on norm layers needs an output with gradients. Return the logits "
                    "without no_grad, detach or inference_mode, or set "
                    f"{setting('method.norm_penalty', 0)}."
                )
            fisher.observe(output)

        return observe if parameters else None

    def remember(self, task: Task) -> dict[str, dict[str, Tensor]]:
        anchors, parameters = in_float64(task.stored), parameters_of(task.model)
        for name, importance in task.scratch["fisher"].mean(Peers(task.model)).items():
            centre = to_cpu_float64(parameters[name])
            if name in anchors:
                before = anchors[name]
                importance = importance + before["importance"]
                share = (before["importance"] / importance).nan_to_num()
                centre = centre.lerp(before["centre"], share)
            anchors[name] = {"importance": importance, "centre": centre}
        return anchors

    def check_state(self, context: Context) -> None:
        tensors = tensors_of(context.model)
        for name, anchor in context.stored.items():
            if anchor["importance"].shape != anchor["centre"].shape:
                raise damaged()
            if name not in tensors or tensors[name].shape != anchor["centre"].shape:
                now = f"has shape {list(tensors[name].shape)}" if name in tensors else "is missing"
                raise InputError(
                    f"{name!r} {now}, but the projector remembers it with "
                    f"{list(anchor['centre'].shape)}. Use the architecture that it remembered."
                )

    def report(self, context: Context) -> dict[str, Any]:
        return {"treatments": dict.fromkeys(context.stored, "penalised")}
