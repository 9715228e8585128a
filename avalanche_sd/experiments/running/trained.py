"""A finished run, loaded back to predict or to learn further tasks."""

import os
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models.utils import avalanche_forward
from avalanche.training.templates import SupervisedTemplate
from PIL import Image
from torch import Tensor, nn

from avalanche_sd.engine.layers.norms import uses_batch_statistics
from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.imports import (
    class_digest,
    is_import_path,
    short_name,
    summary,
)
from avalanche_sd.experiments.config.method_configs import Imported, ProjectionConfig
from avalanche_sd.experiments.config.schema import Config, Facts
from avalanche_sd.experiments.config.user_methods import build_extension, build_method
from avalanche_sd.experiments.running import catalog, classifying
from avalanche_sd.experiments.running.folder import RunFolder, read_results
from avalanche_sd.experiments.running.inputs import Picture, prepared
from avalanche_sd.methods import METHODS, Extension, Method
from avalanche_sd.methods.decoupling import SpaceDecoupling
from avalanche_sd.models.normalised import TaskNormNetwork
from avalanche_sd.plugins import ProjectionPlugin
from avalanche_sd.streams.classic import NORMALISATIONS
from avalanche_sd.streams.tasks import ClassNames
from avalanche_sd.utils.classifier_settings import ClassifierSettings
from avalanche_sd.utils.eval_mode import evaluating
from avalanche_sd.utils.variant import Variant

_BATCH_SIZE = 64


class TrainedModel(nn.Module):
    """A run's ``model`` and ``projector``. ``predict`` classifies images, and a call gives logits.

    Both take the number of the inputs' task, unless the run had no task labels or only one task.
    """

    def __init__(
        self,
        config: Config,
        checkpoint: dict[str, Any],
        class_names: ClassNames,
        model: nn.Module,
        plugins: list[Any],
    ) -> None:
        super().__init__()
        self.model, self._config, self._plugins = model, config, plugins
        self.projector = next((p.projector for p in plugins if hasattr(p, "projector")), None)
        self.tasks = len(checkpoint["accuracy_matrix"])
        self._has_labels = checkpoint.get("scenario", "task-incremental") == "task-incremental"
        #: The shape of an input. A user's benchmark may have several.
        self._shape = None
        if not isinstance(config.benchmark, Imported):
            self._shape = tuple((config.benchmark.facts or checkpoint["facts"])[0])
        self._permutations = dict(enumerate(checkpoint.get("permutations", ())))
        heads = class_names or []
        if not self._has_labels:
            heads = [[name for task in heads for name in task]]
        #: The name of each class, by its task label and its label.
        self._names = {(t, y): name for t, head in enumerate(heads) for y, name in enumerate(head)}

    @property
    def plugins(self) -> list[Any]:
        """The plugins with which an Avalanche strategy trains ``model`` on further tasks."""
        method = self._config.method
        is_whole = (
            not method.lwf if isinstance(method, ProjectionConfig) else method.name == "naive"
        )
        if self._config.plugins or not is_whole:
            raise InputError(
                "A loaded run lacks the state of a baseline, of method.lwf, or of your own "
                "strategy or plugin. To train it further, repeat its command with a higher "
                "benchmark.first_tasks."
            )
        return [*self._plugins, _TaskRecorder(self)]

    def predict(self, images: Picture | Iterable[Picture] | Tensor, task: int | None = None) -> Any:
        """Return the class of an image, or a list of the classes of several.

        Image files and PIL images are resized, normalised and, on a permuted or rotated benchmark,
        rearranged as the run's were. A tensor is taken for a batch that is prepared already. A
        class is its name if the data has names, and otherwise its label.
        """
        if isinstance(images, str | os.PathLike | Image.Image) or not isinstance(images, Iterable):
            return self.predict([images], task)[0]
        task, labels = self._label(task), []
        given: Any = self._checked(images) if isinstance(images, Tensor) else list(images)
        # Equal batches never leave one image alone, which batch statistics could not take.
        batches, weight = -(-len(given) // _BATCH_SIZE), next(self.model.parameters())
        with evaluating(self):
            for number in range(batches):
                batch = given[number * len(given) // batches : (number + 1) * len(given) // batches]
                if not isinstance(batch, Tensor):
                    batch = self._prepared(batch, task).to(weight.dtype)
                labels += self(batch.to(weight.device), task).argmax(1).tolist()
        return [self._names.get((task, label), label) for label in labels]

    def forward(self, inputs: Tensor, task: int | None = None) -> Tensor:
        inputs, task = self._checked(inputs), self._label(task)
        if len(inputs) == 1 and uses_batch_statistics(self.model):
            raise InputError(
                "This model normalises by each batch's own statistics, so it cannot classify one "
                "example. Pass a batch of mixed classes, or train it again: our networks keep "
                "running statistics, but did not in version 0.1."
            )
        labels = torch.full((len(inputs),), task, device=inputs.device)
        try:
            with self.projector.task(task) if self.projector else nullcontext():
                return avalanche_forward(self.model, inputs, labels)
        except RuntimeError as error:
            raise InputError(
                f"The model cannot take {_described(inputs)} ({summary(error)}). Pass a batch as "
                "the run's benchmark gives it, on the model's device."
            ) from error

    def _label(self, task: int | None) -> int:
        if task is None and self._has_labels and self.tasks > 1:
            raise InputError("The run trained with task labels. Pass the inputs' task as task=.")
        if task is not None and task not in range(self.tasks):
            raise InputError(f"The run trained tasks 0 to {self.tasks - 1}, not {task!r}.")
        return int(task) if task is not None and self._has_labels else 0

    def _checked(self, inputs: Any) -> Tensor:
        if not isinstance(inputs, Tensor) or not inputs.ndim:
            wanted = "a batch tensor"
        elif self._shape and (inputs.shape[1:] != self._shape or not inputs.is_floating_point()):
            wanted = f"a normalised float batch of shape [n, {', '.join(map(str, self._shape))}]"
        else:
            return inputs
        raise InputError(
            f"The run takes {wanted}, not {_described(inputs)}. To have images prepared for it, "
            "pass their files or PIL images to predict."
        )

    def _prepared(self, images: Sequence[Picture], task: int) -> Tensor:
        # Earlier releases did not store the permutations, which all one-channel benchmarks have.
        if self._shape is None or (self._shape[0] == 1 and task not in self._permutations):
            raise InputError(
                f"The run does not record how {self._config.benchmark.name} prepares its images. "
                "Pass a batch tensor, as that benchmark gives it."
            )
        normalisation = NORMALISATIONS[self._config.benchmark.name]
        return prepared(images, self._shape, normalisation, self._permutations.get(task))

    def _add_task(self, experience: Any) -> None:
        task = max(getattr(experience, "task_labels", [0]))
        self.tasks = max(self.tasks, task + 1) if self._has_labels else self.tasks + 1
        if names := getattr(experience, "class_names", None):
            outputs = ((task, label) for label in experience.classes_in_this_experience)
            self._names |= zip(outputs, names, strict=True)
        if (examples := getattr(experience.dataset, "examples", None)) is not None:
            self._permutations[task] = examples.permutation


class _TaskRecorder(SupervisedPlugin):
    """Tells a loaded run of each further task that its model learns."""

    def __init__(self, run: TrainedModel) -> None:
        super().__init__()
        self._run = run

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._run._add_task(strategy.experience)  # noqa: SLF001

    def after_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._run.eval()


def _described(inputs: Any) -> str:
    if isinstance(inputs, Tensor):
        return f"a {inputs.dtype} tensor of shape {list(inputs.shape)}"
    return f"a {type(inputs).__name__}"


def load_run(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    method: Method | type[Method] | None = None,
    extensions: Sequence[Extension | type[Extension]] = (),
) -> TrainedModel:
    """Return the final model of the run in ``folder``, on the CPU and in evaluation mode.

    Nothing that the folder names is imported. So if the run trained a model of your own, pass a
    ``model`` of that kind, with all its heads. Likewise, pass the class of a ``method`` or of
    ``extensions`` of your own. Their settings are read from the folder. A class whose file has
    been edited since the run is refused.

    Our networks normalise by their running statistics, however the run was evaluated. For the
    papers' protocol, set ``model.batch_statistics = True`` on the result.
    """
    path = Path(folder).expanduser()
    if not (path / "results.json").exists():
        raise InputError(f"{path} holds no finished run. Pass a folder with a results.json.")
    config = Config(**documents.read(path / "run.yaml"))
    files, results = RunFolder(path, config), read_results(path / "results.json")
    checkpoint = files.load_checkpoint(or_previous=False)
    if checkpoint is None:
        raise InputError(f"{path} has no checkpoint.pt. Copy the whole folder of the run.")
    is_behind = len(checkpoint.get("accuracy_matrix", ())) < len(results["accuracy_matrix"])
    if is_behind and files.load_results() is None:
        raise InputError(f"The run in {path} has started again for more tasks. Let it finish.")
    if model is None and isinstance(config.model, Imported):
        raise InputError(f"The run trained {config.model.name}. Build one, and pass it as model=.")
    try:
        if model is None:
            with torch.random.fork_rng(devices=[]):
                facts = config.benchmark.facts or Facts(*checkpoint["facts"])
                model = catalog.build_model(config, facts, fetch=False)
            if isinstance(model, TaskNormNetwork):
                model.batch_statistics = False
        model.load_state_dict(checkpoint["model"])
        plugins: list[Any] = []
        if stored := checkpoint.get("classifier"):
            classifier = classifying.build_classifier(ClassifierSettings(**stored["settings"]))
            classifier.load_state_dict(stored["state"])
            classifier.attach(model)
            plugins.append(classifier)
        if state := checkpoint["projector"]:
            given = (method, *extensions)
            classes = [each if isinstance(each, type) else type(each) for each in given]
            plugins.append(projection := _projection(config, model, state["method"], classes))
            projection.projector.model = model
            projection.projector.load_state_dict(state)
        return TrainedModel(config, checkpoint, results.get("class_names"), model, plugins).eval()
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(
            f"The checkpoint in {path} does not fit the model ({summary(error)}). Pass a model "
            "like the one that was trained."
        ) from error


def _projection(
    config: Config, model: nn.Module, variant: str, classes: Sequence[type]
) -> ProjectionPlugin:
    """Build the run's plugin, taking the classes that the user wrote from ``classes``."""
    section = config.method
    shared: dict[str, Any] = {"seed": config.seed, "class_incremental": False}
    if isinstance(section, ProjectionConfig):
        method = build_method(section, _unedited_class(section, classes, "method="))
        return ProjectionPlugin(
            catalog.with_heads_frozen(method, config, model),
            decoupling=section.decoupling,
            extensions=[
                build_extension(each, _unedited_class(each, classes, "extensions=[...]"))
                for each in section.extensions
            ],
            **shared,
        )
    name, decoupled = Variant.parse(variant)  # the user's own strategy or plugin made the projector
    return ProjectionPlugin(
        name if name in METHODS else _class_named(name, classes, "method="),
        decoupling=SpaceDecoupling() if decoupled else None,
        extensions=[kind for kind in classes if issubclass(kind, Extension)],
        **shared,
    )


def _unedited_class(section: Any, classes: Sequence[type], argument: str) -> Any:
    """Return the user's class that a section names, or ``None`` if it names a shipped one."""
    if not is_import_path(section.name):
        return None
    kind = _class_named(short_name(section.name), classes, argument)
    if section.code not in (None, class_digest(kind, section.name)):
        raise InputError(
            f"The code of {kind.__name__} is not that of {section.name} as the run trained it. "
            "Undo the edit, and import the class from there."
        )
    return kind


def _class_named(name: str, classes: Sequence[type], argument: str) -> Any:
    for kind in classes:
        if kind.__name__ == name:
            return kind
    raise InputError(
        f"The run trained with your class {name}, and load_run imports nothing. "
        f"Import the class, and pass it as {argument}."
    )
