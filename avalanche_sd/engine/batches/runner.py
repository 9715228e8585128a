"""How a user's batches reach a model, and what is read from its output."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from avalanche_sd.errors import InputError
from avalanche_sd.utils.module_tree import unwrapped
from avalanche_sd.utils.nested import map_tensors, tensors_in

Forward = Callable[[Any], Any]
Mask = Callable[[Any], Tensor | None]
Criterion = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class BatchRunner:
    """Moves batches to the model's device, and runs them.

    Without a ``forward``, a tensor or the first item of a tuple is the model's input, and a dict
    holds its keyword arguments.
    """

    model: nn.Module
    forward: Forward | None = None
    criterion: Criterion | None = None
    mask: Mask | None = None

    def output(self, batch: Any) -> Any:
        if self.forward is not None:
            return self.forward(self._moved(batch))
        inputs = self._moved(_inputs(batch))
        return self.model(**inputs) if isinstance(inputs, Mapping) else self.model(inputs)

    def loss(self, batch: Any) -> Tensor:
        targets = self.targets(batch)
        return self.loss_of(self.output(batch), targets)

    def targets(self, batch: Any) -> Any:
        targets = targets_of(batch)
        if targets is None and self.criterion is None:  # a criterion may need no labels
            raise InputError(
                "This method needs labels. Pass (x, y) batches, or dicts with 'labels'."
            )
        return self._moved(targets)

    def loss_of(self, output: Any, targets: Any) -> Tensor:
        """Use ``criterion`` if there is one, or else the output's own loss or cross-entropy."""
        if self.criterion is not None:
            return self.criterion(output, targets)
        if isinstance(output, Mapping) and output.get("loss") is not None:
            return output["loss"]
        return nn.functional.cross_entropy(logits_of(output), targets)

    def real_tokens(self, batch: Any) -> Tensor | None:
        """Return a mask that is false at padding, from ``mask`` or the ``attention_mask``."""
        if self.mask is not None:
            mask = self.mask(batch)
            if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
                raise InputError(
                    "mask should return a [batch, tokens] tensor, true at real tokens."
                )
            return None if mask is None else mask != 0
        inputs, config = _inputs(batch), getattr(unwrapped(self.model), "config", None)
        # An encoder's mask may fit the decoder's tokens by chance.
        if not isinstance(inputs, Mapping) or getattr(config, "is_encoder_decoder", False):
            return None
        mask = None if "decoder_input_ids" in inputs else inputs.get("attention_mask")
        return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None

    def _moved(self, value: Any) -> Any:
        device = next(self.model.parameters()).device
        return map_tensors(lambda tensor: tensor.to(device), value)


def check_iterable(batches: Any) -> None:
    if isinstance(batches, Tensor | Mapping):
        raise InputError("This is one batch, not an iterable of batches. Wrap it in a list.")


def nothing_arrived() -> InputError:
    return InputError(
        "No example reached the model. Is the loader empty, or an iterator that has been used up?"
    )


def without_labels(batches: Iterable[Any]) -> Iterator[Any]:
    # Starting a DataLoader draws from the global random generator. Unlike `map`, a generator
    # function puts that off until the caller has saved the random state.
    for batch in batches:
        yield _inputs(batch)


def logits_of(output: Any) -> Tensor:
    """Return the output's ``logits`` if it has them, or else its first tensor."""
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    logits = next(tensors_in(getattr(output, "logits", output)), None)
    if logits is None:
        raise InputError(
            f"The model's output is needed here, but it is {type(output).__name__}. "
            "Pass a forward that returns the logits."
        )
    return logits


def _inputs(batch: Any) -> Any:
    return batch[0] if isinstance(batch, list | tuple) else batch


def targets_of(batch: Any) -> Any:
    """Return a tuple's second item or a dict's ``labels``, or ``None`` if the batch has neither."""
    if isinstance(batch, list | tuple) and len(batch) > 1:
        return batch[1]
    return batch.get("labels") if isinstance(batch, Mapping) else None
