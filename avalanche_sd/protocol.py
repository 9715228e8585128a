"""The papers' training protocol for each task, as one plugin.

Avalanche's early stopping restores the best weights only when patience runs out, and can read
another task's metric; its scheduler plugin never stops.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from avalanche_sd.engine.layers.norms import norm_tensors
from avalanche_sd.errors import InputError, NumericalError, remedy, setting
from avalanche_sd.models.heads import head_prefixes
from avalanche_sd.models.vit import PretrainedViT
from avalanche_sd.plugins.clipping import clip_each_step
from avalanche_sd.streams.batches import Batches
from avalanche_sd.streams.conversion import evaluation_examples
from avalanche_sd.streams.examples import Examples
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.eval_mode import evaluating
from avalanche_sd.utils.lr_schedule import Rate, Schedule
from avalanche_sd.utils.module_tree import parameters_of
from avalanche_sd.utils.nested import map_tensors

__all__ = ["TrainingProtocol", "parameter_groups"]

#: Reading the loss synchronises the host with the device, so it is read only every so many steps.
CHECK_EVERY = 50
#: A loss this many times a task's first one has diverged, even though it is finite.
EXPLOSION = 1000


class Score(NamedTuple):
    loss: float
    #: In percent, or NaN if the targets are not class labels.
    accuracy: float


class TrainingProtocol(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Schedules the learning rate, clips, validates, keeps the best weights and stops divergence.

    Each task starts from the optimizer's own learning rates. A rate that is a tensor is changed in
    place.

    Args:
        validation: A stream with one experience for each training experience.
        **settings: ``schedule``: ``"constant"``, ``"cosine"``, ``"plateau"`` (with ``patience``,
            ``decay`` and ``min_lr``) or ``"steps"`` (with ``milestones`` and ``decay``).
            ``keep``: ``"last"`` or ``"best"``. ``later_lr``: the rate of the optimizer's first
            group from the second task on. ``warmup``: the epochs at the start of each task in
            which the rate rises from 0. ``clip``: the largest norm of the gradient.
    """

    #: If an extension trains a task a second time, the schedule starts again.
    restarts_with_each_phase = True

    def __init__(self, validation: Sequence[Any] | None = None, **settings: Any) -> None:
        super().__init__()
        self._schedule = Schedule(**settings)
        self._validation = validation
        if validation is None and self._schedule.needs_validation:
            raise InputError(
                f"{setting('train.schedule', 'plateau')} and {setting('train.keep', 'best')} need "
                "validation data. "
                + remedy(
                    python="Pass validation=benchmark.valid_stream.",
                    command="Give the benchmark a stream named 'valid', or change these keys.",
                )
            )
        self._own_rates: list[float] = []
        self._clipping: RemovableHandle | None = None

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._restore_optimizer(strategy)  # in case the last task ended in an error
        if self._schedule.warmup > strategy.train_epochs > 0:
            raise InputError(
                f"{setting('train.warmup', self._schedule.warmup)} is longer than a task's "
                f"{strategy.train_epochs} epoch(s). Shorten it."
            )
        if self._schedule.later_lr:
            _separate_first_rate(strategy)
        self._own_rates = [float(group["lr"]) for group in strategy.optimizer.param_groups]
        self._rates = list(self._own_rates)
        if self._schedule.later_lr and strategy.clock.train_exp_counter:
            self._rates[0] = self._schedule.later_lr
        self._rate = Rate(self._schedule, max(self._rates))
        self._best_weights: dict[str, Any] | None = None
        self._limit: float | None = None
        #: The sum of the losses since the last check. It is only ever changed in place, so a step
        #: that is replayed from a CUDA graph adds to it too.
        self._recent_loss = torch.zeros((), device=strategy.device)
        self._held_out: Any = None

    def before_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._recent_loss.zero_()
        self._checked_loss, self._checked_steps, self._recent_steps = 0.0, 0, 0
        self._length = len(strategy.dataloader), strategy.train_epochs
        if self._schedule.clip and self._clipping is None:  # by now a projector has attached
            self._clipping = clip_each_step(strategy, self._schedule.clip)
        # If this were done after the last epoch, the flag would stay set and skip the next task.
        if self._rate.is_spent:
            strategy.stop_training()

    def before_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        clock = strategy.clock
        factor = self._rate.factor(
            clock.train_exp_iterations, clock.train_exp_epochs, *self._length
        )
        _set_rates(strategy, [rate * factor for rate in self._rates])

    def after_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        loss = strategy.loss.detach().reshape(())
        if self._limit is None and not self._recent_steps:
            self._first_loss = loss.clone()
        self._recent_loss.add_(loss)
        self._recent_steps += 1
        if self._recent_steps == CHECK_EVERY:
            self._check_loss(strategy)

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if not self._checked_steps + self._recent_steps:
            return
        if self._recent_steps:
            self._check_loss(strategy, is_whole_epoch=True)
        values = {
            "training/loss": self._checked_loss / self._checked_steps,
            "training/lr": float(strategy.optimizer.param_groups[0]["lr"]),
        }
        are_finite = [
            parameter.isfinite().all().to(strategy.device)
            for parameter in strategy.model.parameters()
        ]
        if not torch.stack(are_finite).all():
            raise _divergence(strategy, "the weights are no longer finite")
        if self._validation is not None:
            if self._held_out is None:
                dataset = self._validation[strategy.experience.current_experience].dataset
                self._held_out = _uploaded(dataset, strategy.device)
            score = validate(strategy, self._held_out)
            # All ranks must take the same decisions.
            loss, accuracy = Peers(strategy.model).broadcast(0, tuple(score))
            if not math.isfinite(loss):
                raise _divergence(strategy, f"the validation loss is {loss}")
            values["validation/loss"] = loss
            if not math.isnan(accuracy):
                values["validation/accuracy"] = accuracy
            is_best = self._rate.observe(loss, strategy.clock.train_exp_epochs + 1)
            if is_best and self._schedule.keep == "best":
                self._best_weights = map_tensors(Tensor.clone, strategy.model.state_dict())
        for name, value in values.items():
            point = MetricValue(self, name, value, strategy.clock.train_iterations)
            strategy.evaluator.publish_metric_value(point)

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._best_weights is not None:
            strategy.model.load_state_dict(self._best_weights)
        self._restore_optimizer(strategy)
        self._best_weights, self._held_out = None, None

    def state_dict(self) -> dict[str, Any]:
        """Return all that the present task's epochs have changed, for resuming within it."""
        return {"rate": self._rate.progress, "best": self._best_weights, "limit": self._limit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from ``state_dict()``. The same task must have begun."""
        self._rate.progress = state["rate"]
        self._best_weights, self._limit = state["best"], state["limit"]

    def _restore_optimizer(self, strategy: SupervisedTemplate) -> None:
        _set_rates(strategy, self._own_rates)
        if self._clipping is not None:
            self._clipping.remove()
        self._own_rates, self._clipping = [], None

    def _check_loss(self, strategy: SupervisedTemplate, is_whole_epoch: bool = False) -> None:
        """Add the recent losses to the epoch's, and raise if their mean shows divergence."""
        peers = Peers(strategy.model)
        if self._limit is None:
            self._limit = EXPLOSION * max(1.0, *peers.all_gather(float(self._first_loss)))
        loss, steps = (
            sum(peers.all_gather(float(self._recent_loss))) / peers.count,
            self._recent_steps,
        )
        self._checked_loss += loss
        self._checked_steps += steps
        self._recent_loss.zero_()
        self._recent_steps = 0
        # An epoch's last few steps are too few to be judged alone.
        mean = self._checked_loss / self._checked_steps if is_whole_epoch else loss / steps
        if not math.isfinite(mean) or mean > self._limit:
            raise _divergence(strategy, f"the loss is {mean:.3g}")


def parameter_groups(
    model: nn.Module, *, head_lr: float | None = None, norm_lr: float | None = None
) -> list[dict[str, Any]]:
    """Return an optimizer's groups: the backbone, and any per-task heads and norm layers.

    A learning rate that is not given is the optimizer's own. The heads get no weight decay.
    """
    heads = ("head.",) if isinstance(model, PretrainedViT) else head_prefixes(model)
    norms = norm_tensors(model)
    groups: dict[str, dict[str, Any]] = {
        "backbone": {"params": []},
        "heads": {"params": [], "weight_decay": 0.0} | ({"lr": head_lr} if head_lr else {}),
        "norms": {"params": []} | ({"lr": norm_lr} if norm_lr else {}),
    }
    for name, parameter in parameters_of(model).items():
        kind = "heads" if name.startswith(heads) else "norms" if name in norms else "backbone"
        groups[kind]["params"].append(parameter)
    return [group for group in groups.values() if group["params"]]


def _set_rates(strategy: SupervisedTemplate, rates: list[float]) -> None:
    for group, rate in zip(strategy.optimizer.param_groups, rates, strict=False):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)  # a step that was captured or compiled reads this very tensor
        else:
            group["lr"] = rate


def _separate_first_rate(strategy: SupervisedTemplate) -> None:
    """Let the first group's rate change alone. Groups share the optimizer's default tensor."""
    first, *others = strategy.optimizer.param_groups
    for group in others:
        if isinstance(group["lr"], Tensor) and group["lr"] is first["lr"]:
            group["lr"] = group["lr"].clone()


def _divergence(strategy: SupervisedTemplate, symptom: str) -> NumericalError:
    clock = strategy.clock
    return NumericalError(
        f"Training diverged in epoch {clock.train_exp_epochs + 1} of task "
        f"{clock.train_exp_counter + 1}: {symptom}. Lower the learning rate."
    )


def validate(strategy: SupervisedTemplate, dataset: Any) -> Score:
    """Evaluate without callbacks, since ``strategy.eval`` would disturb the user's test metrics."""
    batches: Iterable[Any]
    dataset = _uploaded(dataset, strategy.device)
    if isinstance(dataset, Examples):
        batches = Batches(dataset, strategy.eval_mb_size)
    else:
        order = _mixed_order(len(dataset)).tolist()
        batches = DataLoader(
            dataset.eval(), strategy.eval_mb_size, sampler=order, collate_fn=dataset.collate_fn
        )
    training_state = strategy.mbatch, strategy.mb_output
    loss = hits = torch.zeros((), device=strategy.device)
    with evaluating(strategy.model):
        for strategy.mbatch in batches:
            strategy._unpack_minibatch()
            strategy.mb_output = strategy.forward()
            loss = loss + strategy.criterion() * len(strategy.mb_y)
            hits = hits + _hits(strategy.mb_output, strategy.mb_y)
    strategy.mbatch, strategy.mb_output = training_state
    return Score(float(loss) / len(dataset), 100 * float(hits) / len(dataset))


def _uploaded(dataset: Any, device: torch.device) -> Any:
    """Return validation data as mixed ``Examples`` on the device, or else as it is."""
    examples = None if isinstance(dataset, Examples) else evaluation_examples(dataset)
    if examples is None:
        return dataset
    if getattr(dataset, "examples", None) is None:
        order = _mixed_order(len(examples))
        examples = replace(examples, pixels=examples.pixels[order], labels=examples.labels[order])
    return examples.to(device)


def _mixed_order(count: int) -> Tensor:
    """Return a fixed shuffle. Avalanche sorts by class, which ruins batch statistics."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")


def _hits(output: Any, targets: Tensor) -> Tensor | float:
    """Return the number of right predictions, or NaN if this is no classification."""
    has_classes = isinstance(output, Tensor) and output.ndim == 2 and output.shape[1] > 1
    if not has_classes or targets.is_floating_point() or targets.shape != output.shape[:1]:
        return math.nan
    return (output.argmax(1) == targets).sum()
