"""The GPM paper's network for CIFAR-100. It has no biases."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, max_pool2d, relu

from avalanche_sd.errors import InputError, setting
from avalanche_sd.models.heads import TaskHeads
from avalanche_sd.models.normalised import TaskNormNetwork
from avalanche_sd.models.statistics import TaskNorm

#: About this many examples of each training batch update the running statistics.
_CLEAN_EXAMPLES = 8


class AlexNet(TaskNormNetwork):
    """The five-layer AlexNet for ``3 x size x size`` images, with a head for each task.

    Its BatchNorm is evaluated with each task's running statistics. With ``batch_statistics`` it
    uses each batch's own, as in the papers, and a prediction then depends on the rest of its batch.
    """

    def __init__(
        self, tasks: int = 10, classes: int = 10, *, size: int = 32, batch_statistics: bool = False
    ) -> None:
        super().__init__()
        side = (((size - 3) // 2 - 2) // 2 - 1) // 2  # after three convolutions and poolings
        if side < 1:
            raise InputError(
                f"AlexNet needs images of at least 19 x 19 pixels (got {size}). Raise "
                f"{setting('benchmark.size')}, or use a ResNet."
            )
        self.conv1 = nn.Conv2d(3, 64, 4, bias=False)
        self.norm1 = TaskNorm(64)
        self.conv2 = nn.Conv2d(64, 128, 3, bias=False)
        self.norm2 = TaskNorm(128)
        self.conv3 = nn.Conv2d(128, 256, 2, bias=False)
        self.norm3 = TaskNorm(256)
        self.fc1 = nn.Linear(256 * side**2, 2048, bias=False)
        self.norm4 = TaskNorm(2048)
        self.fc2 = nn.Linear(2048, 2048, bias=False)
        self.norm5 = TaskNorm(2048)
        self.heads = TaskHeads(2048, tasks, classes)
        self.keep_statistics(tasks, momentum=0.05, batch_statistics=batch_statistics)

    def backbone(self, x: Tensor) -> Tensor:
        # Pooling is several times faster with channels last. The weights keep the default format.
        x = self.norm1(self.conv1(x.contiguous(memory_format=torch.channels_last)))
        if self.norm1.lent is not None and self.norm1.lent[1]:
            # Dropout would inflate the running variances up to threefold, and halve the accuracy.
            # So they come from a few examples that run without it. Autograd stays on for these, or
            # autocast would cache casts of the weights that have no gradient.
            self._later_layers(x[:: max(1, len(x) // _CLEAN_EXAMPLES)], is_clean=True)
        return relu(self._drop(self._later_layers(x, is_clean=not self.training), 0.5))

    def _later_layers(self, x: Tensor, is_clean: bool) -> Tensor:
        def drop(x: Tensor, share: float) -> Tensor:
            return x if is_clean else self._drop(x, share)

        # ReLU commutes with dropout and max pooling, so it runs last, on a quarter of the values.
        x = self.norm2(self.conv2(relu(max_pool2d(drop(x, 0.2), 2))), record=is_clean)
        x = self.norm3(self.conv3(relu(max_pool2d(drop(x, 0.2), 2))), record=is_clean)
        x = self.norm4(self.fc1(relu(max_pool2d(drop(x, 0.5), 2)).flatten(1)), record=is_clean)
        return self.norm5(self.fc2(relu(drop(x, 0.5))), record=is_clean)

    def _drop(self, x: Tensor, share: float) -> Tensor:
        if not (self.training and x.is_cpu) or torch.compiler.is_compiling():
            return dropout(x, share, self.training)
        # On the CPU, PyTorch's dropout masks take a quarter of a training step. So the mask is
        # drawn by a faster NumPy generator, seeded from PyTorch's, with 16 bits per element.
        words = np.random.SFC64(int(torch.randint(2**62, (), device="cpu"))).random_raw(
            x.numel() // 4 + 1
        )
        draws = torch.from_numpy(words.view(np.int16))
        mask = torch.empty_like(x)
        mask.copy_(draws.as_strided(x.shape, mask.stride()))
        return x * mask.ge_((share - 0.5) * 2**16).div_(1 - share)
