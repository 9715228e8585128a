"""Finds a model's head, and tests that writing a classifier into it makes the model predict so."""

from collections.abc import Iterable
from typing import Any

import torch
from avalanche.models import IncrementalClassifier
from avalanche.models.cosine_layer import CosineIncrementalClassifier, SplitCosineLinear
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_sd.engine.batches.runner import logits_of, targets_of
from avalanche_sd.errors import InputError
from avalanche_sd.maths.class_statistics import LinearClassifier
from avalanche_sd.maths.precision import exact_products
from avalanche_sd.plugins.class_incremental.criteria import opt_out
from avalanche_sd.plugins.class_incremental.features import batches_of, head_named, head_remedy, run
from avalanche_sd.plugins.class_incremental.head import Head
from avalanche_sd.utils.module_tree import modules_of

#: Each counts as one layer, as an adapter does, since its call ends after those inside it.
_WHOLE_HEADS = IncrementalClassifier, CosineIncrementalClassifier, SplitCosineLinear


def find_head(
    strategy: SupervisedTemplate, dataset: Any, classes: Iterable[int], name: str | None
) -> str:
    """Return the name of the last linear layer that runs, or check the head that ``name`` names."""
    model, columns = strategy.model, sorted(classes)
    candidates = {name: head_named(model, name)} if name is not None else _linear_layers(model)
    batch = next(batches_of(strategy, [dataset], count=2))
    targets = targets_of(batch)
    if not isinstance(targets, Tensor) or targets.ndim != 1 or targets.is_floating_point():
        raise InputError(
            "ClassIncrementalPlugin needs one class label for each example, as a batch's second "
            f"item. Return whole numbers there, or {opt_out()}."
        )
    calls, output = run(strategy, batch, candidates)
    if not calls or not all(isinstance(x, Tensor) and x.ndim == 2 for x in calls[-1][1:]):
        raise InputError(f"The model has no head that takes one vector an example. {head_remedy()}")
    # PEFT's wrapper around a saved module goes when adapters are unloaded, and the module stays.
    is_saved = len(calls) > 1 and calls[-2].name.startswith(f"{calls[-1].name}.modules_to_save.")
    name, features, own = calls[-2 if is_saved else -1]
    module, logits = candidates[name], logits_of(output)
    check_width(min(own.shape[1], logits.shape[-1]), columns)
    head = Head(module)
    uses = [each for _, each in model.named_parameters(remove_duplicate=False)]
    if not (
        head.is_plain
        and head.parameters[0].shape[1] == features.shape[1]
        and max(head.labels) + 1 == own.shape[1]
        and all(sum(each is part for each in uses) == 1 for part in head.parameters)
    ):
        raise InputError(
            f"{name!r} cannot hold the classifier, which needs one linear or cosine layer whose "
            f"weight has no other use. {head_remedy()}"
        )
    if logits.shape != own.shape or not (
        _decides_alone(strategy, batch, module, columns)
        and _keeps_order(strategy, batch, module, columns, features)
    ):
        raise InputError(
            f"The model does not predict by the output of {name!r} alone, as a linear or cosine "
            f"layer in the order of the labels. {head_remedy()}"
        )
    return name


def check_width(outputs: int, classes: Iterable[int]) -> None:
    if outputs <= (label := max(classes)):
        raise InputError(
            f"The head has {outputs} outputs, but the data has the label {label}. Widen it, or use "
            "Avalanche's IncrementalClassifier."
        )


def _decides_alone(
    strategy: SupervisedTemplate, batch: Any, head: nn.Module, columns: list[int]
) -> bool:
    """Return whether a tie in the head is one in the model, which no other parameter can break.

    A temperature or a softmax may follow the head. The gradient finds a second head that is zero.
    """
    with head.register_forward_hook(lambda _, __, logits: torch.ones_like(logits)):
        logits = logits_of(run(strategy, batch, {}, differentiable=True)[1]).cpu()[:, columns]
    gaps = (logits - logits[:, :1])[:, -1]
    trained = [each for each in strategy.model.parameters() if each.requires_grad]
    is_traced = gaps.requires_grad and trained
    gradients = torch.autograd.grad(gaps.sum(), trained, allow_unused=True) if is_traced else ()
    is_moved = any(each is not None and bool(each.abs().max() > 1e-4) for each in gradients)
    return not is_moved and bool((logits == logits[:, :1]).all())


def _keeps_order(
    strategy: SupervisedTemplate, batch: Any, module: nn.Module, columns: list[int], x: Tensor
) -> bool:
    """Return whether the model ranks the classes as a classifier that is put into its head does."""
    head, x = Head(module), x.cpu().double()
    # The rows turn towards the first example, so its scores rise with the label in any form.
    along = nn.functional.normalize(x[0], dim=0)
    across = x.new_zeros(len(along)).index_fill(0, along.abs().argmin(), 1)
    across = nn.functional.normalize(across - along * (across @ along), dim=0)
    labels = torch.tensor(list(head.labels), device="cpu")
    angles = (1.4 - 1.2 * labels / (labels.max() + 1)).double()
    if not x[0].any():  # no weight could show
        return True
    weight = (along.outer(angles.cos()) + across.outer(angles.sin())) / x[0].norm()
    before = head.read()
    try:
        # A bias must count as much as the weight. Each in turn narrowly outweighs the other.
        for a, b in ((10, -9), (-9, 10)) if head.has_bias else ((1, 0),):
            head.predict_by(LinearClassifier(labels, 0 * along, a * weight, b * angles.cos()))
            with exact_products(head.parameters[0].device):
                logits = logits_of(run(strategy, batch, {})[1]).cpu()
            if (logits[0, columns].diff() < 0).any():
                return False
    finally:
        head.write(before)
    return True


def _linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in modules_of(model).items()
        if isinstance(module, _WHOLE_HEADS)
        or getattr(getattr(module, "weight", None), "ndim", 0) == 2
    }
