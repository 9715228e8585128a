"""The keys of a config, and their ranges. It does not import Avalanche, so errors come quickly."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from avalanche_sd.errors import InputError, suggest
from avalanche_sd.experiments.config.imports import is_import_path
from avalanche_sd.experiments.config.method_configs import (
    CONTROLS,
    Imported,
    MethodConfig,
    as_section,
    imported_method_config,
    method_configs,
    with_first_tolerance,
)
from avalanche_sd.utils.classifier_settings import ClassifierSettings, Scenario
from avalanche_sd.utils.lr_schedule import LearningRate, Schedule
from avalanche_sd.utils.settings import (
    Count,
    Integer,
    NonNegative,
    Problem,
    Real,
    Seed,
    Settings,
    SettingsError,
)
from avalanche_sd.utils.variant import Variant

VERSION = 2
#: The networks that have the key ``batch_statistics``.
TASK_NORM_MODELS = ("alexnet", "reduced-resnet18")


class Facts(NamedTuple):
    """What building a model needs to know about a benchmark."""

    shape: tuple[int, ...]
    #: The number of classes in each task, or in all if the benchmark is class-incremental.
    classes: int
    tasks: int


#: The shape of an image, and the classes to split among the tasks (``None`` if each has all ten).
BENCHMARKS: dict[str, tuple[tuple[int, ...], int | None]] = {
    "digits": ((1, 16, 16), None),
    "pmnist": ((1, 28, 28), None),
    "rmnist": ((1, 28, 28), None),
    "cifar100": ((3, 32, 32), 100),
    "miniimagenet": ((3, 84, 84), 100),
    "tinyimagenet": ((3, 64, 64), 200),
}


class PerClass(Settings):
    """The most examples of each class that a stream keeps. ``None`` keeps all."""

    train: Count | None = None
    valid: Count | None = None
    test: Count | None = None


class BenchmarkConfig(Settings):
    #: ``digits``, ``pmnist``, ``rmnist``, ``cifar100``, ``miniimagenet``, ``tinyimagenet``,
    #: ``folders`` or an import path.
    name: str
    tasks: Count  #: The number of tasks in the stream.
    first_tasks: Count | None = None  #: If set, the run stops after this many tasks.
    #: The share of the training data that is held out.
    validation: Annotated[Real, Field(ge=0, lt=1)] = 0.1
    augment: bool = False  #: Whether training images are cropped and flipped at random.
    scenario: Scenario = "task-incremental"  #: How a split benchmark labels its classes.
    #: The most examples to keep of each class, as in ``{train: 60, valid: 20, test: 30}``.
    per_class: PerClass = PerClass()
    #: The number of classes in the first class-incremental task. The others share the rest.
    first_classes: Count | None = None
    #: A list of the labels to use, or ``shuffled`` by the seed.
    class_order: tuple[Annotated[int, Field(ge=0)], ...] | Literal["shuffled"] | None = None

    @property
    def facts(self) -> Facts | None:
        """The benchmark's facts, or ``None`` if they are not known until the data is read."""
        if self.name not in BENCHMARKS:
            return None
        shape, classes = BENCHMARKS[self.name]
        classes = len(self.class_order) if isinstance(self.class_order, tuple) else classes
        heads = self.tasks if self.scenario == "task-incremental" else 1
        return Facts(shape, max(1, classes // heads) if classes else 10, self.tasks)


class FoldersConfig(BenchmarkConfig):
    size: Count = 64  #: Under ``folders``, the side to which images are squashed.


class RotatedConfig(BenchmarkConfig):
    #: Under ``rmnist``, the angle between tasks.
    degrees: Annotated[Real, Field(ge=-360, le=360)] = 30.0
    examples: Count | None = None  #: Under ``rmnist``, the training images to use, if not all.


class ImportedBenchmark(Imported):
    first_tasks: Count | None = None

    @property
    def facts(self) -> None:
        return None


class ModelConfig(Settings):
    #: ``mlp``, ``alexnet``, ``reduced-resnet18``, ``preact-resnet18``, ``vit`` or an import path.
    name: str


class ImportedModel(Imported, ModelConfig):
    pass


class MLPConfig(ModelConfig):
    hidden: tuple[Count, ...] = (100, 100)  #: The widths of the MLP's hidden layers.


class ResNetConfig(ModelConfig):
    #: A ResNet's channels in its first stage. ``None`` means the paper's.
    width: Count | None = None


class TaskNormConfig(ModelConfig):
    #: Whether AlexNet or the reduced ResNet is evaluated with each batch's own statistics.
    batch_statistics: bool = False


class ReducedResNetConfig(TaskNormConfig, ResNetConfig):
    pass


class ViTConfig(ModelConfig):
    architecture: str = "vit_base_patch16_224.augreg_in21k"  #: A ViT's name in timm.
    size: Count = 224  #: The side to which a ViT enlarges its images.
    pretrained: bool = True  #: Whether a ViT starts from pretrained weights.
    trained_blocks: Count | None = None  #: If set, only this many last blocks of a ViT train.
    #: If set, only these of ``qkv``, ``proj``, ``fc1`` and ``fc2`` train in a ViT's blocks.
    trained_layers: tuple[Literal["qkv", "proj", "fc1", "fc2"], ...] | None = None
    normalise: bool = True  #: Whether a ViT normalises pixels as in its pretraining.
    crop: bool = False  #: Whether a ViT trains on random resized crops and flips.


class TrainConfig(Schedule):
    epochs: Annotated[Integer, Field(ge=0)]  #: The most epochs on a task.
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"  #: It restarts with each task.
    momentum: Annotated[Real, Field(ge=0, lt=1)] = 0.0  #: The momentum of ``sgd``.
    lr: LearningRate  #: The learning rate with which each task starts.
    head_lr: LearningRate | None = None  #: If set, the learning rate of the heads.
    norm_lr: LearningRate | None = None  #: If set, the learning rate of the norm layers.
    weight_decay: NonNegative = 0.0  #: The weight decay. Per-task heads get none.
    batch_size: Count = 64  #: The size of a training batch.
    eval_batch_size: Count = 64  #: The size of a batch in evaluation.
    #: The type that training steps compute in.
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    #: Whether ``torch.compile`` compiles the model, anew for each task. On a CPU that can take
    #: minutes each time, and make a short run slower.
    compile: bool = False


_BENCHMARK_SECTIONS: dict[str, type[Settings]] = dict.fromkeys(BENCHMARKS, BenchmarkConfig)
_BENCHMARK_SECTIONS |= {"rmnist": RotatedConfig, "folders": FoldersConfig}
#: The sections of our networks for colour images.
_IMAGE_MODELS: dict[str, type[Settings]] = {
    "alexnet": TaskNormConfig,
    "reduced-resnet18": ReducedResNetConfig,
    "preact-resnet18": ResNetConfig,
    "vit": ViTConfig,
}
_MODEL_SECTIONS = {"mlp": MLPConfig, **_IMAGE_MODELS}


def _by_name(
    kinds: Mapping[str, type[Settings]], imported: Callable[..., Settings]
) -> BeforeValidator:
    """Return a validator that lets a section's ``name`` decide which other keys it has."""

    def choose(section: Any) -> Any:
        if not isinstance(section, dict):
            raise ValueError("should be a section of keys and values")
        name = str(section.get("name", ""))
        if is_import_path(name):
            return imported(**section)
        if imported is imported_method_config and (variant := Variant.parse(name)).decoupled:
            complaint = f"write {variant.name[:80]!r} here, and set method.decoupling=true."
            raise SettingsError([Problem(("name",), complaint)])
        if name not in kinds:
            complaint = f"{f'unknown name {name[:80]!r}' if name else 'is required'}."
            raise SettingsError([Problem(("name",), f"{complaint} {suggest(name, kinds)}")])
        return kinds[name](**section)

    return BeforeValidator(choose)


class Config(Settings):
    version: Integer = VERSION  #: The config's format.
    # This key is gone once the file is read. It is listed so that a misspelling gets a suggestion.
    extends: None = Field(default=None, exclude=True)  #: The presets or files to start from.
    seed: Seed = 0  #: It seeds the weights, the splits, the permutations and the training.
    benchmark: Annotated[
        SerializeAsAny[BenchmarkConfig | ImportedBenchmark],
        _by_name(_BENCHMARK_SECTIONS, ImportedBenchmark),
    ]
    model: Annotated[SerializeAsAny[ModelConfig], _by_name(_MODEL_SECTIONS, ImportedModel)]
    train: TrainConfig
    method: Annotated[
        SerializeAsAny[MethodConfig], _by_name(method_configs(), imported_method_config)
    ]
    #: Plugins of your own, each with an import path as its ``name``.
    plugins: tuple[Imported, ...] = ()
    #: The settings of the class-incremental classifier, or ``false`` for none.
    classifier: Annotated[ClassifierSettings | None, BeforeValidator(as_section)] = (
        ClassifierSettings()
    )

    def epochs_of(self, task: int) -> int:
        skips = self.method.name == "frozen" or (self.method.name == "first-task" and task > 0)
        return 0 if skips else self.train.epochs

    def check_method_suits(self, scenario: str) -> None:
        if self.method.name == "icarl" and scenario != "class-incremental":
            raise InputError(
                f"method.name: icarl needs a class-incremental benchmark, but this is {scenario}. "
                "Set benchmark.scenario=class-incremental, or use der or replay."
            )

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, document: dict[str, Any]) -> dict[str, Any]:
        """Fill in the defaults that depend on the config's version.

        Version 1 always evaluated with batch statistics, had no classifier for an imported
        benchmark, and had another tolerance for SD. A config without a version is of today's.
        """
        model, is_first = document.get("model"), document.get("version") in (1, "1")
        benchmark = section if isinstance(section := document.get("benchmark"), dict) else {}
        if isinstance(model, dict) and model.get("name") in TASK_NORM_MODELS:
            model = {"batch_statistics": is_first} | model
            if benchmark.get("scenario") == "class-incremental":
                model["batch_statistics"] = False  # a test batch would give its task away
            document = document | {"model": model}
        if is_first and is_import_path(str(benchmark.get("name"))):
            document = {"classifier": None} | document
        if is_first and "method" in document:
            document = document | {"method": with_first_tolerance(document["method"])}
        return document | {"version": VERSION} if is_first else document

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version != VERSION:
            raise InputError(
                f"this release reads 1 to {VERSION}, not {version}. Upgrade avalanche-sd."
            )
        return version

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if isinstance(self.benchmark, BenchmarkConfig):
            _check_benchmark(self.benchmark, self.model.name, self.train)
            self.check_method_suits(self.benchmark.scenario)
        if self.model.name in _IMAGE_MODELS:
            sizes: dict[str, int | None] = {"train.batch_size": self.train.batch_size}
            if getattr(self.model, "batch_statistics", False):
                sizes["train.eval_batch_size"] = self.train.eval_batch_size
                sizes["method.samples"] = getattr(self.method, "samples", None)
            for key, size in sizes.items():
                if size == 1:
                    raise InputError(
                        f"{key}: should be at least 2, for {self.model.name}'s BatchNorm."
                    )
        _check_scenario(self)
        _check_training(self.train)
        tasks = self.benchmark.first_tasks or getattr(self.benchmark, "tasks", 0)
        if self.method.name == "cumulative" and self.train.batch_size < tasks:
            raise InputError(
                f"train.batch_size: cumulative puts every task in each batch, so it should be at "
                f"least {tasks}."
            )
        return self


def _check_training(train: TrainConfig) -> None:
    if train.momentum and train.optimizer != "sgd":
        raise InputError(
            f"train.momentum: only sgd takes it, and {train.optimizer} has moments of its own. "
            "Set it to 0, or set train.optimizer=sgd."
        )
    if train.warmup > train.epochs > 0:
        raise InputError(
            f"train.warmup: should be at most train.epochs, {train.epochs} (got {train.warmup:g})."
        )


def _check_scenario(config: Config) -> None:
    scenario = getattr(config.benchmark, "scenario", None)  # an imported one's is in its data
    if scenario == "task-incremental" or not config.classifier:
        if config.method.name in CONTROLS:
            raise InputError(
                f"method.name: {config.method.name} leaves tasks untrained, so it needs a "
                "class-incremental benchmark and its classifier."
            )
        if not config.train.epochs:
            raise InputError(
                "train.epochs: should be greater than or equal to 1, unless a class-incremental "
                "run predicts by its classifier (got 0)."
            )
    if config.model.name == "vit" and scenario != "class-incremental":
        raise InputError(
            "model.name: vit has one head for all classes. Use it on one of our split benchmarks, "
            "with benchmark.scenario=class-incremental."
        )
    if scenario != "class-incremental":
        return
    if config.benchmark.name in BENCHMARKS and BENCHMARKS[config.benchmark.name][1] is None:
        raise InputError(
            f"benchmark.scenario: every task of {config.benchmark.name} has the same classes, so "
            "it cannot be class-incremental. Choose a benchmark that splits its classes."
        )
    if config.method.name == "trgp":
        raise InputError(
            "method.name: trgp needs task labels, which a class-incremental benchmark lacks. Use "
            "gpm or sgp."
        )


def _check_benchmark(benchmark: BenchmarkConfig, model: str, train: TrainConfig) -> None:
    if (benchmark.first_tasks or 0) > benchmark.tasks:
        raise InputError(
            f"benchmark.first_tasks: should be at most benchmark.tasks, {benchmark.tasks} "
            f"(got {benchmark.first_tasks})."
        )
    if train.needs_validation and not benchmark.validation:
        raise InputError(
            "benchmark.validation: should be above 0, since train.schedule=plateau and "
            "train.keep=best need validation data."
        )
    if benchmark.first_classes and benchmark.scenario != "class-incremental":
        raise InputError(
            "benchmark.first_classes: the heads of a task-incremental network are all of one size. "
            "Set benchmark.scenario=class-incremental, or leave it out."
        )
    if benchmark.facts is None:
        return
    if benchmark.class_order is not None and BENCHMARKS[benchmark.name][1] is None:
        raise InputError(
            f"benchmark.class_order: every task of {benchmark.name} has all classes. Leave it out."
        )
    has_colour = benchmark.facts.shape[0] == 3
    if benchmark.augment and not has_colour:
        raise InputError(
            "benchmark.augment: permuted or rotated pixels cannot be cropped. Set it false."
        )
    fits = benchmark.name == "cifar100" if model == "alexnet" else has_colour
    if model in _IMAGE_MODELS and not fits:
        remedy = "reduced-resnet18 or preact-resnet18" if has_colour else "mlp"
        raise InputError(f"model.name: {model} cannot take {benchmark.name}. Use {remedy}.")
