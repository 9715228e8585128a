"""The papers' benchmarks, a small one that needs no download, and one of your own images.

Experience ``t`` has task label ``t``. ``validation`` is the share of training data that goes to
``valid_stream``; at 0 there is none. ``seed`` leaves the global generators alone. ``data`` is a
data set's folder or archive, or a folder that holds it.

A split benchmark cuts ``class_order`` into tasks, each of which numbers its classes from 0.
``augment`` crops and flips its training images.
"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from avalanche.benchmarks.scenarios import CLScenario
from pydantic import Field

from avalanche_sd.data import cifar, miniimagenet, tinyimagenet
from avalanche_sd.data.digits import load_digits
from avalanche_sd.data.folders import ImageFolders
from avalanche_sd.data.locate import Location
from avalanche_sd.data.mnist import MNIST
from avalanche_sd.streams.tasks import Normalisation, class_groups, permute_pixels, split_classes
from avalanche_sd.utils.settings import Count, Real, Seed, Settings

IMAGENET = Normalisation((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))


class _Arguments(Settings):
    tasks: Count
    validation: Annotated[Real, Field(ge=0, lt=1)]
    seed: Seed


class _FolderArguments(_Arguments):
    size: Annotated[Count, Field(le=2**16)]


def split_cifar100(
    tasks: int = 10,
    *,
    data: Location = None,
    validation: float = 0.05,
    seed: int = 0,
    class_order: Sequence[int] | None = None,
    augment: bool = False,
) -> CLScenario:
    """CIFAR-100, by default with its classes in label order. ``data=None`` downloads it."""
    _Arguments(tasks=tasks, validation=validation, seed=seed)
    order = range(cifar.CLASSES) if class_order is None else class_order
    groups = class_groups(order, tasks, "CIFAR-100", cifar.CLASSES)
    normalisation = Normalisation((125.3, 123.0, 113.9), (63.0, 62.1, 66.7))
    images = cifar.CIFAR100.load(data)
    return split_classes(images, groups, normalisation, validation, seed, augment)


def split_miniimagenet(
    tasks: int = 20,
    *,
    data: Location = None,
    validation: float = 0.02,
    seed: int = 0,
    class_order: Sequence[int] | None = None,
    augment: bool = False,
) -> CLScenario:
    """MiniImageNet, by default with its classes permuted by the seed. It needs ``data``."""
    _Arguments(tasks=tasks, validation=validation, seed=seed)
    if class_order is None:  # with the generator that TRGP's code uses
        class_order = np.random.RandomState(seed).permutation(miniimagenet.CLASSES).tolist()
    groups = class_groups(class_order, tasks, miniimagenet.TITLE, miniimagenet.CLASSES)
    images = miniimagenet.MINIIMAGENET.load(data)
    return split_classes(images, groups, IMAGENET, validation, seed, augment)


def split_tinyimagenet(
    tasks: int = 25,
    *,
    data: Location = None,
    validation: float = 0.05,
    seed: int = 0,
    class_order: Sequence[int] | None = None,
    augment: bool = False,
) -> CLScenario:
    """TinyImageNet, by default with its classes in sorted order. ``data=None`` downloads it."""
    _Arguments(tasks=tasks, validation=validation, seed=seed)
    order = range(tinyimagenet.CLASSES) if class_order is None else class_order
    groups = class_groups(order, tasks, tinyimagenet.TITLE, tinyimagenet.CLASSES)
    images = tinyimagenet.TINYIMAGENET.load(data)
    return split_classes(images, groups, IMAGENET, validation, seed, augment)


def split_image_folders(
    tasks: int,
    *,
    data: Location,
    size: int = 64,
    validation: float = 0.1,
    seed: int = 0,
    class_order: Sequence[int] | None = None,
    augment: bool = False,
) -> CLScenario:
    """Your own images, squashed to ``size`` x ``size``, by default with classes in name order.

    ``data`` holds ``<class>/*``, of which every sixth image is then test data, or
    ``train/<class>/*`` beside ``test/`` or ``val/``. The benchmark's ``class_names`` lists each
    task's classes by label.
    """
    size = _FolderArguments(tasks=tasks, validation=validation, seed=seed, size=size).size
    folders = ImageFolders.find(data)
    names = folders.classes
    order = range(len(names)) if class_order is None else class_order
    groups = class_groups(order, tasks, str(folders.source), len(names))
    benchmark = split_classes(folders.load(size), groups, IMAGENET, validation, seed, augment)
    benchmark.class_names = [[names[label] for label in group] for group in groups]
    return benchmark


def permuted_mnist(
    tasks: int = 10, *, data: Location = None, validation: float = 0.1, seed: int = 0
) -> CLScenario:
    """MNIST, with its pixels permuted anew for each task, the first included.

    ``data=None`` downloads it.
    """
    _Arguments(tasks=tasks, validation=validation, seed=seed)
    normalisation = Normalisation([0.1307 * 255], [0.3081 * 255])
    return permute_pixels(MNIST.load(data), tasks, normalisation, validation, seed)


def permuted_digits(tasks: int = 5, *, validation: float = 0.1, seed: int = 0) -> CLScenario:
    """Permuted MNIST in miniature: scikit-learn's digits, as 1 x 16 x 16 images."""
    _Arguments(tasks=tasks, validation=validation, seed=seed)
    return permute_pixels(load_digits(), tasks, Normalisation([78.0], [96.0]), validation, seed)
