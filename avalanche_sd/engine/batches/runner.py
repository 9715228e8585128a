"""How a user's batches reach a model, and what is read from its output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from avalanche_sd.engine.batches.tagged import copy_to
from avalanche_sd.errors import InputError, remedy
from avalanche_sd.utils.eval_mode import training_branches
from avalanche_sd.utils.module_tree import unwrapped
from avalanche_sd.utils.nested import map_leaves, map_tensors, tensors_in
from avalanche_sd.utils.tensor_version import TensorVersion

Forward = Callable[[Any], Any]
Mask = Callable[[Any], Tensor | None]
Criterion = Callable[[Any, Any], Tensor]
#: Entries of a Hugging Face output that are not among its predictions.
BY_PRODUCTS = ("loss", "past_key_values", "attentions")


@dataclass(frozen=True)
class BatchRunner:
    """Runs copies of batches on the model's device, so that the originals never change.

    Without a ``forward``, a tensor or the first item of a tuple is the model's input, and a dict
    holds its keyword arguments.
    """

    model: nn.Module
    forward: Forward | None = None
    criterion: Criterion | None = None
    mask: Mask | None = None
    #: Is called when the model turns out to change its input in place.
    on_changed_input: Callable[[], None] | None = None

    def output(self, batch: Any) -> Any:
        given = self._copied(batch if self.forward is not None else inputs_of(batch))
        dense = [tensor for tensor in tensors_in(given) if tensor.layout == torch.strided]
        versions = [TensorVersion(tensor) for tensor in dense if not tensor.is_inference()]
        if self.forward is not None:
            output = self.forward(given)
        else:
            output = self.model(**given) if isinstance(given, Mapping) else self.model(given)
        if self.on_changed_input and not all(map(TensorVersion.matches, versions, dense)):
            self.on_changed_input()
        return output

    def differentiable(self, batch: Any, output: Any) -> Any:
        """Return ``output``, which is that of ``batch``, or else one that has gradients.

        A model may predict by something that has none, as iCaRL does by class means. The output of
        its training branch then takes that one's place.
        """
        if has_gradients(output):
            return output
        with training_branches(self.model):
            return self.output(batch)

    def loss(self, batch: Any) -> Tensor:
        targets = self.targets(batch)
        loss = self.loss_of(self.differentiable(batch, self.output(batch)), targets)
        if not loss.requires_grad:
            raise InputError(
                "This method needs the gradient of the loss, but it has none. Return the logits "
                "without no_grad, detach or inference_mode."
            )
        return loss

    def targets(self, batch: Any) -> Any:
        targets = targets_of(batch)
        if targets is None and self.criterion is None:  # a criterion may need no labels
            raise InputError(
                "This method needs labels. Pass (x, y) batches, or dicts with 'labels'."
            )
        return self._copied(targets)

    def loss_of(self, output: Any, targets: Any) -> Tensor:
        """Use ``criterion`` if there is one, or else the output's own loss or cross-entropy."""
        if self.criterion is not None:
            return self.criterion(output, targets)
        if isinstance(output, Mapping) and output.get("loss") is not None:
            return output["loss"]
        logits = logits_of(output)
        try:
            return nn.functional.cross_entropy(logits, targets)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"Cross-entropy cannot compare the model's output with the labels ({error}). The "
                "labels must be a batch's second item, or its entry 'labels'."
                + remedy(python=" For another loss, pass criterion=.", command="")
            ) from error

    def real_tokens(self, batch: Any) -> Tensor | None:
        """Return a mask that is false at padding, from ``mask`` or the ``attention_mask``."""
        if self.mask is not None:
            mask = self.mask(batch)
            if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
                raise InputError(
                    "mask should return a [batch, tokens] tensor, true at real tokens."
                )
            return None if mask is None else mask != 0
        inputs, config = inputs_of(batch), getattr(unwrapped(self.model), "config", None)
        # An encoder's mask may fit the decoder's tokens by chance.
        if not isinstance(inputs, Mapping) or getattr(config, "is_encoder_decoder", False):
            return None
        mask = None if "decoder_input_ids" in inputs else inputs.get("attention_mask")
        return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None

    def _copied(self, value: Any) -> Any:
        device = next(self.model.parameters()).device

        def copied(each: Any) -> Any:
            if isinstance(each, Tensor):
                return copy_to(each, device)
            # A packed sequence moves itself, since its batch sizes must stay on the CPU.
            return map_tensors(Tensor.clone, each.to(device))

        return map_leaves(copied, value, Tensor | PackedSequence)


def check_iterable(batches: Any) -> None:
    if isinstance(batches, Tensor | Mapping | PackedSequence):
        raise InputError("This is one batch, not an iterable of batches. Wrap it in a list.")


def nothing_arrived() -> InputError:
    return InputError(
        "No example reached the model. Is the loader empty, or an iterator that has been used up?"
    )


def has_gradients(output: Any) -> bool:
    return any(each.requires_grad for each in tensors_in([output, getattr(output, "logits", None)]))


def logits_of(output: Any) -> Tensor:
    """Return the output's ``logits`` if it has them, or else its first tensor."""
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    logits = next(tensors_in(getattr(output, "logits", output)), None)
    if logits is None:
        raise InputError(
            f"The model's output is needed here, but it is {type(output).__name__}. "
            "Have the forward pass return the logits."
        )
    return logits


def predictions_in(output: Any) -> list[Tensor]:
    """Return the output's ``logits`` if it has them, or else all its tensors but by-products."""
    if is_dataclass(output) and not isinstance(output, Mapping):
        output = {each.name: getattr(output, each.name) for each in fields(output)}
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    if logits is not None:
        return predictions_in(logits)
    if isinstance(output, Mapping):
        output = [output[key] for key in output if key not in BY_PRODUCTS]
    if isinstance(output, list | tuple):
        return [tensor for item in output for tensor in predictions_in(item)]
    return list(tensors_in(output))


def inputs_of(batch: Any) -> Any:
    return batch[0] if _has_items(batch) else batch


def targets_of(batch: Any) -> Any:
    """Return a tuple's second item or a dict's ``labels``, or ``None`` if the batch has neither."""
    if _has_items(batch):
        return batch[1] if len(batch) > 1 else None
    return batch.get("labels") if isinstance(batch, Mapping) else None


def _has_items(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and not isinstance(batch, PackedSequence)
