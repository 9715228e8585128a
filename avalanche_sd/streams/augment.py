"""The random crop and flip of the null-space papers, applied to a whole batch at once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from avalanche_sd.maths.tensors import upload


@dataclass(frozen=True, eq=False)
class CropAndFlip:
    """Shifts each image by up to ``margin`` pixels, and mirrors some of them."""

    #: The padding value, which is a black pixel after normalisation: ``[channels, 1, 1]``.
    black: Tensor
    margin: int = 4
    #: The probability that an image is mirrored.
    flips: float = 0.5

    def __call__(self, images: Tensor) -> Tensor:
        if images.ndim == 3:
            return self(images[None])[0]
        count, channels, height, width = images.shape
        padded, device = self._padded(images), images.device

        # These are drawn on the CPU, so that a seed gives the same crops on every device.
        offsets = torch.randint(2 * self.margin + 1, (2, count, 1), device="cpu")
        draws = torch.cat([offsets, torch.rand(1, count, 1, device="cpu") < self.flips])
        top, left, is_mirrored = upload(draws, device)

        rows = top + torch.arange(height, device=device)
        columns = left + torch.arange(width, device=device)
        columns = torch.where(is_mirrored.bool(), columns.flip(1), columns)
        pixels = torch.add(columns[:, None], rows[:, :, None], alpha=padded.shape[3])
        pixels = pixels.view(count, 1, -1).expand(-1, channels, -1)
        return padded.flatten(2).gather(2, pixels).view(images.shape)

    def can_give(self, image: Tensor, result: Tensor) -> bool:
        """Return whether ``result`` is one of the crops of ``image``, mirrored or not."""
        _, height, width = image.shape
        crops = self._padded(image[None])[0].unfold(1, height, 1).unfold(2, width, 1)
        mirrored = result.flip(2)
        results = {0.0: [result], 1.0: [mirrored]}.get(self.flips, [result, mirrored])
        return any((crops == each[:, None, None]).all(dim=(0, 3, 4)).any() for each in results)

    def _padded(self, images: Tensor) -> Tensor:
        (count, _, height, width), margin = images.shape, self.margin
        padded = self.black.to(images).repeat(count, 1, height + 2 * margin, width + 2 * margin)
        padded[..., margin : margin + height, margin : margin + width] = images
        return padded
