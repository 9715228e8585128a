"""Reads a strategy's data, and runs batches through it outside its own training loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.utils.data import ConcatDataset

from avalanche_sd.engine.batches.sampling import Indexed
from avalanche_sd.streams.conversion import batch_loader
from avalanche_sd.utils.eval_mode import training_flags, without_ddp


@dataclass
class StrategyRunner:
    """A ``forward`` and a ``criterion`` for the projector, which are the strategy's own.

    Avalanche's versions take no arguments and read the strategy's attributes. These set the
    attributes for the duration of the call.
    """

    strategy: SupervisedTemplate
    #: The strategy's ``forward``, or a variant of it.
    run: Callable[[], Any]
    #: Modules that take their training branch even when the rest of the model is evaluated.
    switches: Sequence[nn.Module] = ()
    #: The batch of the last forward pass, whose task labels a criterion may read.
    _batch: Any = None

    def forward(self, batch: Any) -> Any:
        strategy, before = self.strategy, self.strategy.mbatch
        try:
            strategy.mbatch = batch
            strategy._unpack_minibatch()
            self._batch = strategy.mbatch
            with without_ddp(strategy.model), training_flags(self.switches):
                return self.run()
        finally:
            strategy.mbatch = before

    def criterion(self, output: Any, targets: Any) -> Tensor:
        strategy, before = self.strategy, (self.strategy.mbatch, self.strategy.mb_output)
        inputs, _, *rest = self._batch or strategy.mbatch
        try:
            strategy.mbatch, strategy.mb_output = [inputs, targets, *rest], output
            return strategy.criterion()
        finally:
            strategy.mbatch, strategy.mb_output = before


def indexed(strategy: SupervisedTemplate, datasets: Sequence[Any]) -> Indexed:
    """Return the examples of these data sets without augmentation, to be loaded on demand."""
    examples: Any = ConcatDataset([dataset.eval() for dataset in datasets])
    load_batch = batch_loader(datasets[0], strategy.device) if len(datasets) == 1 else None
    return Indexed(examples, strategy.train_mb_size, datasets[0].collate_fn, load_batch)


def is_stock(strategy: SupervisedTemplate, *methods: str) -> bool:
    """Return whether the strategy's class overrides none of these methods."""
    return all(
        getattr(type(strategy), name) is getattr(SupervisedTemplate, name) for name in methods
    )


def another_plugin_has(strategy: SupervisedTemplate, own: SupervisedPlugin, callback: str) -> bool:
    """Return whether a plugin other than ``own`` and the evaluator overrides this callback."""
    idle = getattr(SupervisedPlugin, callback)
    return any(
        getattr(getattr(plugin, callback), "__func__", None) is not idle
        for plugin in strategy.plugins
        if hasattr(plugin, callback) and plugin is not own
        if not isinstance(plugin, EvaluationPlugin)
    )
