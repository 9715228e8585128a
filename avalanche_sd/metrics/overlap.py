"""A metric for how far each new task overlaps the earlier ones, which decides what SD can gain."""

from avalanche_sd.metrics.by_layer import LayerMetric
from avalanche_sd.projector import Projector


class TaskOverlap(LayerMetric):
    """From the second task on, publishes ``Projector.overlaps()`` for each layer and as a mean.

    The names are ``overlap_<figure>/<layer>``. Per-task heads are left out, and nothing is
    published for a strategy without Space Decoupling.
    """

    def _measure(self, projector: Projector) -> dict[str, dict[str, float]]:
        return projector.overlaps()

    def _tag(self, figure: str, layer: str) -> str:
        return tag(figure, layer)


def tag(figure: str, layer: str) -> str:
    return f"overlap_{figure}/{layer}"
