"""Avalanche's baseline methods, with bug fixes and support for resuming from a checkpoint."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from avalanche.models.utils import avalanche_forward
from avalanche.training import DER, Cumulative, Naive, plugins
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.utils import ParamData
from torch import nn

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config.method_configs import MethodConfig
from avalanche_sd.experiments.running.baselines.base import Baseline, bytes_of_examples
from avalanche_sd.experiments.running.baselines.icarl import ICaRL
from avalanche_sd.utils.nested import bytes_in, map_tensors


class EWC(Baseline, plugins.EWCPlugin):
    stored = ("saved_params", "importances")

    def compute_importances(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Avalanche differentiates in evaluation mode, which cuDNN refuses for a recurrent layer.
        cudnn, was_enabled = torch.backends.cudnn, torch.backends.cudnn.enabled
        cudnn.enabled &= not any(isinstance(each, nn.RNNBase) for each in model.modules())
        try:
            return super().compute_importances(model, *args, **kwargs)
        finally:
            cudnn.enabled = was_enabled


class MAS(Baseline, plugins.MASPlugin):
    stored = ("params", "importance")


class SI(Baseline, plugins.SynapticIntelligencePlugin):
    """Synaptic Intelligence, with two fixes to Avalanche's plugin.

    On the CPU its snapshots share memory with the live weights, so that the penalty is always zero;
    here they are cloned. It also fails on parameters that have no gradient.
    """

    stored = ("ewc_data", "syn_data")
    resumes_within_a_task = False

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        super().before_training_exp(strategy, **kwargs)
        _make_copies(self.ewc_data[0])

    def before_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        super().before_training_iteration(strategy, **kwargs)
        _make_copies(self.syn_data["old_theta"])

    def after_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        with _zeros_for_missing_gradients(strategy.model):
            super().after_training_iteration(strategy, **kwargs)

    def restore(
        self, state: dict[str, Any], strategy: SupervisedTemplate, endings: Iterable[None]
    ) -> None:
        def wrap(tensor: torch.Tensor) -> ParamData:  # SI keeps its state on the CPU
            return ParamData("", init_tensor=tensor)

        self.ewc_data, self.syn_data = (map_tensors(wrap, state[name]) for name in self.stored)


class LwF(Baseline, plugins.LwFPlugin):
    def before_backward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        """Reuse the step's output if one head serves all tasks. Avalanche would compute it anew."""
        lwf, (x, *_, tasks) = self.lwf, strategy.mbatch
        old = lwf.prev_classes_by_task
        if old.keys() == {0} == set(strategy.experience.task_labels):
            with torch.no_grad():
                teacher = avalanche_forward(lwf.prev_model, x, tasks)
            term = lwf._distillation_loss(strategy.mb_output, teacher, old[0])  # noqa: SLF001
            strategy.loss += lwf.alpha * term
        else:
            super().before_backward(strategy, **kwargs)

    def state_bytes(self) -> int:
        return bytes_in(self.lwf.prev_model.state_dict())


class Replay(Baseline, plugins.ReplayPlugin):
    def state_bytes(self) -> int:
        return bytes_of_examples(self.storage_policy.buffer)


class AGEM(Baseline, plugins.AGEMPlugin):
    resumes_within_a_task = False  # the position in its endless data loader cannot be saved

    def state_bytes(self) -> int:
        return sum(map(bytes_of_examples, self.buffers))

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        # Avalanche divides the sample among the tasks, so it needs at least one example for each.
        self.sample_size: int = max(self.sample_size, len(self.buffers) + 1)
        super().after_training_exp(strategy, **kwargs)


class GEM(Baseline, plugins.GEMPlugin):
    def __init__(self, **settings: Any) -> None:
        if find_spec("quadprog") is None:
            raise InputError(
                "GEM needs the solver quadprog, which is under the GPL. Install it with "
                "pip install 'avalanche-sd[gem]', or use agem."
            )
        super().__init__(**settings)

    def state_bytes(self) -> int:
        return bytes_in(self.memory_x)


class AllSoFar(Baseline, Cumulative):
    """Avalanche's ``Cumulative``, which trains on the data of all tasks so far."""

    def end_again(self, strategy: SupervisedTemplate) -> None:
        self.train_dataset_adaptation()

    def state_bytes(self) -> int:
        return bytes_of_examples(self.dataset)


class DarkReplay(Baseline, DER):
    """Avalanche's DER++. The examples are chosen again on resuming, and their logits are saved."""

    resumes_within_a_task = False  # the position in its endless data loader cannot be saved

    def state_dict(self) -> dict[str, Any]:
        return {"logits": [example[-1] for example in self.storage_policy.buffer.eval()]}

    def state_bytes(self) -> int:
        return super().state_bytes() + bytes_of_examples(self.storage_policy.buffer)

    def restore(
        self, state: dict[str, Any], strategy: SupervisedTemplate, endings: Iterable[None]
    ) -> None:
        super().restore(state, strategy, endings)
        for logits, saved in zip(self.state_dict()["logits"], state["logits"], strict=True):
            logits.copy_(saved)

    def end_again(self, strategy: SupervisedTemplate) -> None:
        model = _AsOneTask(self.model, self.experience.task_label).train(self.model.training)
        self.storage_policy.update(SimpleNamespace(**vars(self) | {"model": model}))

    def _before_training_exp(self, **kwargs: Any) -> None:
        # Avalanche replays nothing from a memory that is smaller than a batch.
        self.batch_size_mem = min(self.train_mb_size, len(self.storage_policy.buffer) or 1)
        super()._before_training_exp(**kwargs)

    def _after_training_exp(self, **kwargs: Any) -> None:
        # The plugins come first, since they restore the best weights and reseed the generators.
        super(DER, self)._after_training_exp(**kwargs)
        self.end_again(self)


class _AsOneTask(nn.Module):
    """Supplies the task label, which Avalanche's DER leaves out when it computes logits."""

    def __init__(self, model: nn.Module, task: int) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return avalanche_forward(self.model, x, self.task)


_PLUGINS = {"ewc": EWC, "mas": MAS, "si": SI, "lwf": LwF, "replay": Replay}
_PLUGINS |= {"agem": AGEM, "gem": GEM, "icarl": ICaRL}


def build_baseline(method: MethodConfig, arguments: dict[str, Any]) -> SupervisedTemplate:
    """Build the strategy for a baseline. ``arguments`` go to the strategy's constructor."""
    settings = method.model_dump(exclude={"name"})
    if method.name == "cumulative":
        return AllSoFar(**arguments)
    if method.name == "der":
        return DarkReplay(**arguments, **settings)
    own = [] if method.name == "naive" else [_PLUGINS[method.name](**settings)]
    if method.name == "icarl":
        arguments = arguments | {"criterion": own[0]}
    return Naive(**arguments | {"plugins": [*arguments["plugins"], *own]})


def baseline_of(strategy: SupervisedTemplate) -> Baseline | None:
    """Return the strategy or its plugin, whichever is a ``Baseline``, or else ``None``."""
    return next(
        (each for each in (strategy, *strategy.plugins) if isinstance(each, Baseline)), None
    )


def _make_copies(snapshots: dict[str, ParamData]) -> None:
    for snapshot in snapshots.values():
        snapshot.data = snapshot.data.clone()


@contextmanager
def _zeros_for_missing_gradients(model: nn.Module) -> Iterator[None]:
    """Temporarily give zero gradients to the trainable parameters that have none.

    The heads of other tasks get no gradient, and Avalanche's SI fails on that.
    """
    idle = [
        parameter
        for parameter in model.parameters()
        if parameter.requires_grad and parameter.grad is None
    ]
    for parameter in idle:
        parameter.grad = torch.zeros_like(parameter)
    try:
        yield
    finally:
        for parameter in idle:
            parameter.grad = None
