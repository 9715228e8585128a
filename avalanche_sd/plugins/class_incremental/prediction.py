"""Puts the classifier into a model's head, and gives the head its own weights back to train."""

import torch
from torch import Tensor, nn

from avalanche_sd.maths import class_statistics
from avalanche_sd.maths.class_statistics import ClassStatistics, LinearClassifier
from avalanche_sd.plugins.class_incremental import head_hook
from avalanche_sd.plugins.class_incremental.head import Head
from avalanche_sd.utils.classifier_settings import ClassifierSettings


class Prediction:
    """The classifier that some statistics give, and the weights that it has displaced."""

    def __init__(self, settings: ClassifierSettings) -> None:
        self._settings = settings
        #: Which classifier the head got last. One without a bias gets ``"ridge"`` for LDA.
        self.form: str = settings.name
        #: The weights that the head has learned, while it holds the classifier.
        self.own: list[Tensor] = []
        self._module: nn.Module | None = None
        self.set(None)

    def set(self, statistics: ClassStatistics | None, is_format_1: bool = False) -> None:
        self.statistics, self.is_format_1 = statistics, is_format_1
        self._classifier: LinearClassifier | None = None
        self._is_written = False
        self._written: list[Tensor] = []

    def put_into(self, module: nn.Module) -> None:
        """Write the classifier, unless it is there. Weights that were loaded since then stay."""
        head = Head(module)
        is_there = self._is_written and module is self._module
        if self.statistics is None or (
            is_there and (not self.own or len(self.own[0]) >= head.rows)
        ):
            return
        is_lda = self._settings.name == "lda"
        needs_hook = self.is_format_1 and not (head.is_plain and (head.has_bias or not is_lda))
        self.form = "ridge" if is_lda and not (head.has_bias or needs_hook) else self._settings.name
        self._classifier = self._classifier or self._fit(self.statistics)
        if needs_hook:
            head_hook.HeadHook(module, self._classifier)
        else:
            own = head.read(self.own)
            # A discriminant's weights can be hundreds of times the learned ones. Whoever went on
            # training the model from those would diverge.
            head.predict_by(self._classifier, _norm(own[0]))
            head_hook.remove_from(module)
            self.own, self._written, self.is_format_1 = own, head.read(), False
        self._module, self._is_written = module, True

    def take_out(self, module: nn.Module | None = None) -> None:
        """Undo ``put_into``, by default on its last head, unless the user has set that since."""
        if (module := self._module if module is None else module) is not None:
            head_hook.remove_from(module)
            head = Head(module)
            if self.own and all(map(torch.equal, head.read(), head.read(self._written))):
                head.write(self.own)
            self.own, self._written, self._module, self._is_written = [], [], None, False

    def _fit(self, statistics: ClassStatistics) -> LinearClassifier:
        if self.form == "nearest-mean":
            return class_statistics.nearest_mean(statistics)
        if self.form == "ridge":
            return class_statistics.ridge_classifier(statistics, self._settings.shrinkage)
        return class_statistics.linear_discriminant(statistics, self._settings.shrinkage)


def _norm(weight: Tensor) -> float:
    return max(float(weight.double().norm()), 1.0)  # a head may start at zero and never train
