"""Projection in Hugging Face's ``Trainer``, which builds its own optimizer and owns the loop."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers import TrainerCallback

from avalanche_sd.engine.enforcement.hooks import LocalHook
from avalanche_sd.engine.installed import Scope
from avalanche_sd.errors import InputError, abridge
from avalanche_sd.projector import Projector, core_of
from avalanche_sd.utils.module_tree import unwrapped

__all__ = ["ProjectionCallback"]

#: The Trainer adds this argument to a batch when the model itself averages over accumulated steps.
_BATCH_TOTAL = "num_items_in_batch"
_TASKS = "remembered_tasks"


class ProjectionCallback(TrainerCallback):
    """Trains one task with the projector's whole method, for as long as the trainer trains.

    Call ``projector.remember`` afterwards, to protect that task too.
    """

    def __init__(self, projector: Projector) -> None:
        self.projector, self._core = projector, core_of(projector)
        self._hooks = ExitStack()
        #: How often the Trainer counts a loss that the model has divided by the batch's total.
        self._repeats = 1
        self._is_in_penalty = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        projector, model, extensions = self.projector, kwargs["model"], self._core.extensions
        self._hooks.close()  # in case the last training ended in an error
        if args.n_gpu > 1:
            raise InputError(
                "With several GPUs the Trainer uses nn.DataParallel, whose replicas cannot be "
                "protected. Launch it with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
            )
        if names := extensions.with_hook("around_step") + extensions.with_hook("end_task"):
            raise InputError(
                f"{abridge(names)} needs control of the training loop, which the Trainer does not "
                "give. Use a loop of your own or an Avalanche strategy."
            )
        projector.model = model
        self._check_resumed(state)
        projector.attach(kwargs["optimizer"])
        processes = args.world_size if args.average_tokens_across_devices else 1
        label, self._repeats = projector.tasks, args.gradient_accumulation_steps * processes
        projector.begin_task(kwargs["train_dataloader"], task=label)
        self._hooks.enter_context(projector.task(label))
        if extensions.with_hook("penalty"):
            hook = LocalHook(self._add_penalty)
            handle = unwrapped(model).register_forward_hook(hook, with_kwargs=True)
            self._core.installed.hooks(Scope.ATTACHMENT, [handle])

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._hooks.close()
        self.projector.detach()

    def _check_resumed(self, state: Any) -> None:
        """Note the remembered tasks in the trainer's state, and compare them when it resumes."""
        tasks = self.projector.tasks
        noted = [entry[_TASKS] for entry in state.log_history if _TASKS in entry]
        if not noted:
            state.log_history.append({_TASKS: tasks, "step": state.global_step})
        elif noted[-1] != tasks:
            raise InputError(
                f"The Trainer's checkpoint was trained with {noted[-1]} remembered task(s), but "
                f"this projector has {tasks}. Save projector.state_dict() after each remember, and "
                "load it before resuming."
            )
        names = self._core.extensions.with_hook("begin_task")
        if state.global_step and tasks and names:
            raise InputError(
                f"{abridge(names)} prepares each task from the weights at its start, which the "
                "Trainer's checkpoint lacks. Train this task again from its start."
            )

    def _add_penalty(
        self, model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any
    ) -> None:
        has_loss = isinstance(output, Mapping) and output.get("loss") is not None
        if self._is_in_penalty or not model.training:
            return
        if not has_loss:  # the step itself adds those penalties that need no batch
            if names := self._core.extensions.needing("penalty"):
                raise InputError(
                    f"{abridge(names)} adds to the loss that the model returns, but it returns "
                    "none. Train without label_smoothing_factor and compute_loss_func."
                )
            return
        batch = {key: value for key, value in kwargs.items() if key != _BATCH_TOTAL}
        self._is_in_penalty = True  # a penalty may run the model again
        try:
            penalty = self.projector.penalty(batch, output)
        finally:
            self._is_in_penalty = False
        share = 1 / self._repeats if kwargs.get(_BATCH_TOTAL) is not None else 1
        output["loss"] = output["loss"] + share * penalty
