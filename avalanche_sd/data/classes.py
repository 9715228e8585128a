"""Assigns labels to a data set's classes, and checks that no classes or images are missing."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from avalanche_sd.errors import InputError, abridge


def composed(name: str) -> str:
    """Normalise a name to Unicode NFC, so that names with accents compare equal across systems.

    macOS stores a letter and its accent as two code points, where other systems store one.
    """
    return unicodedata.normalize("NFC", name)


def in_label_order(found: Iterable[str]) -> list[str]:
    """Sort the distinct class names: numbers by value, and other names ignoring case."""
    return sorted(
        set(found), key=lambda name: (int(name) if name.isdecimal() else 0, name.lower(), name)
    )


def class_names(where: Path, found: Iterable[str], title: str, expected: int) -> list[str]:
    """Return the distinct class names in label order, checking that there are ``expected``."""
    names = in_label_order(found)
    if len(names) != expected:
        raise InputError(
            f"{where} has {len(names)} classes ({abridge(names)}), but {title} has {expected}. "
            "Get a complete copy."
        )
    return names


def check_counts(where: Path, labels: ArrayLike, names: Sequence[str]) -> None:
    """Raise ``InputError`` unless every class has the same, non-zero number of images."""
    counts = np.bincount(np.asarray(labels, np.int64), minlength=len(names)).tolist()
    if not any(counts):
        raise InputError(f"{where} is missing or empty. Get a complete copy.")
    usual = Counter(filter(None, counts)).most_common(1)[0][0]
    odd = [f"{name} has {n}" for name, n in zip(names, counts, strict=True) if n != usual]
    if odd:
        raise InputError(
            f"In {where}, most classes have {usual} images, but class {abridge(odd)}. "
            "Files are missing or were added; get a complete copy."
        )
