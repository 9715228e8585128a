"""Ways of training a case's last task. Each is a function that takes a turn of a few steps."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from avalanche.models.utils import avalanche_forward
from avalanche.training import Naive
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from avalanche_sd import MixedPrecision, ProjectionPlugin, Projector, SpaceDecoupling
from avalanche_sd.experiments.checking.step_time import random_stream
from avalanche_sd.streams import TensorBatches
from avalanche_sd.streams.batches import Batches
from avalanche_sd.utils.variant import Variant
from benchmarks.speed.cases import Case
from benchmarks.speed.states import is_null_space, last_task_state
from benchmarks.speed.textbook import Textbook

Turn = Callable[[], Any]


class Contest:
    """All contestants get the same network, weights, optimizer and images."""

    def __init__(
        self,
        case: Case,
        method: str,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        **settings: Any,
    ) -> None:
        self._settings = settings
        self._case, self._method, self._device, self._dtype = case, method, device, dtype
        self.experience = random_stream(case.shape, case.batch * case.steps, case.tasks)[-1]

    def naive(self) -> SupervisedTemplate:
        return Naive(**self._arguments())

    def ours(self, evaluator: Any = None) -> SupervisedTemplate:
        name, decoupled = Variant.parse(self._method)
        options = dict(self._settings)
        if decoupled:
            # The null-space methods' own ε keep all that has energy.
            epsilon = None if is_null_space(name) else 1 - 1e-6
            options["decoupling"] = SpaceDecoupling(
                stability_epsilon=epsilon, plasticity_epsilon=epsilon
            )
        if name == "adns":
            options["head_epochs"] = 0
        plugin, arguments = ProjectionPlugin(name, **options), self._arguments()
        strategy = Naive(
            **arguments | {"evaluator": evaluator, "plugins": [*arguments["plugins"], plugin]}
        )
        strategy.projector, plugin.projector.model = plugin.projector, strategy.model
        state = last_task_state(strategy.model, self._case, self._method, **self._settings)
        plugin.projector.load_state_dict(state)
        return strategy

    def textbook(self, projector: Projector) -> SupervisedTemplate:
        strategy = Textbook(**self._arguments())
        strategy.imitate(projector, self._case.tasks - 1)
        return strategy

    def epoch_of(self, strategy: SupervisedTemplate) -> Turn:
        """Stops ``train`` before its first epoch, so that epochs can be run one at a time."""
        strategy.is_training, strategy.experience = True, self.experience
        strategy._before_training()
        strategy._before_training_exp()

        def epoch() -> None:
            strategy._before_training_epoch()
            strategy.training_epoch()
            strategy._after_training_epoch()

        return epoch

    def bare_loop(self, projector: Projector | None = None) -> Turn:
        case, examples = self._case, self.experience.dataset.examples.to(self._device)
        model = projector.model if projector else self._model()
        optimizer, batches = self._optimizer(model), Batches(examples, case.batch, shuffle=True)
        if projector:
            projector.attach(optimizer)

        def epoch() -> None:
            for inputs, labels, _ in batches:
                optimizer.zero_grad()
                with projector.task(examples.task) if projector else nullcontext():
                    output = avalanche_forward(model, inputs, examples.task)
                loss = nn.functional.cross_entropy(output, labels)
                if projector:
                    projector.step(optimizer, loss)
                else:
                    loss.backward()
                    optimizer.step()

        return epoch

    def _arguments(self) -> dict[str, Any]:
        model = self._model()
        precision = [] if self._dtype == torch.float32 else [MixedPrecision(self._dtype)]
        return {
            "model": model,
            "optimizer": self._optimizer(model),
            "train_mb_size": self._case.batch,
            "device": self._device,
            "plugins": [TensorBatches(), *precision],
            "evaluator": None,
        }

    def _model(self) -> nn.Module:
        torch.manual_seed(0)
        return self._case.build(self._case.tasks).to(self._device)

    def _optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        # At these rates the few images are never learned, which would make gradients denormal.
        if is_null_space(self._method):
            return torch.optim.Adam(model.parameters(), lr=1e-6)
        return torch.optim.SGD(model.parameters(), lr=1e-4)
