"""Ways of making tasks from a data set: split its classes, permute its pixels, or rotate it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from avalanche.benchmarks.scenarios import CLScenario, benchmark_from_datasets
from avalanche.benchmarks.scenarios.supervised import with_classes_timeline
from avalanche.benchmarks.scenarios.task_aware import with_task_labels
from numpy.typing import NDArray
from torchvision.transforms.functional import rotate

from avalanche_sd.data.images import DataSet, Images
from avalanche_sd.errors import InputError
from avalanche_sd.streams.augment import CropAndFlip
from avalanche_sd.streams.examples import Examples, ExamplesDataset
from avalanche_sd.utils.classifier_settings import Scenario


class Normalisation(NamedTuple):
    """The mean and standard deviation of each channel, on a scale of 0 to 255."""

    mean: Sequence[float]
    deviation: Sequence[float]


Task = dict[str, Examples]
#: For each task, the names of its classes in label order, if the data has names.
ClassNames = list[list[str]] | None


def class_groups(
    order: Sequence[int],
    tasks: int,
    title: str,
    classes: int,
    least: int = 2,
    first: int | None = None,
) -> list[list[int]]:
    """Divide the labels in ``order`` into ``tasks`` groups of at least ``least`` classes.

    They are of equal size, except that the first has ``first`` classes, if that is given.
    """
    labels = np.asarray(order).tolist()
    if not set(labels) <= set(range(classes)) or len(set(labels)) != len(labels):
        raise InputError(f"The class order should hold labels from 0 to {classes - 1}, each once.")
    if first is not None and not least <= first <= len(labels) - least:
        raise InputError(
            f"first_classes: should be from {least} to {len(labels) - least}, to leave some of "
            f"{title}'s classes for the later tasks (got {first})."
        )
    start, labels = [labels[:first]] if first else [], labels[first or 0 :]
    counts = (count for count in range(1, len(labels) // least + 1) if len(labels) % count == 0)
    if tasks not in (choices := [len(start) + count for count in counts]):
        raise InputError(
            f"{tasks} tasks cannot share {len(labels)}{' further' if first else ''} classes of "
            f"{title} evenly, with {least} or more each. "
            f"Choose from: {', '.join(map(str, choices)) or 'more classes'}."
        )
    return start + np.reshape(labels, (tasks - len(start), -1)).tolist()


def split_classes(
    data: DataSet,
    groups: Sequence[Sequence[int]],
    normalisation: Normalisation,
    validation: float,
    seed: int,
    augment: bool = False,
    scenario: Scenario = "task-incremental",
) -> CLScenario:
    """Build a benchmark with a task for each group. A class's label is its index in the group.

    In a class-incremental one the labels go on from group to group, and every task label is 0.
    """
    is_labelled = scenario == "task-incremental"
    starts = accumulate((0 if is_labelled else len(group) for group in groups), initial=0)

    def within(images: Images, group: Sequence[int], start: int) -> Images:
        matches = images.labels[:, None] == np.asarray(group)
        rows, labels = matches.nonzero()
        return Images(images.pixels[rows], start + labels)

    random = np.random.default_rng(seed)
    tasks = [
        _task(
            within(data.train, group, start),
            within(data.test, group, start),
            normalisation,
            validation,
            random,
        )
        for group, start in zip(groups, starts, strict=False)
    ]
    for task in tasks if augment else ():
        train = task["train"]
        task["train"] = replace(train, augmentation=CropAndFlip(-train.mean / train.deviation))
    names = [[data.names[label] for label in group] for group in groups] if data.names else None
    return _benchmark(tasks, data, is_labelled, names)


def thinned(benchmark: CLScenario, per_class: Mapping[str, int | None]) -> CLScenario:
    """Return a copy of our benchmark with at most ``per_class[stream]`` examples of a class."""

    def first(examples: Examples, count: int | None) -> ExamplesDataset:
        labels = examples.labels
        own = [(labels == label).nonzero()[:count, 0] for label in labels.unique()]
        rows = torch.cat(own).sort().values
        return ExamplesDataset.of(
            replace(examples, pixels=examples.pixels[rows], labels=labels[rows])
        )

    if not any(per_class.values()):
        return benchmark
    datasets = {
        name: [first(each.dataset.examples, per_class[name]) for each in stream]
        for name, stream in benchmark.streams.items()
    }
    return _assembled(datasets, benchmark.source, benchmark.class_names)


def permute_pixels(
    data: DataSet, count: int, normalisation: Normalisation, validation: float, seed: int
) -> CLScenario:
    """Build a benchmark of ``count`` tasks, each a different pixel permutation of the images."""
    random = np.random.default_rng(seed)
    plain = _task(data.train, data.test, normalisation, validation, random)
    orders = [torch.from_numpy(random.permutation(data.train.pixels[0].size)) for _ in range(count)]
    tasks = [
        {stream: replace(examples, permutation=order) for stream, examples in plain.items()}
        for order in orders
    ]
    return _benchmark(tasks, data)


def rotate_images(
    data: DataSet,
    angles: Sequence[float],
    examples: int | None,
    normalisation: Normalisation,
    validation: float,
    seed: int,
) -> CLScenario:
    """Build a benchmark with a task for each angle, from this many of the training images.

    Each pixel takes the value of its nearest source, so all tasks share one copy of the images.
    What turns in from outside the frame takes that of the top left pixel, which is background.
    """
    random, available = np.random.default_rng(seed), len(data.train.labels)
    if (examples or 0) > available:
        raise InputError(f"examples: should be at most the {available} training images there are.")
    train = data.train.take(random.permutation(available)[:examples])
    plain = _task(train, data.test, normalisation, validation, random)
    places = torch.from_numpy(
        np.arange(train.pixels[0].size, dtype=float).reshape(train.pixels.shape[1:])
    )
    sources = [rotate(places, angle).flatten().long() for angle in angles]
    tasks = [
        {stream: replace(each, permutation=source) for stream, each in plain.items()}
        for source in sources
    ]
    return _benchmark(tasks, data)


def _task(
    train: Images,
    test: Images,
    normalisation: Normalisation,
    validation: float,
    random: np.random.Generator,
) -> Task:
    """Shuffle one task's images, and divide them into its train, test and valid streams."""
    rows = random.permutation(len(train.labels))
    is_held_out = _held_out(train.labels[rows], validation)
    # The test data is shuffled too, because BatchNorm with batch statistics needs mixed classes in
    # each batch. Its order is the same for every seed.
    streams = {
        "train": train.take(rows[~is_held_out]),
        "test": test.take(np.random.default_rng(0).permutation(len(test.labels))),
    }
    if validation:
        streams["valid"] = train.take(rows[is_held_out])
    mean, deviation = (
        torch.tensor(values, device="cpu").view(-1, 1, 1) for values in normalisation
    )
    return {
        stream: Examples(torch.from_numpy(pixels), torch.from_numpy(labels), 0, mean, deviation)
        for stream, (pixels, labels) in streams.items()
    }


def _held_out(labels: NDArray[np.int64], validation: float) -> NDArray[np.bool_]:
    """Mark the first examples for validation, skipping the last example of each class."""
    # BatchNorm needs at least two examples, both for training and for validation.
    count = max(2, round(validation * len(labels))) if validation else 0
    is_spare = np.ones(len(labels), bool)
    is_spare[::-1][np.unique(labels[::-1], return_index=True)[1]] = False
    if len(labels) - count < 2 or is_spare.sum() < min(count, 2):
        raise InputError(
            f"A validation share of {validation} leaves too few of a task's {len(labels)} "
            "training examples. Lower it, or set it to 0."
        )
    return is_spare & (is_spare.cumsum() <= count)


def _benchmark(
    tasks: list[Task], data: DataSet, is_labelled: bool = True, class_names: ClassNames = None
) -> CLScenario:
    datasets = {
        stream: [
            ExamplesDataset.of(replace(task[stream], task=label if is_labelled else 0))
            for label, task in enumerate(tasks)
        ]
        for stream in tasks[0]
    }
    return _assembled(datasets, {"layout": data.layout, "sha256": data.fingerprint()}, class_names)


def _assembled(
    datasets: Mapping[str, Sequence[Any]], source: dict[str, str], class_names: ClassNames
) -> CLScenario:
    benchmark = with_task_labels(with_classes_timeline(benchmark_from_datasets(**datasets)))
    for stream in benchmark.streams.values():
        # Avalanche's own heads use the classes as an index, which fails if they are a set.
        for number, experience in enumerate(stream):
            experience.classes_in_this_experience = sorted(experience.classes_in_this_experience)
            experience.class_names = class_names[number] if class_names else None
    benchmark.source, benchmark.class_names = source, class_names
    return benchmark
