"""A pretrained Vision Transformer from timm, with one head for all classes."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_sd.errors import InputError, suggest
from avalanche_sd.maths.tensors import upload


class PretrainedViT(nn.Module):
    """Takes a benchmark's normalised images of any size, and enlarges them on the device.

    Only the head trains, and the ``trained_layers`` of the last ``trained_blocks`` blocks.

    Args:
        architecture: A name of ``timm.list_models(pretrained=True)``.
        size: The side to which images are resized. Position embeddings are interpolated to it.
        given: The mean and standard deviation by which the inputs are normalised, for pixels from
            0 to 255.
        normalise: Whether the network gets the normalisation that it was pretrained with, or
            pixels from 0 to 1, as in the published protocol.
        crop: Whether training takes a random resized crop of each image, and flips half of them.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        classes: int,
        given: tuple[Sequence[float], Sequence[float]],
        *,
        architecture: str,
        size: int = 224,
        pretrained: bool = True,
        trained_blocks: int | None = None,
        trained_layers: Collection[str] = ("qkv", "proj", "fc1", "fc2"),
        normalise: bool = True,
        crop: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = _backbone(architecture, size, pretrained).requires_grad_(False)
        self.head = nn.Linear(self.backbone.num_features, classes)
        blocks = self.backbone.blocks
        if (trained_blocks or 0) > len(blocks):
            raise InputError(f"model.trained_blocks: {architecture} has only {len(blocks)} blocks.")
        for block in blocks[0 if trained_blocks is None else len(blocks) - trained_blocks :]:
            for name, module in block.named_modules():
                if name.rpartition(".")[2] in trained_layers:
                    module.requires_grad_(True)
        if trained_layers and not any(each.requires_grad for each in blocks.parameters()):
            names = (name for name, each in blocks[-1].named_modules() if type(each) is nn.Linear)
            raise InputError(
                f"model.trained_layers: {architecture} has none of these layers, so only its head "
                f"would train. Its blocks have {', '.join(names)}. Choose another architecture."
            )

        if self.backbone.global_pool == "token" and type(blocks[-1]).__name__ == "Block":
            # Only the class token leaves the last block. So the other tokens need not be computed
            # after its attention, and a method need not protect them there.
            for module in (blocks[-1].attn.proj, blocks[-1].norm2):
                module.register_forward_pre_hook(_class_token_only)

        config = self.backbone.pretrained_cfg
        wanted = (config["mean"], config["std"]) if normalise else ([0.0], [1.0])
        mean, deviation = (torch.tensor(each).view(-1, 1, 1) / 255 for each in given)
        own_mean, own_deviation = (torch.tensor(each).view(-1, 1, 1) for each in wanted)
        self.register_buffer("mean", (own_mean - mean) / deviation)
        self.register_buffer("deviation", own_deviation / deviation)
        self.size, self.crop = size, crop

    def forward(self, x: Tensor) -> Tensor:
        x, size = (x - self.mean) / self.deviation, (self.size, self.size)
        if self.training and self.crop:
            boxes = upload(random_crops(len(x)).to(x.dtype), x.device)
            grid = nn.functional.affine_grid(boxes, [*x.shape[:2], *size], align_corners=False)
            x = nn.functional.grid_sample(x, grid, padding_mode="border", align_corners=False)
        else:
            x = nn.functional.interpolate(x, size, mode="bilinear")
        return self.head(self.backbone(x))


def _class_token_only(module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (args[0][:, :1],)


def random_crops(count: int) -> Tensor:
    """Return ``[count, 2, 3]`` affine maps: torchvision's ``RandomResizedCrop``, then a flip."""
    areas = torch.empty(count, 10).uniform_(0.08, 1)
    ratios = torch.empty(count, 10).uniform_(-math.log(4 / 3), math.log(4 / 3)).exp()
    sides = torch.stack([areas * ratios, areas / ratios], dim=2).sqrt()
    # Take the first of ten attempts that fits into the image, or else all of it.
    sides = torch.cat([sides, torch.ones(count, 1, 2)], dim=1)
    sides = sides[torch.arange(count), (sides <= 1).all(2).int().argmax(1)]
    centres = (1 - sides) * torch.empty(count, 2).uniform_(-1, 1)
    sides[:, 0] *= torch.randint(2, (count,)) * 2 - 1
    return torch.cat([sides.diag_embed(), centres[..., None]], dim=2)


def _backbone(architecture: str, size: int, pretrained: bool) -> Any:
    try:
        import timm
    except ImportError as error:
        raise InputError("A pretrained ViT needs timm: pip install 'avalanche-sd[timm]'") from error
    families = ["vit_*", "test_vit*"]
    known = [*timm.list_models(families), *timm.list_models(families, pretrained=True)]
    if architecture not in known:
        hint = suggest(architecture, known)
        raise InputError(f"model.architecture: timm has no ViT named {architecture!r}. {hint}")
    try:
        model = timm.create_model(architecture, pretrained, num_classes=0, img_size=size)
    except OSError as error:
        raise InputError(
            f"The weights of {architecture} could not be fetched ({error}). Run once with access "
            "to Hugging Face's hub, which keeps them in its cache."
        ) from error
    if size % (patch := model.patch_embed.patch_size[0]):
        raise InputError(f"model.size: should be a multiple of the patch size, {patch}.")
    return model
