"""The papers' benchmarks, a small one that needs no download, and one for your own images.

In every benchmark, experience ``t`` has task label ``t``. ``validation`` is the fraction of the
training data that goes to ``valid_stream``; at 0 there is no such stream. ``seed`` seeds a private
generator, so the global random state is not affected. ``data`` is a data set's folder or archive,
or a folder that contains it.

A split benchmark divides ``class_order`` into equal tasks, each of which numbers its classes from
0. That order may be ``"shuffled"`` by the seed, and ``first_classes`` gives the first task another
size. With ``augment=True``, the training images are randomly cropped and flipped. With
``scenario="class-incremental"``, a label is the class's place in ``class_order`` instead, and every
task label is 0. ``benchmark.class_names[t]`` lists the classes of task ``t`` in label order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from avalanche.benchmarks.scenarios import CLScenario
from pydantic import Field

from avalanche_sd.data import cifar, miniimagenet, tinyimagenet
from avalanche_sd.data.digits import load_digits
from avalanche_sd.data.folders import ImageFolders
from avalanche_sd.data.images import DataSet
from avalanche_sd.data.locate import Location
from avalanche_sd.data.mnist import MNIST
from avalanche_sd.streams.tasks import (
    Normalisation,
    class_groups,
    permute_pixels,
    rotate_images,
    split_classes,
)
from avalanche_sd.utils.classifier_settings import Scenario
from avalanche_sd.utils.settings import Count, Real, Seed, Settings

CIFAR = Normalisation((125.3, 123.0, 113.9), (63.0, 62.1, 66.7))
IMAGENET = Normalisation((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
_MNIST = Normalisation([0.1307 * 255], [0.3081 * 255])
#: How each benchmark normalises its images, by the name that a config gives it.
NORMALISATIONS = {
    "digits": Normalisation([78.0], [96.0]),
    "pmnist": _MNIST,
    "rmnist": _MNIST,
    "cifar100": CIFAR,
    "miniimagenet": IMAGENET,
    "tinyimagenet": IMAGENET,
    "folders": IMAGENET,
}
ClassOrder = Sequence[int] | Literal["shuffled"] | None


class _Arguments(Settings):
    tasks: Count
    validation: Annotated[Real, Field(ge=0, lt=1)]
    seed: Seed
    scenario: Scenario = "task-incremental"
    first_classes: Count | None = None


class _Size(Settings):
    size: Annotated[Count, Field(le=2**16)]


class _RotatedArguments(_Arguments):
    degrees: Annotated[Real, Field(ge=-360, le=360)]
    examples: Count | None


class _Classes(NamedTuple):
    """A data set that has yet to be read, so that bad arguments are refused first."""

    #: Its key in ``NORMALISATIONS``.
    name: str
    title: str
    number: int
    load: Callable[[], DataSet]


def _split(
    classes: _Classes,
    tasks: int,
    validation: float,
    seed: int,
    order: ClassOrder,
    first: int | None,
    augment: bool,
    scenario: Scenario,
) -> CLScenario:
    _Arguments(
        tasks=tasks, validation=validation, seed=seed, scenario=scenario, first_classes=first
    )
    labels: Sequence[Any] = range(classes.number) if order is None else order
    if isinstance(order, str) and order == "shuffled":  # with the generator that TRGP's code uses
        labels = np.random.RandomState(seed).permutation(classes.number).tolist()
    groups = class_groups(labels, tasks, classes.title, classes.number, first=first)
    images, normalisation = classes.load(), NORMALISATIONS[classes.name]
    return split_classes(images, groups, normalisation, validation, seed, augment, scenario)


def split_cifar100(
    tasks: int = 10,
    *,
    data: Location = None,
    validation: float = 0.05,
    seed: int = 0,
    class_order: ClassOrder = None,
    first_classes: int | None = None,
    augment: bool = False,
    scenario: Scenario = "task-incremental",
) -> CLScenario:
    """Split CIFAR-100 into tasks, by default in label order. ``data=None`` downloads it."""
    classes = _Classes("cifar100", "CIFAR-100", cifar.CLASSES, partial(cifar.CIFAR100.load, data))
    return _split(classes, tasks, validation, seed, class_order, first_classes, augment, scenario)


def split_miniimagenet(
    tasks: int = 20,
    *,
    data: Location = None,
    validation: float = 0.02,
    seed: int = 0,
    class_order: ClassOrder = None,
    first_classes: int | None = None,
    augment: bool = False,
    scenario: Scenario = "task-incremental",
) -> CLScenario:
    """Split MiniImageNet into tasks, by default with its classes permuted by the seed.

    ``data`` is required, because MiniImageNet has no official download.
    """
    load = partial(miniimagenet.MINIIMAGENET.load, data)
    classes = _Classes("miniimagenet", miniimagenet.TITLE, miniimagenet.CLASSES, load)
    order: ClassOrder = "shuffled" if class_order is None else class_order
    return _split(classes, tasks, validation, seed, order, first_classes, augment, scenario)


def split_tinyimagenet(
    tasks: int = 25,
    *,
    data: Location = None,
    validation: float = 0.05,
    seed: int = 0,
    class_order: ClassOrder = None,
    first_classes: int | None = None,
    augment: bool = False,
    scenario: Scenario = "task-incremental",
) -> CLScenario:
    """Split TinyImageNet into tasks, by default in label order. ``data=None`` downloads it."""
    load = partial(tinyimagenet.TINYIMAGENET.load, data)
    classes = _Classes("tinyimagenet", tinyimagenet.TITLE, tinyimagenet.CLASSES, load)
    return _split(classes, tasks, validation, seed, class_order, first_classes, augment, scenario)


def split_image_folders(
    tasks: int,
    *,
    data: Location,
    size: int = 64,
    validation: float = 0.1,
    seed: int = 0,
    class_order: ClassOrder = None,
    first_classes: int | None = None,
    augment: bool = False,
    scenario: Scenario = "task-incremental",
) -> CLScenario:
    """Split your own images into tasks, by default with the classes in name order.

    ``data`` holds either ``<class>/*``, in which case every sixth image is test data, or
    ``train/<class>/*`` beside ``test/`` or ``val/``. Images are resized to ``size`` x ``size``
    without cropping.
    """
    size, folders = _Size(size=size).size, ImageFolders.find(data)
    load = partial(folders.load, size)
    classes = _Classes("folders", str(folders.source), len(folders.classes), load)
    return _split(classes, tasks, validation, seed, class_order, first_classes, augment, scenario)


def permuted_mnist(
    tasks: int = 10, *, data: Location = None, validation: float = 0.1, seed: int = 0
) -> CLScenario:
    """Make tasks from MNIST, with a different pixel permutation for each, including the first.

    ``data=None`` downloads it.
    """
    _Arguments(tasks=tasks, validation=validation, seed=seed)
    return permute_pixels(MNIST.load(data), tasks, NORMALISATIONS["pmnist"], validation, seed)


def rotated_mnist(
    tasks: int = 5,
    *,
    data: Location = None,
    degrees: float = 30,
    examples: int | None = None,
    validation: float = 0.1,
    seed: int = 0,
) -> CLScenario:
    """Make tasks from MNIST, of which task ``t`` is turned anticlockwise by ``t * degrees``.

    All tasks have the same ``examples`` training images, drawn by the seed, and the validation
    data is a share of these. ``None`` takes all. ``data=None`` downloads MNIST.
    """
    own = _RotatedArguments(
        tasks=tasks, validation=validation, seed=seed, degrees=degrees, examples=examples
    )
    angles = [task * own.degrees for task in range(own.tasks)]
    images, normalisation = MNIST.load(data), NORMALISATIONS["rmnist"]
    return rotate_images(images, angles, own.examples, normalisation, validation, seed)


def permuted_digits(tasks: int = 5, *, validation: float = 0.1, seed: int = 0) -> CLScenario:
    """Make a small version of Permuted MNIST from scikit-learn's digits, as 1 x 16 x 16 images."""
    _Arguments(tasks=tasks, validation=validation, seed=seed)
    return permute_pixels(load_digits(), tasks, NORMALISATIONS["digits"], validation, seed)
