"""Follows the rows of an Avalanche data set through its subsets and concatenations.

Types are compared exactly, because a subclass may load its examples in any other way.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from avalanche.benchmarks.utils.classification_dataset import lookup
from avalanche.benchmarks.utils.data import _FlatDataWithTransform
from avalanche.benchmarks.utils.flat_data import FlatData
from avalanche.benchmarks.utils.transform_groups import (
    DefaultTransformGroups,
    EmptyTransformGroups,
    TransformGroups,
)
from avalanche.benchmarks.utils.transforms import MultiParamCompose, TupleTransform
from numpy.typing import NDArray
from torch.utils.data import Subset
from torchvision.transforms import Compose

Rows = NDArray[np.int64]
_GROUPS = (TransformGroups, DefaultTransformGroups, EmptyTransformGroups)


class NotRecognised(Exception):
    """Something in a data set is not known exactly, so it must be loaded in the ordinary way."""


class Part(NamedTuple):
    """The examples of a data set that share a source and its transforms."""

    source: Any
    #: The indices of these examples in the source, and in the data set.
    rows: Rows
    places: Rows
    #: The transforms of the image, in the order in which they are applied.
    transforms: tuple[Any, ...] = ()
    #: The tables in which the label is looked up, one after the other.
    label_maps: tuple[Any, ...] = ()

    def then(self, transform: Any) -> "Part":
        """Return this part, followed by one of Avalanche's transforms of whole examples."""
        if transform is None:
            return self
        part = self
        if type(transform) is MultiParamCompose:
            for each in transform.transforms:
                part = part.then(each)
            return part
        if type(transform) is not TupleTransform or len(transform.transforms) > 2:
            raise NotRecognised
        of_image, of_label = [*transform.transforms, None, None][:2]
        part = part._replace(transforms=(*part.transforms, *flattened(of_image)))
        if of_label is None:
            return part
        if type(of_label) is not partial or of_label.func is not lookup:
            raise NotRecognised
        return part._replace(label_maps=(*part.label_maps, *of_label.args))


def parts_of(data: Any, group: str | None = None) -> list[Part]:
    """Return the parts of a data set's or an attribute's data, with the transforms of ``group``."""
    rows = np.arange(len(data))
    return list(_parts(Part(data, rows, rows), group))


def flattened(transform: Any) -> list[Any]:
    """Return the steps of a transform of images, which may be composed or ``None``."""
    if type(transform) is Compose:
        return [step for each in transform.transforms for step in flattened(each)]
    return [] if transform is None else [transform]


def _parts(whole: Part, group: str | None) -> Iterator[Part]:
    data = whole.source
    if type(data) is Subset:
        # It indexes its data set from outside, so the group does not reach what lies below it.
        yield from _parts(Part(data.dataset, _at(data.indices, whole.rows), whole.places), None)
    elif type(data) is FlatData:
        for child in _children(whole):
            yield from _parts(child, None)
    elif type(data) is _FlatDataWithTransform:
        frozen, own = data._frozen_transform_groups, data._transform_groups
        if group is None or type(frozen) not in _GROUPS or type(own) not in _GROUPS:
            raise NotRecognised
        for child in _children(whole):
            for part in _parts(child, group):
                yield part.then(frozen[group]).then(own[group])
    else:
        yield whole


def _children(whole: Part) -> Iterator[Part]:
    """Divide the rows of one of Avalanche's ``FlatData`` among the data sets that it joins."""
    data = whole.source
    rows = whole.rows if data._indices is None else _at(data._indices, whole.rows)
    starts = np.cumsum([0, *map(len, data._datasets)])
    owners = np.searchsorted(starts[1:-1], rows, side="right")
    for owner in np.unique(owners):
        own = owners == owner
        yield Part(data._datasets[owner], rows[own] - starts[owner], whole.places[own])


def _at(indices: Any, rows: Rows) -> Rows:
    return np.array([int(indices[row]) for row in rows.tolist()], dtype=np.int64)
