"""Names a model's modules and tensors, ignoring wrappers such as ``torch.compile`` and DDP."""

from collections.abc import Iterator

from torch import Tensor, nn

PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
#: The attributes in which ``torch.compile`` and activation checkpointing keep the wrapped module.
_INSIDES = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any data-parallel, compilation or checkpointing wrappers."""
    for name in ("module",) if isinstance(module, PARALLEL) else _INSIDES:
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    return module


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the unwrapped modules by name, parents first. A shared module has its first name."""
    found: dict[int, tuple[str, nn.Module]] = {}
    pending = [("", model)]
    while pending:
        name, module = pending.pop()
        if module._modules:  # most are leaves, and a model with many heads is walked often
            module = unwrapped(module)
        if id(module) not in found:
            found[id(module)] = name, module
            for key, child in reversed(module._modules.items()):
                if child is not None:
                    pending.append((joined(name, key), child))
    return dict(found.values())


def every_name(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the named parameters and buffers. A tied tensor appears once for each module."""
    for name, module in modules_of(model).items():
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield joined(name, key), tensor


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers by name. A tied tensor has its first name."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in every_name(model):
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    own = set(map(id, model.parameters()))
    return {name: tensor for name, tensor in tensors_of(model).items() if id(tensor) in own}


def names_by_id(model: nn.Module) -> dict[int, str]:
    """Map the ``id`` of each parameter and buffer to its name."""
    return {id(tensor): name for name, tensor in tensors_of(model).items()}


def joined(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def owner_of(name: str) -> str:
    """Return the name of the module that owns the parameter or buffer ``name``."""
    return name.rpartition(".")[0]
