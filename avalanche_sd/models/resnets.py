"""The two ResNet-18s: TRGP's reduced one, and the null-space methods' pre-activation one."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, relu

from avalanche_sd.models.heads import MultiHeadNetwork, TaskHeads
from avalanche_sd.models.normalised import TaskNormNetwork
from avalanche_sd.models.statistics import TaskNorm


class ReducedResNet18(TaskNormNetwork):
    """A narrow ResNet-18 for ``3 x size x size`` images, with a head of ``classes`` for each task.

    Its convolutions and heads have no biases. Its BatchNorm is evaluated with each task's running
    statistics. With ``batch_statistics`` it uses each batch's own, as in the papers, and a
    prediction then depends on the rest of its batch.
    """

    def __init__(
        self,
        tasks: int = 20,
        classes: int = 5,
        size: int = 84,
        width: int = 20,
        *,
        batch_statistics: bool = False,
    ) -> None:
        super().__init__()
        self.conv1, self.norm1 = _conv(3, width, 3, stride=2), TaskNorm(width)
        self.blocks = _stages(_BasicBlock, width)
        side = max(1, -(-size // 16) // 2)  # four strides of 2, each rounding up, then the pooling
        self.heads = TaskHeads(8 * width * side**2, tasks, classes)
        self.keep_statistics(tasks, momentum=0.1, batch_statistics=batch_statistics)

    def backbone(self, x: Tensor) -> Tensor:
        x = relu(self.norm1(self.conv1(_laid_out(x, self.conv1.out_channels))))
        x = self.blocks(x)
        return avg_pool2d(x, min(2, x.shape[-1])).flatten(1)


class PreActResNet18(MultiHeadNetwork):
    """A pre-activation ResNet-18 for images of any size, with a head of ``classes`` for each task.

    The heads have biases, and the convolutions do not.
    """

    def __init__(self, tasks: int = 10, classes: int = 10, width: int = 64) -> None:
        super().__init__()
        self.conv1 = _conv(3, width, 3)
        self.blocks = _stages(_PreActBlock, width)
        self.norm = nn.BatchNorm2d(8 * width)
        self.heads = TaskHeads(8 * width, tasks, classes, bias=True)

    def features(self, x: Tensor) -> Tensor:
        x = self.blocks(self.conv1(_laid_out(x, self.conv1.out_channels)))
        return relu(self.norm(x)).mean((2, 3))


class _BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = _conv(inputs, outputs, 3, stride), TaskNorm(outputs)
        self.conv2, self.norm2 = _conv(outputs, outputs, 3), TaskNorm(outputs)
        self.shortcut = nn.Sequential()
        if stride != 1:
            self.shortcut.extend([_conv(inputs, outputs, 1, stride), TaskNorm(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return relu(self.norm2(self.conv2(relu(self.norm1(self.conv1(x))))) + self.shortcut(x))


class _PreActBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, outputs, 3, stride)
        self.norm2, self.conv2 = nn.BatchNorm2d(outputs), _conv(outputs, outputs, 3)
        self.shortcut = _conv(inputs, outputs, 1, stride) if stride != 1 else None

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm1(x)  # the authors' identity path starts after the norm, not before it
        active = relu(x)
        skipped = x if self.shortcut is None else self.shortcut(active)
        return self.conv2(relu(self.norm2(self.conv1(active)))) + skipped


def _stages(block: Callable[[int, int, int], nn.Module], width: int) -> nn.Sequential:
    """Build four stages of two blocks. Stages 2 to 4 halve the resolution and double the width."""
    blocks = [block(width, width, 1), block(width, width, 1)]
    for wide in (2 * width, 4 * width, 8 * width):
        blocks += [block(wide // 2, wide, 2), block(wide, wide, 1)]
    return nn.Sequential(*blocks)


def _laid_out(x: Tensor, width: int) -> Tensor:
    """Convert ``x`` to the faster channels-last format, unless the network is too narrow for it.

    With fewer than 16 channels in that format, oneDNN's strided 1 x 1 convolution writes past its
    buffer, and crashes or gives wrong gradients.
    """
    return x.contiguous(memory_format=torch.channels_last) if width >= 16 else x.contiguous()


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
