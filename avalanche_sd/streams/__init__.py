"""Avalanche benchmarks."""

from avalanche_sd.streams.batches import TensorBatches
from avalanche_sd.streams.classic import (
    permuted_digits,
    permuted_mnist,
    rotated_mnist,
    split_cifar100,
    split_image_folders,
    split_miniimagenet,
    split_tinyimagenet,
)
from avalanche_sd.streams.imagenet import SplitMiniImageNet

__all__ = [
    "SplitMiniImageNet",
    "TensorBatches",
    "permuted_digits",
    "permuted_mnist",
    "rotated_mnist",
    "split_cifar100",
    "split_image_folders",
    "split_miniimagenet",
    "split_tinyimagenet",
]
