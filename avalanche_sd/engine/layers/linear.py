"""Linear layers."""

import torch
from torch import nn

from avalanche_sd.engine.layers.base import Layer


class Linear(Layer):
    """An ``nn.Linear``, or a single projection inside ``nn.MultiheadAttention``."""

    operators = (nn.functional.linear, nn.functional.multi_head_attention_forward)


class TransposedLinear(Layer):
    """GPT-2's ``Conv1D``, which despite its name is a linear layer with a transposed weight."""

    operators = (torch.addmm,)
    transposed = True

    @staticmethod
    def suits(module: nn.Module) -> bool:
        # Match the class name, so that transformers need not be installed. A false match is
        # harmless, since the weight is only projected if it is seen in a call of `addmm`.
        return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and (
            getattr(module._parameters.get("weight"), "ndim", 0) == 2
        )
