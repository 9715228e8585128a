"""The random crop and flip of the null-space papers, applied to a whole batch at once."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class CropAndFlip:
    """Shifts each image by up to ``margin`` pixels, and mirrors half of them."""

    #: The padding value, which is a black pixel after normalisation: ``[channels, 1, 1]``.
    black: Tensor
    margin: int = 4

    def __call__(self, images: Tensor) -> Tensor:
        if images.ndim == 3:
            return self(images[None])[0]
        count, channels, height, width = images.shape
        margin, device = self.margin, images.device
        padded = self.black.to(images).repeat(count, 1, height + 2 * margin, width + 2 * margin)
        padded[..., margin : margin + height, margin : margin + width] = images

        # The offsets are drawn on the CPU, so that a seed gives the same crops on every device.
        top, left = torch.randint(2 * margin + 1, (2, count, 1))
        rows, columns = top + torch.arange(height), left + torch.arange(width)
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
        pixels = (rows[:, :, None] * padded.shape[3] + columns[:, None]).view(count, 1, -1)
        pixels = pixels.to(device, non_blocking=True).expand(-1, channels, -1)
        return padded.flatten(2).gather(2, pixels).view(images.shape)
