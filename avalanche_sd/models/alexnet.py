"""The GPM paper's network for CIFAR-100. It has no biases."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, max_pool2d, relu

from avalanche_sd.models.heads import MultiHeadNetwork, TaskHeads


class AlexNet(MultiHeadNetwork):
    """The five-layer AlexNet for 3 x 32 x 32 images, with a head of ``classes`` for each task.

    Its BatchNorm uses batch statistics in evaluation too, so test data must be shuffled.
    """

    def __init__(self, tasks: int = 10, classes: int = 10) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 4, bias=False)
        self.norm1 = nn.BatchNorm2d(64, track_running_stats=False)
        self.conv2 = nn.Conv2d(64, 128, 3, bias=False)
        self.norm2 = nn.BatchNorm2d(128, track_running_stats=False)
        self.conv3 = nn.Conv2d(128, 256, 2, bias=False)
        self.norm3 = nn.BatchNorm2d(256, track_running_stats=False)
        self.fc1 = nn.Linear(1024, 2048, bias=False)
        self.norm4 = nn.BatchNorm1d(2048, track_running_stats=False)
        self.fc2 = nn.Linear(2048, 2048, bias=False)
        self.norm5 = nn.BatchNorm1d(2048, track_running_stats=False)
        self.heads = TaskHeads(2048, tasks, classes)

    def features(self, x: Tensor) -> Tensor:
        # Pooling is several times faster with channels last. The weights keep the default format.
        x = x.contiguous(memory_format=torch.channels_last)
        # ReLU commutes with dropout and max pooling, so it runs last, on a quarter of the values.
        x = relu(max_pool2d(self._drop(self.norm1(self.conv1(x)), 0.2), 2))
        x = relu(max_pool2d(self._drop(self.norm2(self.conv2(x)), 0.2), 2))
        x = relu(max_pool2d(self._drop(self.norm3(self.conv3(x)), 0.5), 2))
        x = relu(self._drop(self.norm4(self.fc1(x.flatten(1))), 0.5))
        return relu(self._drop(self.norm5(self.fc2(x)), 0.5))

    def _drop(self, x: Tensor, share: float) -> Tensor:
        if not (self.training and x.is_cpu) or torch.compiler.is_compiling():
            return dropout(x, share, self.training)
        # On the CPU, PyTorch's dropout masks take a quarter of a training step. So the mask is
        # drawn by a faster NumPy generator, seeded from PyTorch's, with 16 bits per element.
        words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 4 + 1)
        draws = torch.from_numpy(words.view(np.int16))
        mask = torch.empty_like(x)
        mask.copy_(draws.as_strided(x.shape, mask.stride()))
        return x * mask.ge_((share - 0.5) * 2**16).div_(1 - share)
