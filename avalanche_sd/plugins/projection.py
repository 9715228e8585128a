"""Forwards the events of Avalanche's training loop to a ``Projector``."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from avalanche.core import BasePlugin, SupervisedPlugin
from avalanche.models import TrainEvalModel
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_sd.engine.batches.runner import BatchRunner
from avalanche_sd.engine.installed import Scope
from avalanche_sd.errors import InputError, abridge, remedy
from avalanche_sd.methods.decoupling import SpaceDecoupling
from avalanche_sd.methods.registry import ExtensionChoice, MethodChoice
from avalanche_sd.plugins import task_routing
from avalanche_sd.plugins.backlog import Backlog
from avalanche_sd.plugins.batch_tags import unpack_and_tag
from avalanche_sd.plugins.class_incremental.automatic import AutomaticChoice
from avalanche_sd.plugins.data_record import DataRecord
from avalanche_sd.plugins.mixed_precision import precision_of
from avalanche_sd.plugins.sorted_data import mix_if_needed
from avalanche_sd.plugins.strategy_access import (
    StrategyRunner,
    another_plugin_has,
    indexed,
    is_stock,
)
from avalanche_sd.plugins.task_ending import TaskEnding
from avalanche_sd.projector import Projector, core_of
from avalanche_sd.streams.scenario import is_online, whole_stream


class ProjectionPlugin(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Protects earlier experiences while one trains, and then remembers that one too.

    Args:
        method: A method's name, class or instance, as for ``Projector``. By default it is GPM.
        decoupling: Turns Space Decoupling on.
        extensions: Further extensions, as instances, classes or names.
        seed: Seeds the choice of examples.
        rebuild_every: The examples between rebuilds of the bases, on an online stream.
        class_incremental: Whether to add a ``ClassIncrementalPlugin`` on such a stream. A strategy
            that has its own way to predict old classes, as by replay, gets none.
        **settings: The fields of the method's class, such as ``samples`` and ``threshold``.
    """

    #: A subclass may choose the method here, in place of the argument.
    method: ClassVar[MethodChoice | None] = None

    def __init__(
        self,
        method: MethodChoice | None = None,
        *,
        decoupling: SpaceDecoupling | None = None,
        extensions: Sequence[ExtensionChoice] = (),
        seed: int = 0,
        rebuild_every: int | None = None,
        class_incremental: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__()
        if method is not None and self.method is not None:
            raise InputError(
                f"{type(self).__name__} has its own method. Use ProjectionPlugin(method=...)."
            )
        self.projector = Projector(
            None,
            method or self.method or "gpm",
            decoupling=decoupling,
            extensions=extensions,
            seed=seed,
            **settings,
        )
        self.core = core_of(self.projector)
        self._extensions = self.core.extensions
        self._wraps_steps = bool(self._extensions.with_hook("around_step"))
        self._has_penalty = bool(self._extensions.with_hook("penalty"))
        self._ending = TaskEnding(self._end_task)
        self._backlog = Backlog(rebuild_every)
        # A method that needs task labels refuses a class-incremental stream.
        self.class_incremental = class_incremental and not self._extensions.needs_task_labels
        self.choice = AutomaticChoice(self.core)
        self.data_record = DataRecord()
        self._router: task_routing.Router | None = None
        #: Whether nothing reads or edits the gradients before the step, as the fast path needs.
        self._gradients_are_untouched = True
        self._switches: list[nn.Module] = []

    def __init_subclass__(cls, supports_distributed: bool = True, **kwargs: Any) -> None:
        super().__init_subclass__(supports_distributed=supports_distributed, **kwargs)

    @property
    def has_backlog(self) -> bool:
        """Whether some experiences have trained and are not remembered yet."""
        return bool(self._backlog.datasets)

    @property
    def rebuild_every(self) -> int | None:
        return self._backlog.interval

    @property
    def is_training_again(self) -> bool:
        """Whether an extension is repeating the epochs of an experience that has trained."""
        return self._ending.is_training_again

    def before_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        others = [plugin for plugin in strategy.plugins if plugin is not self]
        if any(isinstance(plugin, ProjectionPlugin) for plugin in others):
            raise InputError("A strategy takes one projection plugin, but this has two. Drop one.")
        if self._wraps_steps and isinstance(strategy._criterion, BasePlugin):
            raise InputError(
                f"{abridge(self._extensions.with_hook('around_step'))} computes the loss several "
                f"times in a step, but the criterion {type(strategy._criterion).__name__} is a "
                "plugin, whose state belongs to one call. Use a plain criterion."
            )
        # Come after the plugins that edit gradients or restore weights, and before the metrics.
        # Strategies append their own plugins, so users cannot arrange this themselves.
        place = others.index(strategy.evaluator)
        strategy.plugins = [*others[:place], self, *others[place:]]
        if self.class_incremental:
            self.choice.before_training(strategy)
        if self.core.protection.bound is strategy.model and self.projector.tasks:
            self.projector.attach(strategy.optimizer)  # other plugins may run the model before us
        self._install(strategy)
        self._backlog.in_this_call = 0

    def end_stream(self, strategy: SupervisedTemplate) -> None:
        """If an online stream has just ended, remember what is left of it."""
        if self._backlog.is_due_at_end(strategy.experience):
            self._remember(strategy)

    def after_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.end_stream(strategy)
        self.choice.after_training(strategy)
        strategy.plugins = [plugin for plugin in strategy.plugins if plugin is not self._ending]
        if not self.has_backlog:
            self.core.detach(but=Scope.STRATEGY)

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self.class_incremental:
            self.choice.before_experience(strategy)
        if self._extensions.needs_task_labels:
            task_routing.check_labels(self.core, strategy.experience)
        if self._extensions.with_hook("end_task"):
            self._check_can_end(strategy)
            others = [plugin for plugin in strategy.plugins if plugin is not self._ending]
            strategy.plugins = [self._ending, *others]
        if self._backlog.is_due_before(strategy.experience):
            self._remember(strategy)
        precision = precision_of(strategy)
        self._gradients_are_untouched = (
            is_stock(strategy, "training_epoch", "backward", "optimizer_step")
            and not (precision and precision.scales_loss)
            and not another_plugin_has(strategy, self, "after_backward")
            and not another_plugin_has(strategy, self, "before_update")
        )
        self._switches = _switches_in(strategy.model)
        self.data_record.before_training_exp(strategy)
        self.core.bind(strategy.model)
        self.projector.attach(strategy.optimizer)
        if self._extensions.needs_task_labels or not self.has_backlog:
            for task, batches in self._training_tasks(strategy):
                self.core.begin_task(batches, task, self._task_runner(strategy))

    def before_forward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._wraps_steps:
            runner, labels = self._step_runner(strategy), _task_labels(strategy)
            self.core.begin_step(runner, strategy.mbatch, labels)

    def before_backward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._has_penalty:
            step = {"batch": strategy.mbatch, "output": strategy.mb_output}
            step["task_labels"], later = _task_labels(strategy), self._gradients_are_untouched
            _add(strategy, self.core.penalty(self._step_runner(strategy), later, **step))
        if self._gradients_are_untouched:
            self.core.guard.before_backward(strategy.optimizer, strategy.loss)

    def after_backward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if self._has_penalty and self._gradients_are_untouched:
            # The step would add them too, but then the logged loss would lack them.
            _add(strategy, self.core.guard.add_penalties(self.core.attached(strategy.optimizer)))
        self._extensions.end_step()

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._backlog.add(strategy.experience)
        if self._backlog.is_due_after(strategy.experience):
            self._remember(strategy)

    def before_eval(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._extensions.end_step(abandon=True)  # in case training was interrupted
        self._install(strategy)
        if self._extensions.needs_task_labels:
            self.core.bind(strategy.model)  # its state may have been loaded, not trained

    def after_eval_dataset_adaptation(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if not kwargs.get("shuffle"):
            mix_if_needed(strategy)

    def _install(self, strategy: SupervisedTemplate) -> None:
        """Wrap the strategy's methods. That lasts until ``projector.detach()``."""
        installed, scope = self.core.installed, Scope.STRATEGY
        if installed.has(scope) and self._router and self._router.strategy is strategy:
            return
        installed.close(scope)
        self._router = task_routing.Router(self.core, strategy)
        installed.wrap(scope, strategy, "_unpack_minibatch", partial(unpack_and_tag, strategy))
        if self._extensions.needs_task_labels:
            installed.wrap(scope, strategy, "forward", self._router.forward)
            installed.wrap(scope, strategy, "backward", self._router.backward)

    def _check_can_end(self, strategy: SupervisedTemplate) -> None:
        experience = strategy.experience
        has_several = self._extensions.needs_task_labels and len(set(experience.task_labels)) > 1
        if is_online(experience) or self._backlog.interval is not None or has_several:
            raise InputError(
                f"{abridge(self._extensions.with_hook('end_task'))} acts at the end of each task, "
                "so each experience must be one whole task. Use a stream that is not online and "
                "has one task label in each experience"
                + remedy(python=", and leave out rebuild_every.", command=".")
            )

    def _end_task(self, strategy: SupervisedTemplate, train: Callable[[], None]) -> None:
        ((task, batches),) = self._training_tasks(strategy)
        self.core.end_task(batches, task, self._task_runner(strategy), train)

    def _remember(self, strategy: SupervisedTemplate) -> None:
        stream, datasets = whole_stream(strategy.experience), self._backlog.datasets
        tasks: Sequence[tuple[int | None, Any]] = (
            task_routing.by_label(strategy, datasets)
            if self._extensions.needs_task_labels
            else [(None, indexed(strategy, datasets))]
        )
        runner = self._task_runner(strategy, for_loss=False)
        try:
            for task, examples in tasks:
                self.core.remember(examples, task, runner, None if stream is None else len(stream))
        except BaseException:
            self.core.detach(but=Scope.STRATEGY)
            raise
        finally:
            self._backlog.clear()

    def _training_tasks(self, strategy: SupervisedTemplate) -> Sequence[tuple[int | None, Any]]:
        """Return the label and the batches of each task in the present experience."""
        if self._extensions.needs_task_labels:
            return task_routing.by_label(strategy, [strategy.experience.dataset])
        return [(None, strategy.dataloader)]

    def _step_runner(self, strategy: SupervisedTemplate) -> BatchRunner:
        runner = StrategyRunner(strategy, strategy.forward, self._switches)
        return self.core.runner(runner.forward, runner.criterion)

    def _task_runner(self, strategy: SupervisedTemplate, for_loss: bool = True) -> BatchRunner:
        """Return a runner for calls in which the projector itself decides which task computes."""
        assert self._router is not None
        switches = _switches_in(strategy.model) if for_loss else []
        runner = StrategyRunner(strategy, self._router.unrouted_forward, switches)
        return self.core.runner(runner.forward, runner.criterion)


def plugin_of(strategy: SupervisedTemplate) -> ProjectionPlugin | None:
    return next((each for each in strategy.plugins if isinstance(each, ProjectionPlugin)), None)


def _add(strategy: SupervisedTemplate, penalty: Tensor | None) -> None:
    if penalty is not None:
        strategy.loss = strategy.loss + penalty


def _switches_in(model: nn.Module) -> list[nn.Module]:
    """Return the modules that, as in iCaRL, have one classifier to train and another to predict."""
    return [module for module in model.modules() if isinstance(module, TrainEvalModel)]


def _task_labels(strategy: SupervisedTemplate) -> Any:
    is_labelled = hasattr(strategy.experience, "task_labels") and len(strategy.mbatch) > 2
    return strategy.mb_task_id if is_labelled else None
