"""Turns image files and PIL images into a batch, as a run's benchmark did with its own."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from avalanche_sd.data.image_file import as_shown, shown, squashed
from avalanche_sd.errors import InputError
from avalanche_sd.streams.examples import Examples
from avalanche_sd.streams.tasks import Normalisation

Picture = str | os.PathLike[str] | Image.Image


def prepared(
    images: Sequence[Picture],
    shape: Sequence[int],
    normalisation: Normalisation,
    permutation: Tensor | None,
) -> Tensor:
    """Decode, resize, permute and normalise the images."""
    channels, side, _ = shape
    decoded = (_decoded(each).convert("L" if channels == 1 else "RGB") for each in images)
    pixels = torch.from_numpy(np.stack([squashed(each, side)[:channels] for each in decoded]))
    mean, deviation = (torch.tensor(each, device="cpu").view(-1, 1, 1) for each in normalisation)
    rows = torch.arange(len(pixels), device="cpu")
    return Examples(pixels, rows, 0, mean, deviation, permutation).batch(rows)[0]


def _decoded(image: Picture) -> Image.Image:
    if not isinstance(image, str | os.PathLike | Image.Image):
        raise InputError(
            f"predict takes image files, PIL images or a batch tensor, not {type(image).__name__}."
        )
    try:
        if isinstance(image, Image.Image):
            return shown(image.copy(), Path(getattr(image, "filename", "") or "The image"))
        return as_shown(Path(image).expanduser().read_bytes(), Path(image))
    except OSError as error:
        raise InputError(f"Cannot read an image: {error}. Pass a whole image file.") from error
