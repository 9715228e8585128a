"""Forwards the events of Avalanche's training loop to a ``Projector``."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor
from torch.utils.data import ConcatDataset

from avalanche_sd.engine.batches.runner import Forward
from avalanche_sd.engine.batches.sampling import Indexed
from avalanche_sd.errors import InputError
from avalanche_sd.methods.decoupling import SpaceDecoupling
from avalanche_sd.plugins.backlog import Backlog, is_online
from avalanche_sd.plugins.sorted_data import warn_if_sorted
from avalanche_sd.projector import Projector


class ProjectionPlugin(SupervisedPlugin):
    """Protects earlier experiences while one trains, and then remembers that one too."""

    #: The method's name.
    method: str

    def __init__(
        self,
        *,
        decoupling: SpaceDecoupling | None = None,
        seed: int = 0,
        rebuild_every: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.projector = Projector(None, self.method, decoupling=decoupling, seed=seed, **settings)
        self._backlog = Backlog(rebuild_every)
        self._gradients_are_final = self._gradients_are_untouched = True
        self._has_warned = False

    def __init_subclass__(cls, supports_distributed: bool = True, **kwargs: Any) -> None:
        super().__init_subclass__(supports_distributed=supports_distributed, **kwargs)

    def before_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        others = [plugin for plugin in strategy.plugins if plugin is not self]
        if any(isinstance(plugin, ProjectionPlugin) for plugin in others):
            raise InputError("A strategy takes one projection plugin, but this has two. Drop one.")
        # Come after the plugins that edit gradients or restore weights, and before the metrics.
        # Strategies append their own plugins, so users cannot arrange this themselves.
        place = others.index(strategy.evaluator)
        strategy.plugins = [*others[:place], self, *others[place:]]
        if self.projector._model is strategy.model and self.projector._state.tasks:
            self.projector.attach(strategy.optimizer)  # other plugins may run the model before us

    def after_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if not self._backlog.datasets:
            self.projector.detach()

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._backlog.is_due_before(strategy.experience):
            self._remember(strategy)
        self._gradients_are_final = not _any_plugin_has(strategy, "before_update") and _is_stock(
            strategy, "training_epoch", "optimizer_step"
        )
        self._gradients_are_untouched = (
            self._gradients_are_final
            and not _any_plugin_has(strategy, "after_backward")
            and _is_stock(strategy, "backward")
        )
        stream = whole_stream(strategy.experience)
        self.projector._stream_length = None if stream is None else len(stream)
        if self.projector._model is not strategy.model:
            self.projector.model = strategy.model
        self.projector.attach(strategy.optimizer)

        def criterion(output: Any, targets: Any) -> Tensor:
            strategy.mb_output = output
            return strategy.criterion()

        with self._feeding(strategy) as forward:
            for task, batches in self._openings(strategy):
                self.projector.begin_task(batches, task=task, forward=forward, criterion=criterion)

    def before_backward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self.projector._has_penalty:
            with self._feeding(strategy) as forward:
                batch, output = strategy.mbatch, strategy.mb_output
                strategy.loss = strategy.loss + self.projector.penalty(
                    batch, output, forward=forward
                )
        if self._gradients_are_untouched:
            self.projector._expect_backward(strategy.optimizer, strategy.loss)

    def after_backward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._gradients_are_final:  # otherwise the step does it, after the last edit
            self.projector._project_gradients(strategy.optimizer, final=True)

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._backlog.add(strategy.experience)
        if self._backlog.is_due_after(strategy.experience):
            self._remember(strategy)

    def before_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if not self._has_warned and not kwargs.get("shuffle"):
            self._has_warned = warn_if_sorted(strategy)

    def _remember(self, strategy: SupervisedTemplate) -> None:
        try:
            with self._feeding(strategy) as forward:
                for task, examples in self._tasks(strategy, self._backlog.datasets):
                    self.projector.remember(examples, task=task, forward=forward)
        except BaseException:
            self.projector.detach()
            raise
        finally:
            self._backlog.clear()

    def _tasks(
        self, strategy: SupervisedTemplate, datasets: Sequence[Any]
    ) -> list[tuple[int | None, Indexed]]:
        """The tasks in these data sets, and their examples without augmentation."""
        return [(None, indexed(strategy, datasets))]

    def _openings(self, strategy: SupervisedTemplate) -> Iterable[tuple[int | None, Any]]:
        """What ``begin_task`` gets."""
        return [] if self._backlog.datasets else [(None, strategy.dataloader)]

    def _forward(self, strategy: SupervisedTemplate) -> Any:
        return strategy.forward()

    @contextmanager
    def _feeding(self, strategy: SupervisedTemplate) -> Iterator[Forward]:
        """A function that runs any batch as the strategy would, which is then as it was."""

        def forward(batch: Any) -> Any:
            strategy.mbatch = batch
            strategy._unpack_minibatch()
            return self._forward(strategy)

        before = strategy.mbatch, strategy.mb_output
        try:
            yield forward
        finally:
            strategy.mbatch, strategy.mb_output = before


def plugin_of(strategy: SupervisedTemplate) -> ProjectionPlugin | None:
    return next((each for each in strategy.plugins if isinstance(each, ProjectionPlugin)), None)


def indexed(strategy: SupervisedTemplate, datasets: Sequence[Any]) -> Indexed:
    examples: Any = ConcatDataset([dataset.eval() for dataset in datasets])
    return Indexed(examples, strategy.train_mb_size, datasets[0].collate_fn)


def whole_stream(experience: Any) -> Any:
    """The stream that it is from, unsliced; ``None`` if that is online or generated as it goes."""
    # The property raises if there is none.
    stream = None if is_online(experience) else experience._origin_stream
    if stream is not None:
        stream = getattr(stream.benchmark, "streams", {}).get(stream.name, stream)
    return stream if isinstance(stream, Sized) and hasattr(stream, "__getitem__") else None


def _is_stock(strategy: SupervisedTemplate, *methods: str) -> bool:
    return all(
        getattr(type(strategy), name) is getattr(SupervisedTemplate, name) for name in methods
    )


def _any_plugin_has(strategy: SupervisedTemplate, callback: str) -> bool:
    """Whether a plugin that could edit gradients does anything in this callback."""
    idle = getattr(SupervisedPlugin, callback)
    return any(
        getattr(getattr(plugin, callback), "__func__", None) is not idle
        for plugin in strategy.plugins
        if hasattr(plugin, callback) and not isinstance(plugin, ProjectionPlugin | EvaluationPlugin)
    )
