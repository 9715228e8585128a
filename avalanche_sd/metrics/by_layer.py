"""The base class of metrics that publish a projector's figures for each layer."""

from abc import abstractmethod
from statistics import fmean

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.models.heads import head_prefixes
from avalanche_sd.plugins.projection import plugin_of
from avalanche_sd.projector import Projector


class LayerMetric(PluginMetric):
    """After each task, publishes figures for each layer but the per-task heads, and their means."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    @abstractmethod
    def _measure(self, projector: Projector) -> dict[str, dict[str, float]]:
        """Return each layer's figures by name."""

    @abstractmethod
    def _tag(self, figure: str, layer: str) -> str:
        """Return the name under which a layer's figure is published."""

    def reset(self) -> None:
        self._layers: dict[str, dict[str, float]] = {}

    def result(self) -> dict[str, dict[str, float]]:
        return self._layers

    def after_training_exp(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        heads, plugin = head_prefixes(strategy.model), plugin_of(strategy)
        layers = self._measure(plugin.projector) if plugin else {}
        self._layers = {name: layers[name] for name in layers if not name.startswith(heads)}
        points = []
        # Avalanche increments this counter only after the metrics have run.
        tasks = strategy.clock.train_exp_counter + 1
        for figure in next(iter(self._layers.values()), ()):
            values = {layer or "model": figures[figure] for layer, figures in self._layers.items()}
            values["_mean"] = fmean(values.values())
            points += [
                MetricValue(self, self._tag(figure, layer), value, tasks)
                for layer, value in values.items()
            ]
        return points
