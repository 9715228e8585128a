"""Recognises the chains of torchvision's transforms that can be applied to whole batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from avalanche.benchmarks.classic.cmnist import PixelsPermutation
from torch import Tensor
from torchvision.transforms import Normalize, RandomCrop, RandomHorizontalFlip, ToTensor

from avalanche_sd.streams.augment import CropAndFlip
from avalanche_sd.streams.unwrapping import NotRecognised


class Preprocessing(NamedTuple):
    """The steps that are applied to an image with pixels from 0 to 1, in this order."""

    permutation: Tensor | None
    mean: Tensor
    deviation: Tensor
    augmentation: CropAndFlip | None


def recognise(transforms: Sequence[Any], shape: Sequence[int], is_tensor: bool) -> Preprocessing:
    """Return the equivalent of ``transforms``, or raise ``NotRecognised``.

    They get images of this ``shape``, which are float32 tensors or else PIL images.
    """
    kinds = [type(transform) for transform in transforms]
    if is_tensor:  # the source has done the work of ToTensor, and a second one is an error
        kinds.insert(0, ToTensor)
    known = {ToTensor, PixelsPermutation, Normalize, RandomCrop, RandomHorizontalFlip}
    if ToTensor not in kinds or len(set(kinds) & known) != len(kinds):
        raise NotRecognised
    steps = {type(transform): transform for transform in transforms}

    permutation = None
    if PixelsPermutation in steps:
        if kinds[:2] != [ToTensor, PixelsPermutation]:
            raise NotRecognised
        permutation = torch.as_tensor(steps[PixelsPermutation].permutation, device="cpu")

    dtype = torch.float32 if is_tensor else torch.get_default_dtype()
    normalize = steps.get(Normalize)
    mean, deviation = (
        _per_channel(values, shape[0], dtype)
        for values in ((0, 1) if normalize is None else (normalize.mean, normalize.std))
    )

    crop, flip = steps.get(RandomCrop), steps.get(RandomHorizontalFlip)
    if crop is None and flip is None:
        return Preprocessing(permutation, mean, deviation, None)
    # The padding is symmetric, so it does not matter whether the crop or the flip comes first.
    is_padded_last = crop is not None and Normalize in kinds[: kinds.index(RandomCrop)]
    augmentation = CropAndFlip(
        black=torch.zeros_like(mean) if is_padded_last else -mean / deviation,
        margin=0 if crop is None else _margin(crop, shape),
        flips=0 if flip is None else flip.p,
    )
    return Preprocessing(permutation, mean, deviation, augmentation)


def _per_channel(values: Any, channels: int, dtype: torch.dtype) -> Tensor:
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if tensor.shape not in ((), (1,), (channels,)):
        raise NotRecognised
    return tensor.expand(channels).clone().view(-1, 1, 1)


def _margin(crop: RandomCrop, shape: Sequence[int]) -> int:
    """Return the padding of a crop that pads evenly with black, and keeps the image's size."""
    is_black = crop.padding_mode == "constant" and crop.fill == 0
    is_even = type(crop.padding) is int and crop.padding >= 0
    if not (is_black and is_even and tuple(crop.size) == tuple(shape[1:])):
        raise NotRecognised
    return crop.padding
