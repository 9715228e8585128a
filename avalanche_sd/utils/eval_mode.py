"""Running a model without leaving a trace on its training."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor, nn

from avalanche_sd.utils.module_tree import PARALLEL


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run in evaluation mode without autograd, then restore the modes and the CPU generator."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        # Merely iterating over a DataLoader draws from the global generator.
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            without_ddp(model),
            _differentiable_rnns(model),
        ):
            yield
    finally:
        # Parents come first, and `train` may be overridden to do more than set a flag.
        for module, training in modes:
            if module.training != training:
                module.train(training)


@contextmanager
def _differentiable_rnns(model: nn.Module) -> Iterator[None]:
    """Put recurrent layers in training mode without dropout, which computes the same outputs.

    cuDNN refuses the backward pass of one that ran in evaluation mode.
    """
    dropouts = {each: each.dropout for each in model.modules() if isinstance(each, nn.RNNBase)}
    try:
        for rnn in dropouts:
            rnn.training, rnn.dropout = True, 0.0
        yield
    finally:
        for rnn, dropout in dropouts.items():
            rnn.training, rnn.dropout = False, dropout


@contextmanager
def training_flags(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Set the ``training`` flag of exactly these modules, without calling their ``train``."""
    flags = [(module, module.training) for module in modules]
    try:
        for module, _ in flags:
            module.training = True
        yield
    finally:
        for module, flag in flags:
            module.training = flag


def training_branches(model: nn.Module) -> AbstractContextManager[None]:
    """Have a model in evaluation mode take the branches that it takes in training.

    Only modules that contain others are switched, so dropout and norm layers stay as they are.
    """
    parents = (each for each in model.modules() if next(each.children(), None) is not None)
    return training_flags(each for each in parents if not isinstance(each, nn.MultiheadAttention))


@contextmanager
def without_ddp(model: nn.Module) -> Iterator[None]:
    """Bypass parallel wrappers, which would wait for other ranks that may have fewer batches."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, PARALLEL) and "forward" not in vars(module):
                vars(module)["forward"] = module.module.__call__
                stack.callback(vars(module).pop, "forward")
        yield


@contextmanager
def swapped_values(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Give the first tensor of each pair the values of the second, until the block ends.

    The storage is swapped and not overwritten, so autograd graphs built earlier stay valid.
    """
    originals = []
    try:
        for tensor, values in pairs:
            originals.append((tensor, tensor.data))
            tensor.data = values.detach().to(tensor)
        if originals:  # autocast would go on using its cached casts of the old values
            torch.clear_autocast_cache()
        yield
    finally:
        for tensor, data in reversed(originals):
            tensor.data = data
        if originals:
            torch.clear_autocast_cache()
