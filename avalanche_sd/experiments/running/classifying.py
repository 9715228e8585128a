"""Gives a class-incremental run its classifier, or a baseline its own head if that does better."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from avalanche.benchmarks.scenarios import CLScenario
from avalanche.training.templates import SupervisedTemplate

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config.schema import BenchmarkConfig, Config
from avalanche_sd.models.normalised import TaskNormNetwork
from avalanche_sd.plugins.class_incremental.features import head_named
from avalanche_sd.plugins.class_incremental.plugin import ClassIncrementalPlugin, classifier_of
from avalanche_sd.plugins.projection import plugin_of
from avalanche_sd.protocol import validate
from avalanche_sd.streams.scenario import scenario_of
from avalanche_sd.utils.classifier_settings import ClassifierSettings


def scenario_in(config: Config, benchmark: CLScenario) -> str:
    if isinstance(config.benchmark, BenchmarkConfig):
        return config.benchmark.scenario
    return scenario_of(benchmark.train_stream)


def build_classifier(settings: ClassifierSettings) -> ClassIncrementalPlugin:
    return ClassIncrementalPlugin(settings.name, **settings.model_dump(exclude={"name"}))


def add_classifier(
    config: Config, scenario: str, strategy: SupervisedTemplate
) -> ClassIncrementalPlugin | None:
    """Add the plugin if the run should have it, and return it. The user's own takes its place."""
    config.check_method_suits(scenario)
    if projection := plugin_of(strategy):
        projection.class_incremental = False  # the config decides
    plugin = classifier_of(strategy)
    if plugin is None and scenario == "class-incremental" and config.classifier is not None:
        plugin = build_classifier(config.classifier)
        strategy.plugins.insert(strategy.plugins.index(strategy.evaluator), plugin)
    if plugin is None:
        if not config.epochs_of(1):
            raise InputError(
                f"train.epochs: every task should train, since the benchmark is {scenario}."
            )
        return None
    if plugin.settings.head is not None:
        head_named(strategy.model, plugin.settings.head)
    if isinstance(strategy.model, TaskNormNetwork) and strategy.model.batch_statistics:
        raise InputError(
            "model.batch_statistics: a test batch would give its task away, which a "
            "class-incremental run must not know. Set it false."
        )
    return plugin


def accuracy_on(strategy: SupervisedTemplate, stream: Iterable[Any], by_examples: bool) -> float:
    """Return the mean accuracy over the experiences or their examples, without any callback."""
    accuracies, sizes = [], []
    for strategy.experience in stream:  # `forward` looks there for task labels
        accuracies.append(validate(strategy, strategy.experience.dataset).accuracy)
        sizes.append(len(strategy.experience.dataset))
    return fmean(accuracies, sizes if by_examples else None)


def choose_prediction(
    strategy: SupervisedTemplate, plugin: ClassIncrementalPlugin, benchmark: CLScenario, tasks: int
) -> None:
    """Predict by the classifier or by the learned head, whichever does better on validation data.

    Without such data the training data decides. A tie goes to the classifier.
    """
    stream = benchmark.streams.get("valid", benchmark.train_stream)[:tasks]
    plugin.detach()
    own = accuracy_on(strategy, stream, by_examples=True)
    plugin.predicts = True
    plugin.before_eval(strategy)
    plugin.attach(strategy.model)
    if own > accuracy_on(strategy, stream, by_examples=True):
        plugin.predicts = False
        plugin.detach()
