"""Decodes a single image file into RGB pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from avalanche_sd.errors import InputError

# Only these formats are allowed, because Pillow runs external programs to decode some others.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")


def as_stored(content: bytes, name: Path) -> Image.Image:
    """Decode an image as the benchmarks' own loaders do, with a plain conversion to RGB."""
    with _opened(content, name) as image:
        return image.convert("RGB")


def as_shown(content: bytes, name: Path) -> Image.Image:
    """Decode an image as a viewer would show it: upright, and on white where it is transparent."""
    with _opened(content, name) as image:
        return shown(image, name)


def shown(image: Image.Image, name: Path) -> Image.Image:
    """Return an open image as ``as_shown`` would decode it. It may be turned upright in place."""
    # Damaged EXIF data can raise nearly anything, but the pixels are still usable. Transposing
    # in place keeps the rotation even if Pillow then fails to rewrite the other tags.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    image = _in_eight_bits(image, name)
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def squashed(image: Image.Image, side: int) -> NDArray[np.uint8]:
    """Resize an image to an array of shape ``[3, side, side]``, ignoring its aspect ratio.

    It is not cropped, because most published copies of the benchmarks were made without cropping.
    """
    square = image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR)
    return np.asarray(square).transpose(2, 0, 1)


@contextmanager
def _opened(content: bytes, name: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            image.load()
            yield image
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} has too many pixels to decode safely. Shrink it.") from error
    except Exception as error:  # a damaged image can raise nearly anything
        raise InputError(f"{name} is truncated or damaged. Get a fresh copy.") from error


def _in_eight_bits(image: Image.Image, name: Path) -> Image.Image:
    """Reduce a 16-bit greyscale image to its upper 8 bits, and return 8-bit images unchanged.

    Pillow's own conversion clips values at 255, which would make nearly every pixel white.
    """
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
        raise InputError(
            f"{name} holds floating-point, signed or 32-bit values, whose range is unknown. "
            "Save it with 8 or 16 bits."
        )
    return Image.fromarray((values >> 8).astype(np.uint8))
