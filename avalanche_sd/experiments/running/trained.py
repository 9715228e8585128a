"""A finished run, loaded back for prediction."""

import os
from contextlib import nullcontext
from pathlib import Path

import torch
from avalanche.models.utils import avalanche_forward
from torch import Tensor, nn

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.imports import summary
from avalanche_sd.experiments.config.method_configs import Imported, ProjectionConfig
from avalanche_sd.experiments.config.schema import Config, Facts
from avalanche_sd.experiments.running import catalog
from avalanche_sd.experiments.running.folder import RunFolder
from avalanche_sd.methods.decoupling import SpaceDecoupling
from avalanche_sd.projector import Projector


class TrainedModel(nn.Module):
    """Call it with a batch of inputs, as the benchmark gives them, and their task's number."""

    def __init__(self, model: nn.Module, projector: Projector | None, tasks: int) -> None:
        super().__init__()
        self.model, self.projector, self.tasks = model, projector, tasks

    def forward(self, inputs: Tensor, task: int) -> Tensor:
        if task not in range(self.tasks):
            raise InputError(f"The run trained tasks 0 to {self.tasks - 1}, not {task}.")
        labels = torch.full((len(inputs),), task, device=inputs.device)
        with self.projector.task(task) if self.projector else nullcontext():
            return avalanche_forward(self.model, inputs, labels)


def load_run(folder: str | os.PathLike[str], model: nn.Module | None = None) -> TrainedModel:
    """The final model of the run in ``folder``, on the CPU and in evaluation mode.

    Nothing that the folder names is imported. So if the run trained a model of your own, pass a
    ``model`` of that kind, with all its heads.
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
                model = catalog.build_model(config, facts)
        model.load_state_dict(checkpoint["model"])
        projector, tasks = _projector(config, model, checkpoint), len(checkpoint["accuracy_matrix"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(
            f"The checkpoint in {path} does not fit the model ({summary(error)}). Pass a model "
            "like the one that was trained."
        ) from error
    return TrainedModel(model, projector, tasks).eval()


def _projector(config: Config, model: nn.Module, checkpoint: dict[str, object]) -> Projector | None:
    state = checkpoint["projector"]
    if not isinstance(state, dict):
        return None
    if isinstance(config.method, ProjectionConfig):
        settings = catalog.projection_settings(config, model)
        projector = Projector(model, config.method.name, **settings)
    else:  # the user's own strategy or plugin brought it
        name = state["method"].removesuffix("-sd")
        projector = Projector(
            model, name, decoupling=SpaceDecoupling() if name != state["method"] else None
        )
    projector.load_state_dict(state)
    return projector
