"""Searches an autograd graph for linear layers whose whole gradient is one product ``δᵀ X``.

``X`` is the layer's input, and ``δ`` is the gradient with respect to its output.
"""

from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor

#: The nodes of ``F.linear``, with the name under which each saves its input.
_SAVED_INPUT = {"MmBackward0": "self", "AddmmBackward0": "mat1"}
_CAST = "ToCopyBackward0"


class Product(NamedTuple):
    """The autograd node of one ``F.linear`` call, and the parameters that it uses."""

    node: Any
    #: The weight, and the bias if the node adds one.
    parameters: list[Tensor]

    @property
    def inputs(self) -> Tensor:
        """The input ``X`` that the node saved for the backward pass."""
        return getattr(self.node, f"_saved_{_SAVED_INPUT[self.node.name()]}")

    @property
    def slot(self) -> Any:
        """The ``SavedTensor`` that holds ``inputs``, on which hooks can be registered."""
        return getattr(self.node, f"_raw_saved_{_SAVED_INPUT[self.node.name()]}")


def sole_products(loss: Tensor) -> list[Product]:
    """Return the ``F.linear`` calls whose parameters affect the loss through that call only."""
    uses: Counter[Any] = Counter()
    pending: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None:
                uses[node] += 1
                if uses[node] == 1:
                    pending.append(node)

    products = []
    for node in uses:
        if node.name() not in _SAVED_INPUT:
            continue
        *bias, _, transposed = (source for source, _ in node.next_functions)
        if uses[transposed] != 1 or transposed.name() != "TBackward0":
            continue
        leaves = [transposed.next_functions[0][0], *bias]
        # Autocast puts a cast between each parameter and the product.
        leaves = [
            leaf.next_functions[0][0] if uses[leaf] == 1 and leaf.name() == _CAST else leaf
            for leaf in leaves
        ]
        is_unscaled = not bias or node._saved_alpha == node._saved_beta == 1
        if is_unscaled and all(uses[leaf] == 1 and hasattr(leaf, "variable") for leaf in leaves):
            products.append(Product(node, [leaf.variable for leaf in leaves]))
    return products
