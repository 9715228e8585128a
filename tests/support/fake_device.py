"""A second device without a GPU: meta tensors, whose values live on the CPU unseen.

As on CUDA, an operator that mixes them with CPU tensors fails.
"""

import torch
from avalanche.core import SupervisedPlugin
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
FAKE, CPU = torch.device("meta"), torch.device("cpu")
CROSSING = (aten._to_copy.default, aten.copy_.default)
#: These take indices from the CPU.
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
#: The host needs these results, or their shapes.
READING = (aten._local_scalar_dense, aten._unique2, aten.nonzero, aten.equal, aten.masked_select)
#: Stands for a blocking copy to the device among the waits.
UPLOAD = "a blocking copy to the device"


class FakeDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._real, self._fake = {}, {}
        #: The calls for which the host would have waited for a GPU.
        self.waits = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = []
        _mapped(tensors.append, (args, tuple(kwargs.values())))
        if kwargs.get("device") != FAKE and not any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        is_fake = any(tensor.is_meta for tensor in tensors)
        stray = [tensor for tensor in tensors if not tensor.is_meta and tensor.ndim]
        allowed = func in CROSSING or (func in INDEXING and args[0].is_meta)
        if is_fake and stray and not allowed:
            raise RuntimeError(f"{func} mixes devices")
        to_host = kwargs.get("device") == CPU or (func is aten.copy_.default and args[0].is_cpu)
        masked = func in INDEXING and any(tensor.dtype == torch.bool for tensor in tensors)
        to_device = func in CROSSING and _copies_to_device(func, args, kwargs)
        if to_device or (
            func in INDEXING and args[0].is_meta and stray
        ):  # those indices are copied
            self.waits.append(UPLOAD)
        if is_fake and (to_host or masked or func.overloadpacket in READING):
            self.waits.append(func)
        if kwargs.get("device") is not None:
            is_fake, kwargs = kwargs["device"] == FAKE, kwargs | {"device": CPU}
        originals = {}

        def unwrap(value):
            if not value.is_meta:
                return value
            real = _view_of(self._real[value.untyped_storage()._cdata], value, CPU)
            originals[id(real)] = value
            return real

        def wrap(value):
            if id(value) in originals:
                return originals[id(value)]
            if not is_fake or func is aten.copy_.default:
                return value
            storage = value.untyped_storage()
            if storage._cdata not in self._fake:
                fake = torch.UntypedStorage(storage.nbytes(), device=FAKE)
                self._fake[storage._cdata], self._real[fake._cdata] = fake, storage
            return _view_of(self._fake[storage._cdata], value, FAKE)

        kwargs = {key: _mapped(unwrap, value) for key, value in kwargs.items()}
        return _mapped(wrap, func(*_mapped(unwrap, args), **kwargs))


def _mapped(function, value):
    """PyTorch's ``tree_map`` does the same, but takes longer than most operators."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, each) for each in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _copies_to_device(func, args, kwargs):
    """Whether it is a blocking copy from the CPU, after which CUDA waits for all queued work."""
    if func is aten.copy_.default:
        is_blocking = not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
        return is_blocking and args[0].is_meta and getattr(args[1], "is_cpu", False)
    return not kwargs.get("non_blocking") and args[0].is_cpu and kwargs.get("device") == FAKE


def _view_of(storage, like, device):
    view = torch.empty(0, dtype=like.dtype, device=device)
    return view.set_(storage, like.storage_offset(), like.shape, like.stride())


class WaitCounter(SupervisedPlugin):
    def __init__(self, device):
        self.device, self.waits, self.steps = device, [], 0

    def before_training_epoch(self, strategy, **kwargs):
        self.device.waits.clear()

    def after_training_epoch(self, strategy, **kwargs):
        self.waits += self.device.waits
        self.steps = strategy.clock.train_exp_iterations
