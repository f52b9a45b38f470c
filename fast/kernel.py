"""The binding to kernel.c. That file trusts its pointers, so every shape, dtype and bound is checked here."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_bool, c_float, c_long, c_void_p
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fast.build import NoKernel, build

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # of a weight
FIRST_ROW = ctypes.c_int64(0)
MAX_HEAD_SIZE = 512  # attention keeps a few heads on the stack

# ---------------------------------------------------------------------------------------------------------------------
# The structs of kernel.c, which explains their fields


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Linear(Structure):
    _fields_ = _fields(c_void_p, "weight bias") + _fields(c_long, "format outputs inputs")


class Norm(Structure):
    _fields_ = [("gain", c_void_p), ("eps", c_float)]


class Conv(Structure):
    _fields_ = [("base", c_void_p), ("projection", Linear), *_fields(c_long, "taps group_size")]


class Layer(Structure):
    _fields_ = [
        *_fields(Norm, "attention_norm q_norm k_norm mlp_norm"),
        *_fields(Linear, "q k v o gate up down"),
        *_fields(Conv, "attention_conv mlp_conv"),
        ("scale", c_float),
        *_fields(c_long, "window causal"),
    ]


class Model(Structure):
    _fields_ = [
        ("layers", POINTER(Layer)),
        *_fields(c_long, "depth width heads kv_heads head_size"),
        ("frequencies", c_void_p),
        ("rope_gain", c_float),
        ("norm", Norm),
        ("fc", Linear),
        ("context_norm", Norm),
    ]


class Trees(Structure):
    _fields_ = [
        *_fields(c_void_p, "x positions ancestors rows cache tap_layers tapped"),
        *_fields(c_long, "batch nodes capacity taps"),
    ]


# ---------------------------------------------------------------------------------------------------------------------
# The library, and the product


@cache
def library() -> ctypes.CDLL:
    """Built, loaded, and with its product compared with PyTorch's. Raises NoKernel if any of that fails."""
    kernel = build()
    kernel.product.argtypes = [POINTER(Linear), c_void_p, c_long, c_void_p, c_long]
    kernel.best_columns.argtypes = [c_void_p, c_long, c_long, c_long, c_void_p, c_void_p, c_long]
    kernel.best_columns.restype = c_bool
    for function in (kernel.tree_pass, kernel.encode_context):
        function.argtypes = [POINTER(Model), POINTER(Trees), c_long]
        function.restype = c_bool

    # PyTorch brings an OpenMP runtime, whatever our compiler has. GCC's and LLVM's both start threads by this name.
    start_threads = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    c_void_p.in_dll(kernel, "on_torch_threads").value = ctypes.cast(start_threads, c_void_p).value  # type: ignore[arg-type]

    x, weight = torch.rand(2, 23, 41, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    for dtype in FORMATS:
        expected = F.linear(x.double(), weight.to(dtype).double()).float()
        if not torch.allclose(_product(kernel, x, weight.to(dtype), None), expected):
            raise NoKernel("the kernel's product differs from PyTorch's. Undo any edit to it, or name another CC")
    return kernel


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear` in fp32, on a weight that may have 16 bits."""
    return _product(library(), x, weight, bias)


def _product(kernel: ctypes.CDLL, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    linear = _linear(weight, bias, outputs, inputs)
    y = x.new_empty(*x.shape[:-1], outputs)
    x_address = _address(x, torch.float32, *x.shape[:-1], inputs)
    kernel.product(linear, x_address, x.numel() // inputs, y.data_ptr(), torch.get_num_threads())
    return y


def best_columns(logits: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """As `logits.log_softmax(-1).topk(count)` on [rows, V], with the columns first."""
    rows, width = logits.shape
    if not (rows and 0 < count <= width):
        raise ValueError(f"cannot take {count} of {width} columns")
    columns = np.empty((rows, count), np.int64)
    log_q = np.empty((rows, count), np.float32)
    address = _address(logits, torch.float32, rows, width)
    threads = torch.get_num_threads()
    if not library().best_columns(address, rows, width, count, columns.ctypes.data, log_q.ctypes.data, threads):
        raise MemoryError
    return columns, log_q


def _linear(weight: Tensor, bias: Tensor | None, outputs: int, inputs: int) -> Linear:
    if weight.dtype not in FORMATS:
        raise ValueError(f"the kernel cannot read weights in {weight.dtype}")
    weight_address = _address(weight, weight.dtype, outputs, inputs)
    bias_address = None if bias is None else _address(bias, torch.float32, outputs)
    return Linear(weight_address, bias_address, FORMATS[weight.dtype], outputs, inputs)


def _address(tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()):
        given = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"the kernel needs a contiguous {dtype} {list(shape)} on the CPU, and was given {given}")
    return tensor.data_ptr()


# ---------------------------------------------------------------------------------------------------------------------
# The passes


class Transformer:
    """A model as kernel.c sees it. Llama's layers and the drafter's name their parts alike, so one class reads both."""

    def __init__(self, config: Any, head_size: int, frequencies: Tensor, rope_gain: float, norm: Any) -> None:
        self.tensors: list[Tensor] = []  # all that the structs point to, which must not be freed
        self.layers: list[Layer] = []
        self.mlp_width = config.intermediate_size
        self.model = Model(
            width=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size,
            frequencies=self._floats(frequencies, head_size // 2),
            rope_gain=rope_gain,
            norm=self._norm(norm, config.hidden_size),
        )
        if head_size % 2 or head_size > MAX_HEAD_SIZE or self.model.heads % self.model.kv_heads:
            raise ValueError(f"the kernel needs heads of an even size up to {MAX_HEAD_SIZE}, in groups of one size")

    def add_layer(self, layer: Any, scale: float, window: int | None, causal: bool = True) -> None:
        model = self.model
        attention = layer.self_attn
        query_size = model.heads * model.head_size
        key_size = model.kv_heads * model.head_size
        described = Layer(
            attention_norm=self._norm(layer.input_layernorm, model.width),
            q_norm=self._norm(getattr(attention, "q_norm", None), model.head_size),
            k_norm=self._norm(getattr(attention, "k_norm", None), model.head_size),
            mlp_norm=self._norm(layer.post_attention_layernorm, model.width),
            q=self._linear(attention.q_proj, query_size, model.width),
            k=self._linear(attention.k_proj, key_size, model.width),
            v=self._linear(attention.v_proj, key_size, model.width),
            o=self._linear(attention.o_proj, model.width, query_size),
            gate=self._linear(layer.mlp.gate_proj, self.mlp_width, model.width),
            up=self._linear(layer.mlp.up_proj, self.mlp_width, model.width),
            down=self._linear(layer.mlp.down_proj, model.width, self.mlp_width),
            attention_conv=self._conv(getattr(layer, "attention_conv", None)),
            mlp_conv=self._conv(getattr(layer, "mlp_conv", None)),
            scale=scale,
            window=max(window or 0, 0),
            causal=causal,
        )
        self.layers.append(described)
        model.layers = (Layer * len(self.layers))(*self.layers)
        model.depth = len(self.layers)

    def add_context(self, fc: Any, norm: Any) -> None:
        """For a drafter."""
        self.model.fc = self._linear(fc, self.model.width, fc.weight.shape[1])
        self.model.context_norm = self._norm(norm, self.model.width)

    def tree_pass(
        self, x: Tensor, positions: Tensor, ancestors: Tensor, cache: Tensor, rows: Tensor, taps: Sequence[int] = ()
    ) -> Tensor:
        """Turn embeddings x [B, N, H] into the last hidden states, in place. Returns the tapped ones [B, N, K*H]."""
        trees = self._trees(x, positions, cache, rows)
        if not all(0 <= layer < self.model.depth for layer in taps):
            raise ValueError(f"cannot tap layers {list(taps)} of a model that has {self.model.depth}")
        tap_layers = (c_long * len(taps))(*taps)
        tapped = x.new_empty(trees.batch, trees.nodes, len(taps) * self.model.width)
        trees.ancestors = _address(ancestors, torch.bool, trees.nodes, trees.nodes)
        trees.tap_layers = ctypes.addressof(tap_layers)
        trees.taps = len(taps)
        trees.tapped = tapped.data_ptr()
        self._run(library().tree_pass, trees)
        return tapped

    def encode_context(self, tapped: Tensor, positions: Tensor) -> Tensor:
        """As `Drafter.encode_context`."""
        model = self.model
        keys_values = tapped.new_empty(model.depth, 2, model.kv_heads, len(tapped), model.head_size)
        trees = Trees(
            x=_address(tapped, torch.float32, len(tapped), model.fc.inputs),
            positions=_address(positions, torch.int64, len(tapped)),
            rows=ctypes.addressof(FIRST_ROW),
            cache=keys_values.data_ptr(),
            batch=1,
            nodes=len(tapped),
            capacity=len(tapped),
        )
        self._run(library().encode_context, trees)
        return keys_values

    def _trees(self, x: Tensor, positions: Tensor, cache: Tensor, rows: Tensor) -> Trees:
        model = self.model
        batch, nodes = positions.shape
        capacity = cache.shape[2]
        trees = Trees(
            x=_address(x, torch.float32, batch, nodes, model.width),
            positions=_address(positions, torch.int64, batch, nodes),
            rows=_address(rows, torch.int64, batch),
            cache=_address(
                cache, torch.float32, len(cache), model.depth * 2 * model.kv_heads, capacity, model.head_size
            ),
            batch=batch,
            nodes=nodes,
            capacity=capacity,
        )
        for row, row_positions in zip(rows.tolist(), positions.tolist(), strict=True):
            if not (0 <= row < len(cache) and min(row_positions) >= 0 and row_positions[0] + nodes <= capacity):
                raise ValueError(f"{nodes} nodes at {row_positions[0]} in row {row} lie outside the KV cache")
        return trees

    def _run(self, function: Any, trees: Trees) -> None:
        if 0 in (self.model.depth, trees.batch, trees.nodes):
            raise ValueError("the kernel was given nothing to run")
        if not function(self.model, trees, torch.get_num_threads()):
            raise MemoryError

    def _floats(self, tensor: Tensor, *shape: int) -> int:
        self.tensors.append(tensor.detach().float().contiguous())
        return _address(self.tensors[-1], torch.float32, *shape)

    def _norm(self, norm: Any, size: int) -> Norm:
        if norm is None:
            return Norm()
        eps = norm.eps if isinstance(norm, torch.nn.RMSNorm) else norm.variance_epsilon
        return Norm(self._floats(norm.weight, size), eps)

    def _linear(self, layer: Any, outputs: int, inputs: int) -> Linear:
        weight = narrowest(layer.weight)
        bias = None if layer.bias is None else layer.bias.detach().float()
        self.tensors += [weight] if bias is None else [weight, bias]
        return _linear(weight, bias, outputs, inputs)

    def _conv(self, conv: Any) -> Conv:
        if conv is None:
            return Conv()
        width = self.model.width
        if conv.group_size < 1 or width % conv.group_size:
            raise ValueError(f"groups of {conv.group_size} do not divide a width of {width}")
        projection = self._linear(conv.kernel_projection, 2 * conv.taps * width // conv.group_size, width)
        return Conv(self._floats(conv.base_kernel, 2, conv.taps, width), projection, conv.taps, conv.group_size)


def narrowest(weight: Tensor) -> Tensor:
    """A weight in 16 bits if that rounds none of its numbers, and else as it is. A pass mostly waits for its bytes."""
    weight = weight.detach().contiguous()
    if weight.dtype != torch.float32:
        return weight
    for dtype in (torch.bfloat16, torch.float16):
        parts = weight.flatten().split(2**18)  # so that the comparison stays within the CPU's cache
        if all(torch.equal(part.to(dtype).float(), part) for part in parts):
            return weight.to(dtype)
    return weight
