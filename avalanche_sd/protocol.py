"""The papers' training protocol for each task, as one plugin.

Avalanche's early stopping restores the best weights only when patience runs out, and can read
another task's metric; its scheduler plugin never stops.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.utils.data import DataLoader

from avalanche_sd.engine.layers.norms import norm_tensors
from avalanche_sd.errors import InputError, NumericalError
from avalanche_sd.models.heads import head_prefixes
from avalanche_sd.streams.batches import Batches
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
    """Schedules the learning rate, validates, restores the best weights and stops on divergence.

    Each task starts from the optimizer's own learning rates.

    Args:
        validation: A stream with one experience for each training experience.
        **settings: ``schedule``: ``"constant"``, ``"cosine"``, ``"plateau"`` (with ``patience``,
            ``decay`` and ``min_lr``) or ``"steps"`` (with ``milestones`` and ``decay``).
            ``keep``: ``"last"`` or ``"best"``. ``later_lr``: the rate of the optimizer's first
            group from the second task on.
    """

    #: If an extension trains a task a second time, the schedule starts again.
    restarts_with_each_phase = True

    def __init__(self, validation: Sequence[Any] | None = None, **settings: Any) -> None:
        super().__init__()
        self._schedule = Schedule(**settings)
        self._validation = validation
        if validation is None and self._schedule.needs_validation:
            raise InputError(
                "schedule='plateau' and keep='best' need validation data. "
                "Pass validation=benchmark.valid_stream."
            )
        self._own_rates: list[float] = []

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        _set_rates(strategy, self._own_rates)  # in case the last task ended in an error
        self._own_rates = [group["lr"] for group in strategy.optimizer.param_groups]
        self._rates = list(self._own_rates)
        if self._schedule.later_lr and strategy.clock.train_exp_counter:
            self._rates[0] = self._schedule.later_lr
        self._rate = Rate(self._schedule, max(self._rates))
        self._best_weights: dict[str, Any] | None = None
        self._limit: float | None = None

    def before_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._losses: list[Tensor] = []
        self._steps = strategy.train_epochs * len(strategy.dataloader)
        # If this were done after the last epoch, the flag would stay set and skip the next task.
        if self._rate.is_spent:
            strategy.stop_training()

    def before_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        progress = strategy.clock.train_exp_iterations / self._steps
        factor = self._rate.factor(progress, strategy.clock.train_exp_epochs)
        _set_rates(strategy, [rate * factor for rate in self._rates])

    def after_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._losses.append(strategy.loss.detach())
        if len(self._losses) % CHECK_EVERY == 0:
            self._mean_loss(strategy, self._losses[-CHECK_EVERY:])

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if not self._losses:
            return
        values = {
            "training/loss": self._mean_loss(strategy, self._losses),
            "training/lr": float(strategy.optimizer.param_groups[0]["lr"]),
        }
        if not all(parameter.isfinite().all() for parameter in strategy.model.parameters()):
            raise _divergence(strategy, "the weights are no longer finite")
        if self._validation is not None:
            dataset = self._validation[strategy.experience.current_experience].dataset
            # All ranks must take the same decisions.
            loss, accuracy = Peers(strategy.model).broadcast(0, tuple(validate(strategy, dataset)))
            if not math.isfinite(loss):
                raise _divergence(strategy, f"the validation loss is {loss}")
            values["validation/loss"] = loss
            if not math.isnan(accuracy):
                values["validation/accuracy"] = accuracy
            if self._rate.observe(loss) and self._schedule.keep == "best":
                self._best_weights = map_tensors(Tensor.clone, strategy.model.state_dict())
        for name, value in values.items():
            point = MetricValue(self, name, value, strategy.clock.train_iterations)
            strategy.evaluator.publish_metric_value(point)

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._best_weights is not None:
            strategy.model.load_state_dict(self._best_weights)
        _set_rates(strategy, self._own_rates)
        self._best_weights, self._own_rates = None, []

    def state_dict(self) -> dict[str, Any]:
        """Return all that the present task's epochs have changed, for resuming within it."""
        return {"rate": self._rate.progress, "best": self._best_weights, "limit": self._limit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from ``state_dict()``. The same task must have begun."""
        self._rate.progress = state["rate"]
        self._best_weights, self._limit = state["best"], state["limit"]

    def _mean_loss(self, strategy: SupervisedTemplate, losses: list[Tensor]) -> float:
        peers = Peers(strategy.model)
        if self._limit is None:
            self._limit = EXPLOSION * max(1.0, *peers.all_gather(float(losses[0])))
        mean = sum(peers.all_gather(float(torch.stack(losses).mean()))) / peers.count
        if not math.isfinite(mean) or mean > self._limit:
            raise _divergence(strategy, f"the loss is {mean:.3g}")
        return mean


def parameter_groups(
    model: nn.Module, *, head_lr: float | None = None, norm_lr: float | None = None
) -> list[dict[str, Any]]:
    """Return an optimizer's groups: the backbone, and any per-task heads and norm layers.

    A learning rate that is not given is the optimizer's own. The heads get no weight decay.
    """
    heads, norms = head_prefixes(model), norm_tensors(model)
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
        group["lr"] = rate


def _divergence(strategy: SupervisedTemplate, symptom: str) -> NumericalError:
    clock = strategy.clock
    return NumericalError(
        f"Training diverged in epoch {clock.train_exp_epochs + 1} of task "
        f"{clock.train_exp_counter + 1}: {symptom}. Lower the learning rate."
    )


def validate(strategy: SupervisedTemplate, dataset: Any) -> Score:
    """Evaluate without callbacks, since ``strategy.eval`` would disturb the user's test metrics."""
    batches: Iterable[Any]
    if examples := getattr(dataset, "examples", None):
        batches = Batches(examples.to(strategy.device), strategy.eval_mb_size)
    else:
        # Avalanche sorts by class, which ruins the accuracy under batch statistics.
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0)).tolist()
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


def _hits(output: Any, targets: Tensor) -> Tensor | float:
    """Return the number of right predictions, or NaN if this is no classification."""
    has_classes = isinstance(output, Tensor) and output.ndim == 2 and output.shape[1] > 1
    if not has_classes or targets.is_floating_point() or targets.shape != output.shape[:1]:
        return math.nan
    return (output.argmax(1) == targets).sum()
