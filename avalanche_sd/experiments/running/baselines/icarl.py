"""iCaRL (Rebuffi et al., CVPR 2017), from Avalanche's loss and herding.

Avalanche's own strategy needs a model that comes in two parts, and a benchmark of its old kind.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from avalanche.benchmarks.utils import concat_datasets
from avalanche.training.losses import ICaRLLossPlugin
from avalanche.training.storage_policy import HerdingSelectionStrategy
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.utils.data import DataLoader

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.running.baselines.base import Baseline, bytes_of_examples
from avalanche_sd.maths.class_statistics import ClassStatistics
from avalanche_sd.plugins.class_incremental import features
from avalanche_sd.plugins.class_incremental.finding import find_head
from avalanche_sd.plugins.class_incremental.prediction import Prediction
from avalanche_sd.streams.scenario import is_online
from avalanche_sd.utils.classifier_settings import ClassifierSettings
from avalanche_sd.utils.nested import bytes_in
from avalanche_sd.utils.patching import overriding


class ICaRL(Baseline, ICaRLLossPlugin):
    """Both a strategy's criterion and its plugin.

    Between tasks the head holds the exemplars' mean features, so the model predicts by itself.
    """

    def __init__(self, mem_size: int) -> None:
        super().__init__()
        self._size, self._head = mem_size, ""
        self._prediction = Prediction(ClassifierSettings(name="nearest-mean"))
        self._datasets: list[Any] = []
        #: For each class, its task and its exemplars' places in that task's data, best first.
        self._exemplars: dict[int, tuple[int, list[int]]] = {}

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Sum over the classes. Avalanche's mean would need a learning rate of its own."""
        with torch.autocast(logits.device.type, enabled=False):
            return super().__call__(logits.float(), targets) * logits.shape[1]

    def state_dict(self) -> dict[str, Any]:
        return {"head": self._head, "exemplars": self._exemplars, "own": self._prediction.own}

    def state_bytes(self) -> int:
        return bytes_in(self._prediction.own) + bytes_of_examples(self._memory())

    def restore(
        self, state: dict[str, Any], strategy: SupervisedTemplate, endings: Iterable[None]
    ) -> None:
        self._head, self._exemplars = state["head"], state["exemplars"]
        self._prediction.own = state["own"]
        self._datasets = [strategy.experience.dataset for _ in endings]

    def after_train_dataset_adaptation(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if is_online(strategy.experience):
            raise InputError("icarl needs whole tasks, but this stream is online. Use replay.")
        if self._exemplars:
            strategy.adapted_dataset = strategy.adapted_dataset.concat(self._memory().train())

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        dataset = strategy.experience.dataset
        self._head = self._head or find_head(strategy, dataset, dataset.targets.uniques, None)
        self._prediction.take_out(features.head_named(strategy.model, self._head))
        self.old_classes = sorted(self._exemplars.keys() - dataset.targets.uniques)
        self.old_model = copy.deepcopy(strategy.model).eval() if self.old_classes else None

    @torch.no_grad()
    def before_forward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self.old_model is not None:
            with overriding(strategy, model=self.old_model):
                self.old_logits = strategy.forward().float()

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        head = features.head_named(strategy.model, self._head)
        self._datasets.append(strategy.experience.dataset)
        points, labels = self._unit_features(strategy, self._datasets[-1], head)
        for label in labels.unique().tolist():
            rows = (labels == label).nonzero()[:, 0]
            order = HerdingSelectionStrategy.make_sorted_indices_from_features(None, points[rows])
            self._exemplars[label] = len(self._datasets) - 1, rows[order].tolist()
        share = max(1, self._size // len(self._exemplars))
        self._exemplars = {key: (task, own[:share]) for key, (task, own) in self._exemplars.items()}
        points, labels = self._unit_features(strategy, self._memory(), head)
        self._prediction.set(ClassStatistics.of(points, labels, with_scatter=False))
        self._prediction.put_into(head)

    def _memory(self) -> Any:
        places: list[list[int]] = [[] for _ in self._datasets]
        for task, rows in self._exemplars.values():
            places[task] += rows
        return concat_datasets(
            [data.subset(rows) for data, rows in zip(self._datasets, places, strict=True)]
        )

    def _unit_features(
        self, strategy: SupervisedTemplate, dataset: Any, head: nn.Module
    ) -> tuple[Tensor, Tensor]:
        """Return the features, scaled to unit length, and the labels, in the data's order."""
        loader = DataLoader(dataset.eval(), strategy.eval_mb_size, collate_fn=dataset.collate_fn)
        calls = (features.run(strategy, batch, {self._head: head})[0] for batch in loader)
        points = torch.cat([each[-1].features.float().cpu() for each in calls])
        return normalize(points, dim=1), torch.tensor(list(dataset.targets))
