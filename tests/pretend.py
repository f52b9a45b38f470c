"""A pretend GPU, so that the CUDA branches run in CI: `with pretend_gpu() as gpu: ...`

Its tensors are CPU tensors whose storage is marked. They say that they are on cuda:0, and obey CUDA's rules on mixing
devices. It sees Python's calls, and knows nothing of kernels, streams or NCCL.

    python tests/pretend.py train.py --key=value ...    # a script under it, as for torchrun
"""

import runpy
import sys
import warnings
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
import torch._dynamo  # its import looks for devices, and must not find this one
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device, checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

ROOT, GPU, CPU = Path(__file__).parents[1], torch.device("cuda", 0), torch.device("cpu")
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "numpy"}
SIZED_BY_VALUES = {"nonzero", "unique", "masked_select", "bincount"}
FROM_HOST = {"tensor", "as_tensor", "new_tensor", "to", "cuda", "copy_"}
ANY_DEVICES = {"to", "type_as", "copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}
HostGenerator = torch.Generator


class WrongDevice(RuntimeError):
    pass


class Generator(HostGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_gpu = torch.device(device).type == "cuda"


def on_gpu(tensor):
    return not tensor.is_mkldnn and hasattr(tensor.untyped_storage(), "on_gpu")


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += tensors_in(*value.values() if isinstance(value, dict) else value)
    return found


def as_device(value):
    named = isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda")
    return torch.device(value) if named or isinstance(value, torch.device) else None


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = Counter()  # by the function of ours in which the host would stop until the device is idle
        self.cudnn_allowed = Counter()  # attention calls, by whether cuDNN could take them
        self.replays, self.recordings = 0, 0
        self.recording, self.replaying, self.in_backward = False, False, False
        self.sync_debug_mode = "default"
        self.free_bytes = 2**36

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if func is torch.device or name == "_parse_to":
            return func(*args, **kwargs)
        if func in (Tensor.device.__get__, Tensor.is_cuda.__get__) and on_gpu(args[0]):
            return GPU if func == Tensor.device.__get__ else True
        if func is Tensor.backward:
            return self.backward(args[0])
        if func in _device._device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = _device.CURRENT_DEVICE  # from `with torch.device(...)`
        inputs = tensors_in(args, kwargs)
        source = any(map(on_gpu, inputs[:1] if name in ("to", "type_as") else inputs))
        asked = next(filter(None, map(as_device, (*args, kwargs.get("device"), name))), None)
        if name in ("to", "type_as", "copy_") and len(inputs) == 2:  # the other tensor says where
            source, there = map(on_gpu, inputs[::-1] if name == "copy_" else inputs)
        else:
            there = asked.type == "cuda" if asked else source
        if not self.in_backward:  # where gradients arrive unmarked
            self.check(name, args, kwargs, inputs, source, there)
        if asked and asked.type == "cuda":
            args = [CPU if as_device(arg) else arg for arg in args]
            kwargs |= {"device": CPU} if kwargs.get("device") else {}
        if name == "bmm" and "out_dtype" in kwargs:  # which only CUDA has
            args = [arg.to(kwargs["out_dtype"]) for arg in args]
            kwargs = {}
        result = args[0] if name == "cuda" else func(*args, **kwargs)
        if source != there and inputs and result is inputs[0] and name != "copy_":
            result = result.clone()
        if there and not kwargs.get("force"):
            for tensor in tensors_in(result):
                tensor.untyped_storage().on_gpu = True
        return result

    def check(self, name, args, kwargs, inputs, source, there):
        left_behind = [tensor for tensor in inputs if tensor.ndim and not on_gpu(tensor)] if source else []
        indices = tensors_in(args[1]) if name in ("__getitem__", "__setitem__") else []
        if name not in ANY_DEVICES and any(all(x is not index for index in indices) for x in left_behind):
            raise WrongDevice(f"{name} got tensors on both devices")
        if source and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise WrongDevice("numpy cannot read a tensor on the GPU")
        if kwargs.get("generator") and getattr(kwargs["generator"], "on_gpu", False) != there:
            raise WrongDevice(f"{name} got a generator of the other device")
        if source and name == "scaled_dot_product_attention":
            self.cudnn_allowed[torch.backends.cuda.cudnn_sdp_enabled()] += 1
        uploads = there and name in FROM_HOST and not (source and inputs and name != "new_tensor")
        uploads = uploads and not (kwargs.get("non_blocking") or args[-1] is True)
        sized = name in SIZED_BY_VALUES or any(index.dtype == torch.bool or not on_gpu(index) for index in indices)
        if uploads or (source and (name in READS or sized or not there)):
            self.wait(name)

    def wait(self, name):
        if self.recording:
            raise RuntimeError(f"{name} waits for the device while a graph is recorded")
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        frame = sys._getframe()
        while frame.f_back and not is_ours(frame.f_code.co_filename):
            frame = frame.f_back
        self.waits[frame.f_code.co_qualname.partition(".<")[0]] += 1

    def backward(self, loss):
        """Checkpoints run their function again in here, and it must see the same devices."""
        seed = torch.ones_like(loss)
        with patch.object(self, "in_backward", True), self:
            torch.autograd.graph._engine_run_backward((loss,), (seed,), False, False, (), True, True)

    @contextmanager
    def record(self, graph, pool=None, stream=None, **_):
        self.recordings += 1
        try:
            with patch.object(self, "recording", True), graph:
                yield
        finally:
            with torch._C.DisableTorchFunction():
                for tensor, before in reversed(graph.changed):  # recording runs nothing
                    tensor.copy_(before)
        graph.changed.clear()
        graph.gpu = self
        graph.sharing = weakref.WeakSet() if pool is None else pool
        for earlier in graph.sharing:
            earlier.later.add(graph)
        graph.sharing.add(graph)

    def eager_ops(self):
        """`with gpu.eager_ops() as ops:` counts the GPU's kernels that no replay launches. A view is none."""
        return EagerOps(self)


class EagerOps(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.counts = gpu, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            inputs, result = tensors_in(args, kwargs), func(*args, **kwargs or {})
            given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
            is_view = torch.is_tensor(result) and result.untyped_storage().data_ptr() in given
            if not self.gpu.replaying and any(map(on_gpu, inputs)) and (func._schema.is_mutable or not is_view):
                self.counts[func.overloadpacket.__name__] += 1
            return result


def is_ours(file):
    return file.startswith(str(ROOT)) and file != __file__ and "site-packages" not in file


class Graph(TorchDispatchMode):
    """As a CUDA graph, it runs the same kernels on the same memory, and none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.kernels, self.changed = [], []
        self.allocated = []
        self.later = weakref.WeakSet()  # graphs in the same pool, which were given memory that this one had freed

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable:
            self.changed.append((args[0], args[0].clone()))
        result = func(*args, **kwargs or {})
        self.kernels.append((func, args, kwargs or {}, result))
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args, kwargs)}
        self.allocated += [new for new in tensors_in(result) if new.untyped_storage().data_ptr() not in given]
        return result

    def replay(self):
        self.gpu.replays += 1
        with torch._C.DisableTorchFunction(), patch.object(self.gpu, "replaying", True):
            for func, args, kwargs, result in self.kernels:
                for old, new in zip(tensors_in(result), tensors_in(func(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            for tensor in (tensor for graph in self.later for tensor in graph.allocated):
                tensor.untyped_storage().fill_(255)

    def pool(self):
        return self.sharing


@contextmanager
def pretend_gpu(bf16=True, gibibytes=80):
    gpu, start_group = PretendGpu(), dist.init_process_group
    gpu.empty_cache = Mock()
    properties = SimpleNamespace(
        total_memory=gibibytes * 2**30, major=9, minor=0, memory_clock_rate=2619000, memory_bus_width=5120
    )
    cuda = dict(
        CUDAGraph=Graph, graph=gpu.record, empty_cache=gpu.empty_cache, device_count=lambda: 2, set_device=Mock(),
        is_bf16_supported=lambda including_emulation=True: bf16 or including_emulation, reset_peak_memory_stats=Mock(),
        get_device_name=lambda: "Pretend", max_memory_allocated=lambda: 0,
        get_device_properties=lambda device=None: properties,
        get_device_capability=lambda device=None: (9, 0), is_current_stream_capturing=lambda: gpu.recording,
        Stream=lambda device=None: None, stream=lambda stream: nullcontext(),
        get_sync_debug_mode=lambda: gpu.sync_debug_mode,
        set_sync_debug_mode=lambda mode: setattr(gpu, "sync_debug_mode", mode),
        mem_get_info=lambda device=None: (gpu.free_bytes, gibibytes * 2**30),
        memory_reserved=lambda device=None: 0, memory_allocated=lambda device=None: 0,
    )  # fmt: skip

    def accelerator(check_available=False):
        """PyTorch itself is told of none, or it would start the driver."""
        return torch.device("cuda") if is_ours(sys._getframe(1).f_code.co_filename) else None

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stack.enter_context(patch.multiple(torch.accelerator, current_accelerator=accelerator, device_count=lambda: 2))
        # A checkpoint notes its tensors' devices from inside an operation, where they are not pretended.
        stack.enter_context(patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=Tensor.size))
        stack.enter_context(patch("torch.Generator", Generator))
        stack.enter_context(patch.object(dist, "init_process_group", lambda _, **rest: start_group("gloo", **rest)))
        yield stack.enter_context(gpu)


if __name__ == "__main__":
    sys.path[0], sys.argv = str(ROOT), sys.argv[1:]
    with pretend_gpu():
        runpy.run_path(sys.argv[0], run_name="__main__")
