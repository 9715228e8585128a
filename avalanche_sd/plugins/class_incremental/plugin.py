"""The plugin that gives any strategy a classifier for class-incremental streams."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, Literal

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import IncrementalClassifier
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_sd.engine.core import Core
from avalanche_sd.errors import InputError, setting
from avalanche_sd.maths.class_statistics import ClassStatistics, drift_map
from avalanche_sd.methods.decoupling import Decoupled
from avalanche_sd.plugins.backlog import DEFAULT_INTERVAL, Backlog
from avalanche_sd.plugins.class_incremental import features
from avalanche_sd.plugins.class_incremental.criteria import check_criterion, trains_all_logits
from avalanche_sd.plugins.class_incremental.finding import check_width, find_head
from avalanche_sd.plugins.class_incremental.masking import Masking
from avalanche_sd.plugins.class_incremental.prediction import Prediction
from avalanche_sd.streams.scenario import classes_in, classes_of, is_online
from avalanche_sd.utils.classifier_settings import ClassifierSettings
from avalanche_sd.utils.eval_mode import swapped_values
from avalanche_sd.utils.module_tree import tensors_of
from avalanche_sd.utils.nested import map_tensors
from avalanche_sd.utils.settings import Problem, SettingsError

FORMAT = 2
AUTOMATIC_RIDGE = 0.1
_DEFAULTS = ClassifierSettings()


class ClassIncrementalPlugin(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Restricts the loss to the current classes, and predicts by statistics of the features.

    The features are the input of the model's head. After each experience, one pass over its
    examples adds to the class means and their shared covariance. No example is kept. Outside
    training, the classifier stands in the head's own weight and bias, so the model needs nothing
    else to predict.

    Args:
        classifier: ``"lda"`` is linear discriminant analysis, or ridge regression if the head has
            no bias. ``"nearest-mean"`` picks the class mean with the largest cosine.
        head: The name of the module that turns features into logits. By default it is the last
            linear layer that the model runs.
        shrinkage: LDA adds this share of the covariance's mean eigenvalue to its diagonal.
        imprint_scale: Starts the head's row for each new class at that class's mean, so that its
            logit is about this number times the cosine to the mean.
        drift_ridge: Corrects the old statistics for the change that training makes to the new
            examples' features, as fitted by a ridge regression with this relative penalty.
            ``"auto"`` is 0.1, or ``None`` where a projection holds the old features still.
    """

    def __init__(
        self,
        classifier: Literal["lda", "nearest-mean"] = _DEFAULTS.name,
        head: str | None = None,
        *,
        shrinkage: float = _DEFAULTS.shrinkage,
        imprint_scale: float | None = _DEFAULTS.imprint_scale,
        drift_ridge: float | Literal["auto"] | None = _DEFAULTS.drift_ridge,
    ) -> None:
        super().__init__()
        try:
            self.settings = ClassifierSettings(
                name=classifier,
                head=head,
                shrinkage=shrinkage,
                imprint_scale=imprint_scale,
                drift_ridge=drift_ridge,
            )
        except SettingsError as error:
            renamed = [
                Problem(("classifier",) if key == ("name",) else key, complaint)
                for key, complaint in error.problems
            ]
            raise SettingsError(renamed) from None
        #: If false, it gathers statistics and changes nothing, until new classes arrive.
        self.is_active = True
        self._head: str | None = None
        #: If false, the head predicts by the weights that it has learned.
        self.predicts = True
        self._prediction, self._backlog = Prediction(self.settings), Backlog(None)
        self._masking: Masking | None = None
        #: The statistics of the finished experiences. Those that predict may have more.
        self._finished: ClassStatistics | None = None
        #: The experience that trained last, while it is not in ``_finished``.
        self._experience: Any = None
        #: The data that is being trained on, and its features from before that.
        self._dataset: Any = None
        self._before: Tensor | None = None
        #: An online stream's data is not known ahead, so the earlier weights are kept instead.
        self._earlier: dict[str, Tensor] | None = None
        self._is_stale = self._was_learning = self._has_checked_loss = False

    @property
    def classes(self) -> set[int]:
        """The classes of the finished experiences."""
        return set() if self._finished is None else set(self._finished.labels.tolist())

    @property
    def predicts_by(self) -> str:
        """``"lda"``, ``"ridge"``, ``"nearest-mean"``, or ``"head"`` for the learned weights."""
        return self._prediction.form if self.predicts else "head"

    @property
    def has_backlog(self) -> bool:
        """Whether some experiences of an online stream are not in the statistics for good yet."""
        return bool(self._backlog.datasets)

    def state_dict(self) -> dict[str, Any]:
        """Return the statistics and the head's learned weights, as tensors and plain data."""
        prediction = self._prediction
        statistics = prediction.statistics and dict(vars(prediction.statistics))
        state: dict[str, Any] = {"head": self._head, "is_active": self.is_active}
        state |= {"statistics": statistics, "own_head": prediction.own, "predicts": self.predicts}
        return {
            "format": 1 if prediction.is_format_1 else FORMAT,
            **map_tensors(Tensor.clone, state),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the statistics. The settings stay those of this plugin."""
        keys = {"head", "is_active", "statistics"}
        if state.get("format") not in (1, FORMAT) or not keys <= set(state):
            raise InputError(
                "This is no state of a ClassIncrementalPlugin that this release can read. Pass "
                "what its state_dict() returned, or upgrade avalanche-sd."
            )
        stored = map_tensors(lambda tensor: tensor.to("cpu", copy=True), state["statistics"])
        statistics = stored and ClassStatistics(**stored)
        if statistics and statistics.scatter is None and self.settings.name == "lda":
            raise InputError(
                "This state has no covariance. Load it with classifier='nearest-mean'."
            )
        self._head, self.is_active = state["head"], state["is_active"]
        self.predicts, self._is_stale = state.get("predicts", True), False
        self._prediction.set(statistics, is_format_1=state["format"] == 1)
        self._prediction.own = [each.to("cpu", copy=True) for each in state.get("own_head", ())]
        self._finish()

    def attach(self, model: nn.Module) -> None:
        """Write the classifier into this model's head. A strategy's model needs no such call."""
        if self._head is not None and self.is_active and self.predicts:
            self._prediction.put_into(features.head_named(model, self._head))

    def detach(self) -> None:
        """Give the head its learned weights back, until a strategy next uses the plugin."""
        self._prediction.take_out()

    def bind(self, strategy: SupervisedTemplate) -> None:
        """Release the head from any projection.

        The head only serves training, so protecting it would just keep new classes from learning.
        Nor must the model train as it is evaluated, since the classifier is fitted to the latter.
        So BatchNorm goes on normalising each batch, without which training can diverge, and keeps
        the running statistics on which the old classes' features depend.
        """
        self._follow(strategy)
        if self._head and self.is_active and (plugin := _projection_in(strategy)):
            plugin.core.bind(strategy.model)
            treatment = "free, ClassIncrementalPlugin writes its classifier there"
            plugin.core.protection.norms_train_on_batches = True
            plugin.core.exempt(self._head, treatment)

    def before_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        others = [plugin for plugin in strategy.plugins if plugin is not self]
        if any(isinstance(plugin, ClassIncrementalPlugin) for plugin in others):
            raise InputError("A strategy takes one ClassIncrementalPlugin, but has two. Drop one.")
        # Come after the plugins that restore or merge weights, and before the projection plugin,
        # whose extensions need the mask as a task begins.
        place = others.index(strategy.evaluator)
        place -= place > 0 and others[place - 1] is _projection_in(strategy)
        strategy.plugins = [*others[:place], self, *others[place:]]
        self._follow(strategy)
        self._dataset, self._before, self._backlog.in_this_call = None, None, 0
        self._switch(strategy, is_learning=True)

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        assert self._masking is not None
        self._masking.lift()
        experience, dataset = strategy.experience, strategy.adapted_dataset
        if self._backlog.is_due_before(experience):
            self._measure(strategy)
            self._finish()
        if not len(dataset):
            return
        classes = self._classes_to_learn(strategy)
        if self._head is None:
            self._head = find_head(strategy, dataset, classes, self.settings.head)
        layer = self._linear_layer(strategy.model)
        if layer is not None:
            check_width(len(layer.weight), classes)
        self.bind(strategy)
        if self.is_active and strategy.train_epochs:
            self._look_ahead(strategy, classes - self.classes)
        if self.is_active and not trains_all_logits(strategy):
            if layer is not None and not self._has_checked_loss:
                check_criterion(strategy, len(layer.weight))
                self._has_checked_loss = True
            waiting = (classes_in(each) or () for each in self._backlog.datasets)
            old = self.classes.union(*waiting)
            # A loss over one class is zero, so a single class competes with the old ones.
            head = features.head_named(strategy.model, self._head)
            self._masking.restrict(head, classes if len(classes) > 1 else classes | old, old)
        self._experience, self._dataset, self._is_stale = experience, dataset, True

    def after_update(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._is_stale = True

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        experience, self._is_stale = strategy.experience, self._experience is not None
        if is_online(experience):
            # Its experiences are measured together, when a projector would rebuild its bases.
            plugin, has_boundaries = _projection_in(strategy), experience.access_task_boundaries
            own = None if has_boundaries else DEFAULT_INTERVAL
            self._backlog.interval = (plugin and plugin.rebuild_every) or own
            self._backlog.add(experience)
            self._dataset = None
            if not self._backlog.is_due_after(experience):
                return
        self._measure(strategy)
        self._finish()

    def after_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        assert self._masking is not None
        if plugin := _projection_in(strategy):
            plugin.end_stream(strategy)  # while the head has its own weights
        if self._backlog.is_due_at_end(strategy.experience):
            self._measure(strategy)
            self._finish()
        elif self.has_backlog and self.is_active:
            present = self._prediction.statistics
            known = set() if present is None else set(present.labels.tolist())
            if (classes_in(self._backlog.datasets[-1]) or known) - known:
                self._measure(strategy)  # so that the model can predict a class that has just come
        if not self.has_backlog:  # or else a compiled model would compile for each experience
            self._masking.remove_hook()
        self._switch(strategy, is_learning=False)

    def before_eval(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._was_learning = self._masking is not None and self._masking.is_on
        if self.is_active:
            self._measure(strategy)  # in the middle of a task, its classes get interim statistics

    def before_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._switch(strategy, is_learning=False)  # by now the head has grown for this experience

    def after_eval(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._switch(strategy, self._was_learning)

    def _follow(self, strategy: SupervisedTemplate) -> None:
        if self._masking is None or self._masking.strategy is not strategy:
            self._masking = Masking(strategy, on_start=self.detach)

    def _switch(self, strategy: SupervisedTemplate, is_learning: bool) -> None:
        """Give the head its learned weights and the mask, or else the classifier."""
        if self._masking is not None:
            self._masking.is_on = is_learning
        if self._head is None or not self.is_active:
            return
        if is_learning:
            self._prediction.take_out(features.head_named(strategy.model, self._head))
        else:
            self.attach(strategy.model)
        plugin = _projection_in(strategy)
        if plugin and self._head not in plugin.core.protection.exemptions:
            plugin.core.protection.drift.mark_again()  # a model's only layer stays projected

    def _classes_to_learn(self, strategy: SupervisedTemplate) -> set[int]:
        experience = strategy.experience
        if is_online(experience) and experience.access_task_boundaries:
            classes = classes_of(experience.origin_experience)
        else:
            classes = classes_in(strategy.adapted_dataset) or classes_of(experience)
        if not classes:
            raise InputError(
                "ClassIncrementalPlugin needs class labels, but this experience lists none. Give "
                "its data set the attribute `targets`, with whole numbers from 0."
            )
        return classes

    def _linear_layer(self, model: nn.Module) -> nn.Linear | None:
        assert self._head is not None
        head = features.head_named(model, self._head)
        head = head.classifier if isinstance(head, IncrementalClassifier) else head
        return head if isinstance(head, nn.Linear) else None

    def _drift_ridge(self, strategy: SupervisedTemplate) -> float | None:
        """Return the penalty, or ``None`` for no correction.

        The drift is fitted on new examples. Where a projection holds the old ones' features and
        lets the new ones' move, correcting the old statistics would make them wrong.
        """
        if not isinstance(ridge := self.settings.drift_ridge, str):
            return ridge
        if (plugin := _projection_in(strategy)) is None:
            return AUTOMATIC_RIDGE
        protection, method = plugin.core.protection, plugin.core.protection.method
        frees_norms = type(method).model_fields["hold_norms"].default and not method.hold_norms
        is_partial = frees_norms or set(method.exclude) - {self._head}
        is_soft = not protection.is_hard or isinstance(protection.rule, Decoupled)
        is_moved = plugin.core.extensions.moves_old_outputs
        return AUTOMATIC_RIDGE if is_partial or is_soft or is_moved else None

    def _look_ahead(self, strategy: SupervisedTemplate, new: set[int]) -> None:
        """Take the features or the weights before training, if a setting needs them."""
        assert self._head is not None
        scale = self.settings.imprint_scale if new else None
        corrects = self._drift_ridge(strategy) is not None and self._finished is not None
        if is_online(strategy.experience):
            if corrects and self._earlier is None:
                tensors = tensors_of(strategy.model).items()
                self._earlier = {name: each.detach().to("cpu", copy=True) for name, each in tensors}
            return
        if not (scale or corrects):
            return
        chunks = features.labelled_features(strategy, [strategy.adapted_dataset], self._head)
        before, labels = map(torch.cat, zip(*chunks, strict=True))
        self._before = before if corrects else None
        if scale:
            is_new = torch.isin(labels, labels.new_tensor(sorted(new)))
            _imprint(self._linear_layer(strategy.model), before[is_new], labels[is_new], scale)

    def _measure(self, strategy: SupervisedTemplate) -> None:
        """Predict by the finished statistics and those of the data that has trained since."""
        if not self._is_stale or self._head is None:
            return
        datasets = [each for each in (*self._backlog.datasets, self._dataset) if each is not None]
        if not datasets:  # training was interrupted, and has begun again
            self._predict_by(self._finished)
            return
        present, strategy.experience = strategy.experience, self._experience
        try:
            before = self._features_before(strategy, datasets)
            chunks: Any = features.labelled_features(strategy, datasets, self._head)
            chunks = chunks if before is None else list(chunks)
            parts = (ClassStatistics.of(x, y, self.settings.name == "lda") for x, y in chunks)
            new, old = reduce(ClassStatistics.merged, parts), self._finished
        finally:
            strategy.experience = present
        # A strategy such as Cumulative trains on the old examples again, and they count only once.
        has_more = self._dataset is not None and len(self._dataset) > len(self._experience.dataset)
        if old is not None and not (has_more and new.includes(old)):
            if before is not None and (ridge := self._drift_ridge(strategy)):
                after = torch.cat([each for each, _ in chunks])
                old = old.mapped(drift_map(before, after, ridge))
            new = old.merged(new)
        self._predict_by(new)

    def _features_before(self, strategy: SupervisedTemplate, datasets: list[Any]) -> Tensor | None:
        if self._earlier is None or self._head is None:
            return self._before
        earlier, tensors = self._earlier, tensors_of(strategy.model).items()
        with swapped_values(
            (each, earlier[name])
            for name, each in tensors
            if name in earlier and earlier[name].shape == each.shape  # a head may have grown
        ):
            chunks = features.labelled_features(strategy, datasets, self._head)
            return torch.cat([each for each, _ in chunks])

    def _predict_by(self, statistics: ClassStatistics | None) -> None:
        self._is_stale = False
        self._prediction.set(statistics)

    def _finish(self) -> None:
        """Keep the present statistics for good, and let go of the data."""
        self._finished = self._prediction.statistics
        self._experience = self._dataset = self._before = self._earlier = None
        self._backlog.clear()


def classifier_of(strategy: SupervisedTemplate) -> ClassIncrementalPlugin | None:
    plugins = (each for each in strategy.plugins if isinstance(each, ClassIncrementalPlugin))
    return next(plugins, None)


def _projection_in(strategy: SupervisedTemplate) -> Any:
    """Return the strategy's ``ProjectionPlugin``, which imports this module to add the plugin."""
    cores = (each for each in strategy.plugins if isinstance(getattr(each, "core", None), Core))
    return next(cores, None)


@torch.no_grad()
def _imprint(layer: nn.Linear | None, before: Tensor, labels: Tensor, scale: float) -> None:
    """Point each class's row at its mean, so that a logit is about ``scale`` times a cosine."""
    if layer is None:
        raise InputError(
            f"{setting('classifier.imprint_scale')} needs a head that is a plain linear layer. "
            "Leave it out."
        )
    statistics = ClassStatistics.of(before, labels, with_scatter=False)
    length = float(before.double().norm(dim=1).mean()) or 1.0
    rows = statistics.labels.to(layer.weight.device)
    directions = nn.functional.normalize(statistics.means, dim=1)
    layer.weight[rows] = (scale / length * directions).to(layer.weight)
    if layer.bias is not None:
        layer.bias[rows] = 0
