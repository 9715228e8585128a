"""A metric for how much of each layer's input space the protected subspaces occupy."""

from avalanche_sd.metrics.by_layer import LayerMetric
from avalanche_sd.projector import Projector


class SubspaceDimensions(LayerMetric):
    """After each task, publishes ``Projector.dimensions()`` for each layer and as a mean.

    The names are ``dim_<space>/<layer>`` and ``free_share/<layer>``. Per-task heads are left out.
    Nothing is published for a strategy without projection, so baselines can use the same metrics.
    """

    def _measure(self, projector: Projector) -> dict[str, dict[str, float]]:
        return projector.dimensions()

    def _tag(self, figure: str, layer: str) -> str:
        return tag(figure, layer)


def tag(space: str, layer: str) -> str:
    return f"free_share/{layer}" if space == "free" else f"dim_{space}/{layer}"
