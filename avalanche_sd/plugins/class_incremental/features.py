"""Records the features that reach a model's head."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_sd.engine.batches.runner import targets_of
from avalanche_sd.engine.batches.sampling import sample
from avalanche_sd.errors import InputError, NumericalError, remedy, setting, suggest
from avalanche_sd.plugins.class_incremental.criteria import opt_out
from avalanche_sd.plugins.strategy_access import StrategyRunner, indexed
from avalanche_sd.utils.eval_mode import evaluating
from avalanche_sd.utils.module_tree import modules_of

#: Features are handed on in chunks of about this many examples, which bounds their memory.
CHUNK = 4096


class _Call(NamedTuple):
    name: str
    features: Any
    logits: Any


def head_remedy() -> str:
    key = remedy(python="ClassIncrementalPlugin(head=...)", command="classifier.head")
    return f"Name the module that turns features into logits with {key}, or {opt_out()}."


def head_named(model: nn.Module, name: str) -> nn.Module:
    modules = modules_of(model)
    if name not in modules:
        key = setting("classifier.head")
        raise InputError(f"{key}: the model has no module named {name!r}. {suggest(name, modules)}")
    return modules[name]


def labelled_features(
    strategy: SupervisedTemplate, datasets: list[Any], name: str
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield chunks of features and labels on the CPU, without augmentation and in a fixed order."""
    head = {name: head_named(strategy.model, name)}
    features: list[Tensor] = []
    labels: list[Tensor] = []

    def chunk() -> tuple[Tensor, Tensor]:
        joined = torch.cat(features).cpu(), torch.cat(labels).cpu().long()
        if not joined[0].isfinite().all():
            raise NumericalError(
                "The features hold NaN or infinity, so the classes have no statistics. Check the "
                "data, or lower the learning rate if training diverged."
            )
        features.clear()
        labels.clear()
        return joined

    count = 0
    for batch in batches_of(strategy, datasets):
        (calls, _), targets = run(strategy, batch, head), targets_of(batch)
        if not calls or len(calls[-1].features) != len(targets):
            raise InputError(
                f"Not every example passes through {name!r}, but a classifier without task labels "
                f"needs one head for all tasks. {head_remedy()}"
            )
        features.append(calls[-1].features)
        labels.append(targets)
        if (count := count + len(targets)) >= CHUNK:
            yield chunk()
            count = 0
    if features:
        yield chunk()


def batches_of(
    strategy: SupervisedTemplate, datasets: list[Any], count: int | None = None
) -> Iterator[Any]:
    """Yield batches of mixed classes, and leave the global generator as it was."""
    examples = indexed(strategy, datasets)
    examples = replace(examples, batch_size=max(2, examples.batch_size))  # for BatchNorm
    batches = sample(examples, count, np.random.default_rng(0))
    while True:
        with torch.random.fork_rng(devices=[]):  # a transform may draw random numbers
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


def run(
    strategy: SupervisedTemplate,
    batch: Any,
    modules: Mapping[str, nn.Module],
    differentiable: bool = False,
) -> tuple[list[_Call], Any]:
    """Evaluate one batch. Return the calls of these modules as they end, and the model's output."""
    calls = []

    def record(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        # A view would keep all tokens of a transformer alive, and the model may write to it later.
        values = next(iter((*args, *kwargs.values())), None), output
        calls.append(_Call(name, *(x.clone() if isinstance(x, Tensor) else x for x in values)))

    with ExitStack() as stack:
        stack.enter_context(evaluating(strategy.model))
        stack.enter_context(torch.set_grad_enabled(differentiable))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in modules.items():
            hook = module.register_forward_hook(partial(record, name), with_kwargs=True)
            stack.enter_context(hook)
        return calls, StrategyRunner(strategy, strategy.forward).forward(batch)
