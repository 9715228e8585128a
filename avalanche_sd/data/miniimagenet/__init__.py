"""Readers for the layouts in which MiniImageNet (Vinyals et al. 2016) is distributed."""

from avalanche_sd.data.miniimagenet.layouts import MINIIMAGENET
from avalanche_sd.data.miniimagenet.splits import CLASSES, SIDE, TITLE

__all__ = ["CLASSES", "MINIIMAGENET", "SIDE", "TITLE"]
