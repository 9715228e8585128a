"""A finished run, loaded back for prediction."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from avalanche.models.utils import avalanche_forward
from torch import Tensor, nn

from avalanche_sd.engine.layers.norms import uses_batch_statistics
from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.imports import is_import_path, short_name, summary
from avalanche_sd.experiments.config.method_configs import Imported, ProjectionConfig
from avalanche_sd.experiments.config.schema import Config, Facts
from avalanche_sd.experiments.config.user_methods import build_extension, build_method
from avalanche_sd.experiments.running import catalog, classifying
from avalanche_sd.experiments.running.folder import RunFolder
from avalanche_sd.methods import METHODS, Extension, Method
from avalanche_sd.methods.decoupling import SpaceDecoupling
from avalanche_sd.models.normalised import TaskNormNetwork
from avalanche_sd.projector import Projector
from avalanche_sd.utils.classifier_settings import ClassifierSettings
from avalanche_sd.utils.variant import Variant


class TrainedModel(nn.Module):
    """A run's model. Call it with inputs as the benchmark gives them, and their task's number.

    A run without task labels, such as a class-incremental one, needs no number and ignores it.
    """

    def __init__(
        self, model: nn.Module, projector: Projector | None, tasks: int, has_labels: bool = True
    ) -> None:
        super().__init__()
        self.model, self.projector, self.tasks = model, projector, tasks
        self._has_labels = has_labels

    def forward(self, inputs: Tensor, task: int | None = None) -> Tensor:
        if task is None and self._has_labels:
            raise InputError("The run trained with task labels. Pass the inputs' task as task=.")
        if task is not None and task not in range(self.tasks):
            raise InputError(f"The run trained tasks 0 to {self.tasks - 1}, not {task}.")
        task = task if task is not None and self._has_labels else 0
        if len(inputs) == 1 and uses_batch_statistics(self.model):
            raise InputError(
                "This model normalises by each batch's own statistics, so it cannot classify one "
                "example. Pass a batch of mixed classes, or train it again: our networks keep "
                "running statistics, but did not in version 0.1."
            )
        labels = torch.full((len(inputs),), task, device=inputs.device)
        with self.projector.task(task) if self.projector else nullcontext():
            return avalanche_forward(self.model, inputs, labels)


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
    ``extensions`` of your own. Their settings are read from the folder.

    Our networks normalise by their running statistics, however the run was evaluated. For the
    papers' protocol, set ``model.batch_statistics = True`` on the result.
    """
    path = Path(folder).expanduser()
    if not (path / "results.json").exists():
        raise InputError(f"{path} holds no finished run. Pass a folder with a results.json.")
    config = Config(**documents.read(path / "run.yaml"))
    checkpoint = RunFolder(path, config).load_checkpoint(or_previous=False)
    if checkpoint is None:
        raise InputError(f"{path} has no checkpoint.pt. Copy the whole folder of the run.")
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
        if stored := checkpoint.get("classifier"):
            classifier = classifying.build_classifier(ClassifierSettings(**stored["settings"]))
            classifier.load_state_dict(stored["state"])
            classifier.attach(model)
        given = [each if isinstance(each, type) else type(each) for each in (method, *extensions)]
        projector = _projector(config, model, checkpoint["projector"], given)
        tasks = len(checkpoint["accuracy_matrix"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(
            f"The checkpoint in {path} does not fit the model ({summary(error)}). Pass a model "
            "like the one that was trained."
        ) from error
    has_labels = checkpoint.get("scenario", "task-incremental") == "task-incremental"
    return TrainedModel(model, projector, tasks, has_labels).eval()


def _projector(
    config: Config, model: nn.Module, state: Any, classes: Sequence[type]
) -> Projector | None:
    """Return the run's projector, taking the classes that the user wrote from ``classes``."""
    if state is None:
        return None
    section = config.method
    if isinstance(section, ProjectionConfig):
        method = build_method(section, _users_class(section.name, classes, "method="))
        projector = Projector(
            model,
            catalog.with_heads_frozen(method, config, model),
            decoupling=section.decoupling,
            extensions=[
                build_extension(each, _users_class(each.name, classes, "extensions=[...]"))
                for each in section.extensions
            ],
        )
    else:  # the user's own strategy or plugin made the projector
        name, decoupled = Variant.parse(state["method"])
        projector = Projector(
            model,
            name if name in METHODS else _users_class(f"file.py:{name}", classes, "method="),
            decoupling=SpaceDecoupling() if decoupled else None,
            extensions=[kind for kind in classes if issubclass(kind, Extension)],
        )
    projector.load_state_dict(state)
    return projector


def _users_class(name: str, classes: Sequence[type], argument: str) -> Any:
    """Return the class that an import path names, or ``None`` for the name of a shipped one."""
    if not is_import_path(name):
        return None
    for kind in classes:
        if kind.__name__ == short_name(name):
            return kind
    raise InputError(
        f"The run trained with your class {short_name(name)}, and load_run imports nothing. "
        f"Import the class, and pass it as {argument}."
    )
