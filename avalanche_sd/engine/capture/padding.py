"""Leaves padding tokens out of the covariances, if they affect no real token's output."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from avalanche_sd.engine.batches.runner import BY_PRODUCTS, BatchRunner, logits_of
from avalanche_sd.engine.capture.observer import Observer, Use
from avalanche_sd.engine.layers import find_layers
from avalanche_sd.errors import ProjectionWarning
from avalanche_sd.utils.nested import tensors_in


class Padding:
    """Decides whether the padding tokens of a batch can be ignored.

    A mask is matched to a layer's input by shape alone, which may be wrong. So each new mask shape
    is tested, by perturbing the masked positions. If that changes the outputs, it warns, and all
    tokens are protected from then on.
    """

    def __init__(self, runner: BatchRunner) -> None:
        self._runner = runner
        self._harmless_shapes: set[torch.Size] = set()
        self._matters = False

    def mask_of(self, batch: Any) -> Tensor | None:
        """Return a mask that is true at the real tokens, or ``None`` to keep all tokens."""
        mask = None if self._matters else self._runner.real_tokens(batch)
        if mask is None or mask.all():
            return None
        if mask.shape not in self._harmless_shapes and not self._is_harmless(batch, mask):
            self._matters = True
            warnings.warn(
                "The tokens that the mask calls padding change the model's other outputs, so "
                "they are protected too. Check that the model gets the mask, and pools by it.",
                ProjectionWarning,
                stacklevel=2,
            )
            return None
        self._harmless_shapes.add(mask.shape)
        return mask

    @torch.no_grad()
    def _is_harmless(self, batch: Any, mask: Tensor) -> bool:
        """Whether perturbing each layer's input at the padding leaves the real outputs alone."""

        def scramble(use: Use) -> Tensor:
            real = real_rows(mask, use.input) if use.layer.takes_tokens else None
            if real is None:
                return use.input
            return use.input.where(real[..., None], 2 * use.input.flip(-1) + 1)

        # Perturb frozen layers too: a zero-initialised adapter would not pass the change on.
        model, outputs = self._runner.model, []
        for visit in (lambda use: use.input, scramble):
            with Observer(model, find_layers(model).values(), visit).watching():
                outputs.append(_at_real_tokens(self._runner.output(batch), mask))
        return not any(
            (second - first).norm() > 1e-5 * first.norm()
            for first, second in zip(*outputs, strict=True)
        )


def real_rows(mask: Tensor, tokens: Tensor) -> Tensor | None:
    """Reshape the mask to match the leading axes of ``tokens``, or return ``None`` if it cannot.

    The mask may match as it is, transposed or flattened. A square mask matches in both
    orientations, and then a position counts as real if it is real in either.
    """
    fits = [each for each in (mask, mask.T, mask.flatten()) if each.shape == tokens.shape[:-1]]
    return (fits[0] | fits[-1]).to(tokens.device) if fits else None


def _at_real_tokens(output: Any, mask: Tensor) -> list[Tensor]:
    """Return the output's tensors, without the padding positions where the mask matches them."""
    if isinstance(output, Mapping):
        output = [value for key, value in output.items() if key not in BY_PRODUCTS]
    selected = []
    for tensor in list(tensors_in(output)) or [logits_of(output)]:
        tokens = tensor[..., None] if tensor.shape == mask.shape else tensor
        real = real_rows(mask, tokens)
        selected.append((tokens if real is None else tokens[real]).float())
    return selected
