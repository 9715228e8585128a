"""Builds the benchmark, model, optimizer, strategy and plugins that a config names."""

import copy
from math import prod
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks.scenarios import CLScenario
from avalanche.core import BasePlugin
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from avalanche.models.utils import avalanche_forward
from avalanche.training import Naive
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from avalanche_sd import streams
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import imports
from avalanche_sd.experiments.config.method_configs import (
    BASELINES,
    CONTROLS,
    Imported,
    ProjectionConfig,
)
from avalanche_sd.experiments.config.schema import (
    BenchmarkConfig,
    Config,
    Facts,
    FoldersConfig,
    ImportedBenchmark,
    MLPConfig,
    RotatedConfig,
    ViTConfig,
)
from avalanche_sd.experiments.config.user_methods import build_extension, build_method
from avalanche_sd.experiments.running import online, torchrun
from avalanche_sd.experiments.running.baselines import LwF, build_baseline
from avalanche_sd.experiments.running.compiling import Compilation
from avalanche_sd.experiments.running.seeding import seed_all
from avalanche_sd.methods import Method
from avalanche_sd.methods.registry import make_method
from avalanche_sd.models import MLP, AlexNet, PreActResNet18, ReducedResNet18
from avalanche_sd.models.heads import MultiHeadNetwork, head_prefixes
from avalanche_sd.models.vit import PretrainedViT
from avalanche_sd.plugins import DistributedPlugin, MixedPrecision, ProjectionPlugin
from avalanche_sd.protocol import TrainingProtocol, parameter_groups
from avalanche_sd.streams.classic import NORMALISATIONS
from avalanche_sd.streams.fingerprint import fingerprint
from avalanche_sd.streams.tasks import thinned
from avalanche_sd.utils.eval_mode import evaluating
from avalanche_sd.utils.lr_schedule import Schedule

_SPLITS = {
    "cifar100": streams.split_cifar100,
    "miniimagenet": streams.split_miniimagenet,
    "tinyimagenet": streams.split_tinyimagenet,
}


def build_benchmark(config: Config, data: Path | None) -> CLScenario:
    section = config.benchmark
    if isinstance(section, ImportedBenchmark):
        return _imported_benchmark(config, section, data)
    return thinned(_own_benchmark(config, section, data), section.per_class.model_dump())


def _own_benchmark(config: Config, section: BenchmarkConfig, data: Path | None) -> CLScenario:
    arguments: dict[str, Any] = {"validation": section.validation, "seed": config.seed}
    if isinstance(section, RotatedConfig):
        arguments |= {"degrees": section.degrees, "examples": section.examples}
        return streams.rotated_mnist(section.tasks, data=data, **arguments)
    if section.name == "digits":
        return streams.permuted_digits(section.tasks, **arguments)
    if section.name == "pmnist":
        return streams.permuted_mnist(section.tasks, data=data, **arguments)
    arguments |= {"data": data, "augment": section.augment, "scenario": section.scenario}
    arguments |= {"class_order": section.class_order, "first_classes": section.first_classes}
    if isinstance(section, FoldersConfig):
        if data is None:
            raise InputError("The benchmark 'folders' needs your images. Pass them with --data.")
        return streams.split_image_folders(section.tasks, size=section.size, **arguments)
    return _SPLITS[section.name](section.tasks, **arguments)


def facts_of(benchmark: CLScenario) -> Facts:
    datasets = [experience.dataset for experience in benchmark.train_stream]
    classes = 1 + max(int(label) for dataset in datasets for label in dataset.targets.uniques)
    return Facts(tuple(datasets[0].eval()[0][0].shape), classes, len(datasets))


def build_model(config: Config, facts: Facts, fetch: bool = True) -> nn.Module:
    """Build the model on the CPU, with weights that follow from the seed.

    Without ``fetch``, pretrained weights are left out, for a caller that needs none or has its own.
    """
    section, (shape, classes, tasks) = config.model, facts
    torch.default_generator.manual_seed(config.seed)  # `load_run` must not reseed the user's GPUs
    if isinstance(section, Imported):
        return imports.call("model", section.name, section.arguments, nn.Module)
    if isinstance(section, MLPConfig):
        return MLP(prod(shape), classes, section.hidden)
    options = section.model_dump(exclude={"name"}, exclude_none=True)
    if isinstance(section, ViTConfig):
        options["pretrained"] &= fetch
        return PretrainedViT(classes, NORMALISATIONS[config.benchmark.name], **options)
    tasks = 1 if _has_one_head(config) else tasks
    if section.name == "alexnet":
        return AlexNet(tasks, classes, size=shape[-1], **options)
    if section.name == "reduced-resnet18":
        return ReducedResNet18(tasks, classes, size=shape[-1], **options)
    return PreActResNet18(tasks, classes, **options)


def _has_one_head(config: Config) -> bool:
    return getattr(config.benchmark, "scenario", None) == "class-incremental"


def build_optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    train = config.train
    groups: Any = parameter_groups(model, head_lr=train.head_lr, norm_lr=train.norm_lr)
    if isinstance(config.model, Imported) and not (train.head_lr or train.norm_lr):
        groups = model.parameters()  # with several groups, Avalanche may not place a new head
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups, train.lr, train.momentum, weight_decay=train.weight_decay)
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[train.optimizer]
    return kind(groups, train.lr, weight_decay=train.weight_decay)


def build_strategy(
    config: Config, facts: Facts, device: torch.device, evaluator: Any
) -> SupervisedTemplate:
    torch.manual_seed(config.seed)
    model, train, method = build_model(config, facts).to(device), config.train, config.method
    arguments: dict[str, Any] = {
        "model": model,
        "optimizer": build_optimizer(config, model),
        "criterion": nn.CrossEntropyLoss(),
        "train_epochs": train.epochs,
        "train_mb_size": train.batch_size // torchrun.processes(),
        "eval_mb_size": train.eval_batch_size,
        "device": device,
        "evaluator": evaluator,
        "plugins": [
            imports.call("plugins", each.name, each.arguments, BasePlugin)
            for each in config.plugins
        ],
    }
    if isinstance(method, Imported):
        return imports.call("method", method.name, arguments | method.arguments, SupervisedTemplate)
    if method.name in CONTROLS:
        return Naive(**arguments)
    if method.name in BASELINES:
        return build_baseline(method, arguments)
    assert isinstance(method, ProjectionConfig)
    plugin = ProjectionPlugin(
        with_heads_frozen(build_method(method), config, model),
        decoupling=method.decoupling,
        extensions=[build_extension(section) for section in method.extensions],
        seed=config.seed,
    )
    plugin.projector.model = model  # this checks the settings against it
    distillation = [LwF(**method.lwf.model_dump())] if method.lwf else []
    strategy = Naive(**arguments | {"plugins": [*arguments["plugins"], *distillation, plugin]})
    strategy.projector = plugin.projector  # as in our own strategies, for the user's plugins
    return strategy


def with_heads_frozen(method: Method, config: Config, model: nn.Module) -> Method:
    """Return the method, set to freeze each finished task's head where no later task uses it.

    A frozen head needs no basis, so the state stops growing with the number of tasks.
    """
    is_ours = not (config.plugins or isinstance(config.benchmark, ImportedBenchmark))
    has_heads = isinstance(model, MultiHeadNetwork) and not _has_one_head(config)
    if method.include is not None or not (is_ours and has_heads):
        return method
    heads = head_prefixes(model)
    backbone = [name for name in find_layers(model) if not name.startswith(heads)]
    return make_method(method, include=backbone)


def build_plugins(config: Config, benchmark: CLScenario) -> list[Any]:
    schedule = {key: getattr(config.train, key) for key in Schedule.model_fields}
    validation = None if online.pieces_of(benchmark) else benchmark.streams.get("valid")
    protocol = TrainingProtocol(validation, **schedule)
    plugins = [DistributedPlugin(), streams.TensorBatches(), protocol]
    if config.train.precision != "float32":
        plugins.append(MixedPrecision(getattr(torch, config.train.precision)))
    return [Compilation(), *plugins] if config.train.compile else plugins


def try_out(strategy: SupervisedTemplate, benchmark: CLScenario) -> None:
    """Run one batch of each task, to check that a user's model and data fit each other."""
    model = copy.deepcopy(strategy.model)
    for number, experience in enumerate(benchmark.train_stream):
        dataset = experience.dataset.eval()
        try:
            avalanche_model_adaptation(model, experience)
            batch = [part.to(strategy.device) for part in dataset.collate_fn([dataset[0]] * 2)]
            with evaluating(model.to(strategy.device)):
                labelled = hasattr(experience, "task_labels")
                output = (
                    avalanche_forward(model, batch[0], batch[-1]) if labelled else model(batch[0])
                )
            outputs, label = output.shape[1], int(max(dataset.targets.uniques))
        except Exception as error:
            raise InputError(
                f"model: it cannot take the batches of task {number + 1} "
                f"({imports.summary(error)}). Choose a model that fits the benchmark."
            ) from error
        if outputs <= label:
            raise InputError(
                f"model: it has {outputs} outputs, but task {number + 1} has the label {label}. "
                "Widen its head."
            )


def _imported_benchmark(
    config: Config, section: ImportedBenchmark, data: Path | None
) -> CLScenario:
    seed_all(config.seed)
    offers = {"seed": config.seed} | (dict.fromkeys(["data", "dataset_root"], data) if data else {})
    benchmark = imports.call("benchmark", section.name, section.arguments, CLScenario, offers)
    benchmark = online.with_whole_tasks(benchmark, config)
    train, test = (len(benchmark.streams.get(name, ())) for name in ("train", "test"))
    if not max(1, section.first_tasks or 0) <= train <= test:
        raise InputError(
            f"benchmark: {section.name} has {train} training and {test} test experiences. It "
            "needs one of each for every task, and at least benchmark.first_tasks."
        )
    if not hasattr(benchmark, "source"):
        benchmark.source = {
            "layout": "imported",
            "sha256": fingerprint([*benchmark.train_stream, *benchmark.test_stream]),
        }
    return benchmark
