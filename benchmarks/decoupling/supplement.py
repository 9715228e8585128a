"""Table 1 of the supplement to Zhao et al. (CVPR 2023): GPM+SD on CIFAR-100 in ten tasks."""

from collections.abc import Sequence
from statistics import fmean

SPACES = ("R", "R̂", "I", "Î")
#: After tasks 2 to 10, as means over AlexNet's layers.
TABLE_1 = [
    (152, 104, 7, 6),
    (199, 106, 14, 13),
    (240, 110, 24, 18),
    (280, 130, 33, 28),
    (295, 156, 45, 41),
    (333, 179, 51, 46),
    (378, 199, 58, 52),
    (444, 229, 62, 54),
    (498, 268, 67, 59),
]


def distance(dimensions: Sequence[Sequence[float]]) -> float:
    """The mean absolute difference from the table's 36 figures."""
    return fmean(
        abs(ours - theirs)
        for rows in zip(dimensions, TABLE_1, strict=True)
        for ours, theirs in zip(*rows, strict=True)
    )
