"""Linear layers."""

import torch
from torch import nn

from avalanche_sd.engine.layers.base import Layer


class Linear(Layer):
    operators = (nn.functional.linear, nn.functional.multi_head_attention_forward)


class TransposedLinear(Layer):
    """GPT-2's ``Conv1D``, which is no convolution."""

    operators = (torch.addmm,)
    transposed = True

    @staticmethod
    def suits(module: nn.Module) -> bool:
        # By name, so that transformers need not be installed. The operator proves it right.
        return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and (
            getattr(module._parameters.get("weight"), "ndim", 0) == 2
        )
