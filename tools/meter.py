"""What code would cost on an H100, found by running it on the meta device, whose tensors have shapes but no values.

Each ATen operation on such tensors is one kernel, and takes at least max(FLOPs / 700 T, bytes / 3.0 T, 2 µs). Views
are free, and so is work on the host. Attention, `rms_norm` and flash-linear-attention's DeltaNet are fused on CUDA,
and count as one kernel forward and one backward. Attention is charged for the pairs that it masks, too. Where
its thread blocks are too few to fill the GPU, it takes as long as one of them needs to walk all the keys.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fast.attention import ENOUGH_BLOCKS, sdpa_blocks

FLOPS_PER_SECOND = 700e12
BYTES_PER_SECOND = 3.0e12
SHORTEST_KERNEL = 2e-6  # seconds
SECONDS_A_KEY = 35e-9  # for one thread block of SDPA; an estimate

# Operations that do not read all of their first input
GATHERS = ("embedding", "gather", "index", "index_select")  # read only as much of it as they return
SCATTERS = ("index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_")  # write their last input into it
FILLS = ("copy_", "fill_", "normal_", "uniform_", "zero_", "new_full", "new_ones", "new_zeros")  # never read it


def flatten(value: object) -> list[object]:
    """The leaves of nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in flatten(part)]
    return [value]


def meta_tensors(*values: object) -> list[Tensor]:
    """The tensors among these values that would be on the GPU."""
    return [leaf for leaf in flatten(values) if isinstance(leaf, Tensor) and leaf.is_meta]


def bytes_of(tensor: Tensor) -> int:
    """A broadcast axis has a stride of 0, and is read once."""
    lengths = [length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride != 0]
    return tensor.itemsize * math.prod(lengths)


def _layout(value: object) -> tuple:
    """All that the shape of a result can depend on, in one argument."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return type(value), value


class Meter(TorchDispatchMode):
    """While it is active, PyTorch hands it every operation. It adds up their costs, and tracks the memory in use."""

    def __init__(self) -> None:
        super().__init__()
        self.cost: Counter[str] = Counter()  # kernels, flops, bytes and nanoseconds
        self.storage_bytes: dict[int, int] = {}  # by the id of each live storage
        self.allocated = 0  # their sum
        self.peak = 0
        self.result_layouts: dict[tuple, tuple] = {}  # by the operation and its arguments' layouts

    def take(self) -> Counter[str]:
        """Return the cost and the peak of memory since the last call, and start counting anew."""
        cost = self.cost
        cost["peak"] = self.peak
        self.cost = Counter()
        self.peak = self.allocated
        return cost

    def charge(self, flops: int, tensors: list[Tensor]) -> None:
        """Count one kernel, which reads or writes each of these tensors once."""
        moved = sum(map(bytes_of, tensors))
        seconds = max(flops / FLOPS_PER_SECOND, moved / BYTES_PER_SECOND, SHORTEST_KERNEL)
        self.cost.update(kernels=1, flops=flops, bytes=moved, nanoseconds=round(seconds * 1e9))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and func._can_decompose():  # there, operations like `linear` arrive whole
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)

        inputs = meta_tensors(args, [value for key, value in kwargs.items() if key != "out"])
        if not inputs:
            result = func(*args, **kwargs)
        elif func.overloadpacket is torch.ops.aten._local_scalar_dense:  # .item(): there are no values, so give a one
            return torch.ones((), dtype=inputs[0].dtype).item()
        elif kwargs.get("device") == torch.device("cpu"):  # .cpu(): likewise
            return torch.ones(inputs[0].shape, dtype=kwargs.get("dtype", inputs[0].dtype))
        else:
            result = self._run_cached(func, args, kwargs)

        changed_in_place = [arg for arg, spec in zip(args, func._schema.arguments, strict=False) if spec.is_write]
        outputs = meta_tensors(changed_in_place or result)
        newly_allocated = [self._track(tensor.untyped_storage()) for tensor in outputs]
        if _is_kernel(func, outputs, allocates=any(newly_allocated)):
            self.charge(_flops(func, args, kwargs, result), _tensors_moved(func, inputs, outputs))
        return result

    def _run_cached(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """Meta kernels are slow Python, and every layer repeats them. A repeat needs only the result's layout."""
        key = (func, *map(_layout, flatten([args, *kwargs.items()])))
        if key in self.result_layouts:
            shape, strides, dtype = self.result_layouts[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta and id(result.untyped_storage()) not in self.storage_bytes:
            self.result_layouts[key] = _layout(result)
        return result

    def _track(self, storage: torch.UntypedStorage) -> bool:
        """Count a storage until it is freed. Returns whether it is new."""
        if id(storage) in self.storage_bytes:
            return False
        self.storage_bytes[id(storage)] = storage.nbytes()
        self.allocated += storage.nbytes()
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, id(storage))
        return True

    def _free(self, storage_id: int) -> None:
        self.allocated -= self.storage_bytes.pop(storage_id)


def _is_kernel(func: Any, outputs: list[Tensor], allocates: bool) -> bool:
    """Whether an operation writes values. Some only allocate, change a tensor's shape, or return their input."""
    if "empty" in func.overloadpacket.__name__ or torch.Tag.inplace_view in func.tags:
        return False
    if sum(map(bytes_of, outputs)) == 0:
        return False
    return allocates or func._schema.is_mutable


def _tensors_moved(func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    """Tensors whose sizes add up to what the kernel reads and writes."""
    name = func.overloadpacket.__name__
    if name in GATHERS:
        return [outputs[0], *inputs[1:], *outputs]
    if name in SCATTERS:
        return inputs[1:] + inputs[-1:]
    if name in FILLS or name.endswith("_like"):
        return inputs[1:] + outputs
    return inputs + outputs


def _flops(func: Any, args: tuple, kwargs: dict, result: Any) -> int:
    """By PyTorch's own formulas, which cover matrix products and convolutions. All else counts as 0."""
    out_of_place = getattr(torch.ops.aten, func.overloadpacket.__name__.removesuffix("_"), None)
    formula = flop_registry.get(out_of_place)
    operands = [arg for arg in args if not isinstance(arg, torch.dtype)]  # bmm's formula does not expect out_dtype
    return formula(*operands, **kwargs, out_val=result) if formula else 0


class Fused(torch.autograd.Function):
    """One kernel whose output has the shape of its first input. Attention alone has FLOPs, and keeps its output."""

    @staticmethod
    def forward(ctx: Any, meter: Meter, flops: int, *inputs: Any) -> Tensor:
        output = inputs[0].new_empty(inputs[0].shape)
        meter.charge(flops, meta_tensors(inputs, output))
        ctx.meter = meter
        ctx.flops = flops
        ctx.save_for_backward(*inputs, output if flops else None)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:  # type: ignore[override]
        *inputs, output = ctx.saved_tensors
        needs_gradient = ctx.needs_input_grad[2:]  # past `meter` and `flops`
        gradients = [torch.empty_like(x) if needed else None for x, needed in zip(inputs, needs_gradient, strict=True)]
        flops = ctx.flops * 5 // 2  # attention's backward has five products to the forward's two
        ctx.meter.charge(flops, meta_tensors(inputs, output, gradient, gradients))
        return None, None, *gradients


class CpuGenerator(torch.Generator):
    """Whatever the device, since the meta device has none."""

    def __new__(cls, device: Any = None) -> "CpuGenerator":
        return super().__new__(cls)


@contextmanager
def metered() -> Iterator[Meter]:
    """A Meter, with CUDA's fused kernels in the place of those that the meta device takes apart."""
    meter = Meter()

    def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **__: Any) -> Tensor:
        if attn_mask is not None and attn_mask.dtype == torch.bool:  # the kernel takes an additive mask
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
        flops = 4 * query.numel() * key.shape[2]  # two products, of 2 FLOPs a pair of numbers
        before = meter.cost["nanoseconds"]
        output = Fused.apply(meter, flops, query.transpose(1, 2), key, value, attn_mask).transpose(1, 2)
        if attn_mask is not None and sdpa_blocks(query) < ENOUGH_BLOCKS:
            walk = round(key.shape[2] * SECONDS_A_KEY * 1e9)
            meter.cost["nanoseconds"] = max(meter.cost["nanoseconds"], before + walk)
        return output

    def rms_norm(x: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
        return Fused.apply(meter, 0, x.contiguous(), weight)

    def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple:
        return Fused.apply(meter, 0, value, query, key, g, beta), None

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(F, scaled_dot_product_attention=attention, rms_norm=rms_norm))
        stack.enter_context(patch("torch.Generator", CpuGenerator))
        stack.enter_context(patch("torch.optim.adam._device_dtype_check_for_fused"))  # it rejects the meta device
        for family in ("qwen3_5", "qwen3_5_moe"):
            rule = f"transformers.models.{family}.modeling_{family}.torch_chunk_gated_delta_rule"
            stack.enter_context(patch(rule, delta_rule))
        yield stack.enter_context(meter)
