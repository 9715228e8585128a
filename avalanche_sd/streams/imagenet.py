"""MiniImageNet with the arguments of Avalanche's ``SplitCIFAR100``, since Avalanche has none."""

from collections.abc import Sequence
from typing import Any

from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.scenarios import CLScenario
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms

from avalanche_sd.data import miniimagenet
from avalanche_sd.data.images import Images
from avalanche_sd.data.locate import Location
from avalanche_sd.streams.classic import IMAGENET
from avalanche_sd.streams.tasks import class_groups

_EVAL = transforms.Compose(
    [
        transforms.ToTensor(),
        transforms.Normalize(*([value / 255 for value in values] for values in IMAGENET)),
    ]
)
_TRAIN = transforms.Compose(
    [transforms.RandomCrop(miniimagenet.SIDE, padding=4), transforms.RandomHorizontalFlip(), _EVAL]
)


def SplitMiniImageNet(
    n_experiences: int = 20,
    *,
    return_task_id: bool = False,
    seed: int | None = None,
    fixed_class_order: Sequence[int] | None = None,
    shuffle: bool = True,
    class_ids_from_zero_in_each_exp: bool = False,
    class_ids_from_zero_from_first_exp: bool = False,
    train_transform: Any = _TRAIN,
    eval_transform: Any = _EVAL,
    dataset_root: Location = None,
) -> CLScenario:
    """Split MiniImageNet into experiences, as a drop-in replacement for ``SplitCIFAR100``.

    The arguments have the same meaning, and the transforms receive PIL images. ``dataset_root`` is
    required. ``split_miniimagenet`` is faster, and follows the papers' protocol.
    """
    order = range(miniimagenet.CLASSES) if fixed_class_order is None else fixed_class_order
    class_groups(order, n_experiences, miniimagenet.TITLE, miniimagenet.CLASSES, least=1)
    data = miniimagenet.MINIIMAGENET.load(dataset_root)
    return nc_benchmark(
        _Pictures(data.train),
        _Pictures(data.test),
        n_experiences,
        task_labels=return_task_id,
        seed=seed,
        fixed_class_order=fixed_class_order,
        shuffle=shuffle,
        class_ids_from_zero_in_each_exp=class_ids_from_zero_in_each_exp,
        class_ids_from_zero_from_first_exp=class_ids_from_zero_from_first_exp,
        train_transform=train_transform,
        eval_transform=eval_transform,
    )


class _Pictures(Dataset[tuple[Image.Image, int]]):
    def __init__(self, images: Images) -> None:
        self._pixels, self.targets = images.pixels, images.labels.tolist()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return Image.fromarray(self._pixels[index].transpose(1, 2, 0)), self.targets[index]
