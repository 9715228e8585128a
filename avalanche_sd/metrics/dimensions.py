"""A metric for how much of each layer's input space the protected subspaces occupy."""

from statistics import fmean

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.models.heads import head_prefixes
from avalanche_sd.plugins.projection import plugin_of


class SubspaceDimensions(PluginMetric):
    """After each task, publishes ``Projector.dimensions()`` for each layer and as a mean.

    The names are ``dim_<space>/<layer>`` and ``free_share/<layer>``. Per-task heads are left out.
    Nothing is published for a strategy without projection, so baselines can use the same metrics.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self._layers: dict[str, dict[str, float]] = {}

    def result(self) -> dict[str, dict[str, float]]:
        return self._layers

    def after_training_exp(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        heads, plugin = head_prefixes(strategy.model), plugin_of(strategy)
        layers = plugin.projector.dimensions() if plugin else {}
        self._layers = {name: layers[name] for name in layers if not name.startswith(heads)}
        points = []
        # Avalanche increments this counter only after the metrics have run.
        tasks = strategy.clock.train_exp_counter + 1
        for space in next(iter(self._layers.values()), ()):
            values = {layer or "model": spaces[space] for layer, spaces in self._layers.items()}
            values["_mean"] = fmean(values.values())
            points += [
                MetricValue(self, tag(space, layer), value, tasks)
                for layer, value in values.items()
            ]
        return points


def tag(space: str, layer: str) -> str:
    return f"free_share/{layer}" if space == "free" else f"dim_{space}/{layer}"
