"""Searches an autograd graph for linear layers whose whole gradient is one product ``δᵀ X``.

``X`` is the layer's input, and ``δ`` is the gradient with respect to its output.
"""

from typing import Any, NamedTuple

from torch import Tensor

#: The nodes of ``F.linear``, with the name under which each saves its input.
_SAVED_INPUT = {"MmBackward0": "self", "AddmmBackward0": "mat1"}


class Product(NamedTuple):
    """The autograd node of one ``F.linear`` call, and the parameters that it uses."""

    node: Any
    #: The weight, and the bias if the node adds one.
    parameters: list[Tensor]
    #: The name under which the node has saved its input ``X``.
    saved: str

    @property
    def inputs(self) -> Tensor:
        return getattr(self.node, f"_saved_{self.saved}")

    @property
    def slot(self) -> Any:
        """The ``SavedTensor`` that holds ``inputs``, on which hooks can be registered."""
        return getattr(self.node, f"_raw_saved_{self.saved}")


def sole_products(loss: Tensor) -> list[Product]:
    """Return the ``F.linear`` calls whose parameters affect the loss through that call only."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    uses: dict[Any, int] = {None: 2}
    for node in nodes:  # the list grows while it is read
        for source, _ in node.next_functions:
            if source in uses:
                uses[source] += 1
            else:
                uses[source] = 1
                nodes.append(source)

    def through(node: Any, name: str) -> Any:
        is_passed = uses[node] == 1 and type(node).__name__ == name
        return node.next_functions[0][0] if is_passed else node

    products = []
    for node in nodes:
        if (saved := _SAVED_INPUT.get(type(node).__name__)) is None:
            continue
        *bias, _, transposed = [source for source, _ in node.next_functions]
        if (weight := through(transposed, "TBackward0")) is transposed:
            continue
        # Autocast puts a cast between each parameter and the product.
        leaves = [through(each, "ToCopyBackward0") for each in (weight, *bias)]
        is_unscaled = not bias or node._saved_alpha == node._saved_beta == 1
        if is_unscaled and all(uses[leaf] == 1 and hasattr(leaf, "variable") for leaf in leaves):
            products.append(Product(node, [leaf.variable for leaf in leaves], saved))
    return products
