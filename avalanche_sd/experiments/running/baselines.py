"""Avalanche's baselines, mended where they need it, and each able to resume."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from avalanche.training import Cumulative, Naive, plugins
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.utils import ParamData
from torch import nn

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config.method_configs import MethodConfig
from avalanche_sd.utils.nested import map_leaves, map_tensors


class Baseline:
    """By default it stores nothing, and resumes by ending each finished task once more.

    That gives the same memory of examples, since each task's end has a seed of its own.
    """

    #: The attributes that depend on earlier weights, and so must be stored.
    stored: tuple[str, ...] = ()
    resumes_within_a_task = True

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.stored}
        return map_leaves(lambda wrapper: wrapper.data, state, ParamData)

    def restore(
        self, state: dict[str, Any], strategy: SupervisedTemplate, endings: Iterable[None]
    ) -> None:
        """``endings`` puts the strategy at the end of each finished task in turn."""

        def wrap(tensor: torch.Tensor) -> ParamData:
            return ParamData("", device=strategy.device, init_tensor=tensor.to(strategy.device))

        for name in self.stored:
            setattr(self, name, map_tensors(wrap, state[name]))
        for _ in () if self.stored else endings:
            self.end_again(strategy)

    def end_again(self, strategy: SupervisedTemplate) -> None:
        self.after_training_exp(strategy)  # type: ignore[attr-defined]


class EWC(Baseline, plugins.EWCPlugin):
    stored = ("saved_params", "importances")


class MAS(Baseline, plugins.MASPlugin):
    stored = ("params", "importance")


class SI(Baseline, plugins.SynapticIntelligencePlugin):
    """On the CPU Avalanche's snapshots are the live weights, so that it does nothing."""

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
        def wrap(tensor: torch.Tensor) -> ParamData:  # it keeps all on the CPU
            return ParamData("", init_tensor=tensor)

        self.ewc_data, self.syn_data = (map_tensors(wrap, state[name]) for name in self.stored)


class LwF(Baseline, plugins.LwFPlugin):
    pass


class Replay(Baseline, plugins.ReplayPlugin):
    pass


class AGEM(Baseline, plugins.AGEMPlugin):
    resumes_within_a_task = False  # its place in an endless loader cannot be stored

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.sample_size: int = max(self.sample_size, len(self.buffers) + 1)  # one for each task
        super().after_training_exp(strategy, **kwargs)


class GEM(Baseline, plugins.GEMPlugin):
    def __init__(self, **settings: Any) -> None:
        if find_spec("quadprog") is None:
            raise InputError(
                "GEM needs the solver quadprog, which is under the GPL. Install it with "
                "pip install 'avalanche-sd[gem]', or use agem."
            )
        super().__init__(**settings)


class AllSoFar(Baseline, Cumulative):
    def end_again(self, strategy: SupervisedTemplate) -> None:
        self.train_dataset_adaptation()


_PLUGINS = {"ewc": EWC, "mas": MAS, "si": SI, "lwf": LwF, "replay": Replay}
_PLUGINS |= {"agem": AGEM, "gem": GEM}


def build_baseline(method: MethodConfig, arguments: dict[str, Any]) -> SupervisedTemplate:
    settings = method.model_dump(exclude={"name"})
    if method.name == "cumulative":
        return AllSoFar(**arguments)
    own = [] if method.name == "naive" else [_PLUGINS[method.name](**settings)]
    return Naive(**arguments | {"plugins": [*arguments["plugins"], *own]})


def baseline_of(strategy: SupervisedTemplate) -> Baseline | None:
    return next(
        (part for part in (strategy, *strategy.plugins) if isinstance(part, Baseline)), None
    )


def _make_copies(snapshots: dict[str, ParamData]) -> None:
    for snapshot in snapshots.values():
        snapshot.data = snapshot.data.clone()


@contextmanager
def _zeros_for_missing_gradients(model: nn.Module) -> Iterator[None]:
    """Other tasks' heads have none, on which Avalanche's SI fails."""
    idle = [part for part in model.parameters() if part.requires_grad and part.grad is None]
    for part in idle:
        part.grad = torch.zeros_like(part)
    try:
        yield
    finally:
        for part in idle:
            part.grad = None
