"""A fake CUDA device that computes on the CPU but enforces a device's rules.

Meta tensors hold no numbers, so they cannot train. Here tensors that are sent to "cuda" keep
their numbers, report that device, refuse NumPy, and refuse to mix with CPU tensors. A captured
step may neither read from the device nor copy to it. The Triton kernels are replaced by their
PyTorch definitions, since the interpreter is too slow for whole fits.
"""

from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.support import kernel_definitions

CUDA = torch.device("cuda", 0)
PROPERTIES = {"device": CUDA, "is_cpu": False, "is_cuda": True}
MIXED_DEVICE_FUNCTIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__"}
INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}


def get_storage(tensor):
    """Return the storage, which carries the device flag so that views and parameters inherit it."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def is_on_gpu(tensor):
    return getattr(get_storage(tensor), "on_gpu", False)


def mark_device(result, gpu):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            get_storage(tensor).on_gpu = gpu
    return result


class FakeGpu(TorchFunctionMode):
    read_count = 0
    """The number of device-to-host reads."""
    upload_count = 0
    """The number of host-to-device copies."""
    replay_count = 0

    def __enter__(self):
        self._patches = ExitStack()
        self._patches.enter_context(kernel_definitions.replace_kernels())
        for target, replacement in {
            "torch.cuda.is_available": lambda: True,
            "kan_engine.fitting.verify_cuda_backend": tuple,
            "kan_engine.backends.graphs._capture_on_cuda": self._capture,
        }.items():
            self._patches.enter_context(patch(target, replacement))
        return super().__enter__()

    def __exit__(self, *exception):
        self._patches.close()
        return super().__exit__(*exception)

    def _capture(self, step, device):
        def replay():
            transfers = self.read_count, self.upload_count
            step()
            assert (self.read_count, self.upload_count) == transfers, (
                "a captured step used the host"
            )
            self.replay_count += 1

        step()
        return replay

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            field = function.__self__.__name__
            return (
                PROPERTIES[field] if field in PROPERTIES and is_on_gpu(args[0]) else function(*args)
            )
        self.read_count += name in READS and is_on_gpu(args[0])
        if name == "_parse_to" and isinstance(args[0], Tensor) and is_on_gpu(args[0]):
            return CUDA, *function(*args, **kwargs)[1:]
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name in ("numpy", "__array__") and is_on_gpu(args[0]) and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if kwargs.get("device") is not None:
            gpu = torch.device(kwargs["device"]).type == "cuda"
            self.upload_count += gpu and name in ("tensor", "as_tensor")
            return mark_device(function(*args, **kwargs | {"device": "cpu"}).clone(), gpu)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name == "new_tensor" and is_on_gpu(args[0]):
            self.upload_count += 1
        if name in (*INDEXING, "copy_") and is_on_gpu(args[0]):
            host_values = (leaf for leaf in tree_leaves(args[1:]) if hasattr(leaf, "shape"))
            self.upload_count += any(
                not isinstance(v, Tensor) or not is_on_gpu(v) for v in host_values
            )
        if name in INDEXING and is_on_gpu(args[0]):  # Indices may stay on the CPU.
            tensors = [tensor for tensor in tensors if tensor.is_floating_point()]
        if not any(map(is_on_gpu, tensors)) or name in MIXED_DEVICE_FUNCTIONS:
            return function(*args, **kwargs)
        if name != "__setitem__" and any(t.dim() and not is_on_gpu(t) for t in tensors):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        return mark_device(function(*args, **kwargs), gpu=True)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            dtype, gpu = args[0].dtype, is_on_gpu(args[0])
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            device = device if name == "to" else name
            gpu = is_on_gpu(tensor) if device is None else torch.device(device).type == "cuda"
        self.upload_count += gpu and not is_on_gpu(tensor)
        return mark_device(
            tensor.to(dtype or tensor.dtype, copy=copy or gpu != is_on_gpu(tensor)), gpu
        )
