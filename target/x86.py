"""Faster matrix products on x86 CPUs: packed linear layers, and attention to a long text.

PyTorch's default product makes 16 rows cost five times one row. oneDNN's and FBGEMM's do better, but their ops are
private or deprecated. So they are named in this file alone, and where one fails a plainer product takes its place.
"""

import math
import platform
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.devices import cpu_has
from common.messages import say


def can_pack(weight: Tensor) -> bool:
    """Whether weights on this device and in this dtype gain from packing."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not (is_x86 and weight.device.type == "cpu" and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return cpu_has("avx512_bf16")
    return weight.dtype == torch.float32


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def onednn_runs() -> bool:
    weight = torch.full((1, 1), 1 / 3, device="cpu")  # fp16 would round a third, so it cannot become a HalfLinear
    return isinstance(packed(weight), PackedLinear)


# ---------------------------------------------------------------------------------------------------------------------
# Three kinds of layer for `linear(x * gain, weight, bias)`, from the slowest to the fastest


class PlainLinear(nn.Module):
    """PyTorch's own product."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gain: Tensor | float) -> None:
        super().__init__()
        self.packed = (weight * gain).to(weight.dtype)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.packed, self.bias)


class PackedLinear(PlainLinear):
    """The weight is laid out in the order in which oneDNN reads it."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gain: Tensor | float) -> None:
        super().__init__(weight, bias, gain)
        self.packed = torch.ops.mkldnn._reorder_linear_weight(self.packed, 16)  # for about 16 rows

    def forward(self, x: Tensor) -> Tensor:
        return onednn_product(x, self.packed, self.bias)


class HalfLinear(nn.Module):
    """fp32 arithmetic on a weight that FBGEMM keeps in fp16. A pass mostly reads weights, and this halves the bytes."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gain: Tensor | float) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        # FBGEMM packs column by column. At a multiple of 1024, a column's numbers would share a few sets of the cache.
        self.padding = 16 if inputs % 1024 == 0 else 0
        scaled = torch.from_numpy(np.zeros((outputs, inputs + self.padding), np.float32))  # numpy takes huge pages
        scaled[:, :inputs] = weight

        # A power of two, which rounds nothing, moves the largest weight to the top of fp16's range.
        lowest, highest = scaled.aminmax()
        _, exponent = math.frexp(max(-lowest, highest))
        scale = 2.0 ** (15 - exponent)
        scaled *= scale
        for rows in scaled.split(32):  # a few at a time, to stay within the cache
            if not np.array_equal(rows.half().float(), rows):
                raise Inexact

        self.packed = torch.ops.quantized.linear_prepack_fp16(scaled, bias)
        self.gain = torch.as_tensor(gain / scale)  # goes on the input, since it would make the weight inexact
        self.product = torch.ops.quantized.linear_dynamic_fp16.op  # its Python wrapper would add 3% to a pass

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain
        if self.padding:
            x = F.pad(x, (0, self.padding))
        return self.product(x, self.packed)


class Inexact(Exception):
    """fp16 would round the weight. Those of a 16-bit checkpoint nearly always fit."""


def packed(
    weight: Tensor, bias: Tensor | None = None, gain: Tensor | float = 1.0, dtype: torch.dtype | None = None
) -> nn.Module:
    """The fastest layer for `linear(x * gain, weight.to(dtype), bias)` that runs here and rounds no weight."""
    weight = weight.detach().contiguous()
    dtype = dtype or weight.dtype
    trial_input = weight[:1].to(dtype)  # an op can exist and yet fail, so each layer is called once

    if dtype == torch.float32 and torch.backends.quantized.engine == "x86":
        try:
            half_layer = HalfLinear(weight, bias, gain)
            half_layer(trial_input)
            return half_layer
        except Inexact:
            pass
        except (AttributeError, RuntimeError):
            _tell_missing("FBGEMM's fp16")
    try:
        packed_layer = PackedLinear(weight.to(dtype), bias, gain)
        packed_layer(trial_input)
        return packed_layer
    except (AttributeError, RuntimeError):
        _tell_missing("oneDNN's packed")
    return PlainLinear(weight.to(dtype), bias, gain)


@cache  # so that it is said once
def _tell_missing(products: str) -> None:
    advice = "decoding is exact but slower. torch 2.13 has them"
    say(f"{products} products do not run in torch {torch.__version__}, so plainer ones are used: {advice}")


# ---------------------------------------------------------------------------------------------------------------------
# Attention to a long text on AMD's CPUs. There MKL, which SDPA calls, has half the speed of oneDNN.

SHORTEST = 2048  # tokens; below that, a few calls for each head cost what they gain
QUERIES = range(32, 129)  # per key head: fewer are bound by memory anyway, and the scores of more outgrow the cache
STEP = 256  # oneDNN compiles a kernel for each new length, so lengths are rounded up to this


@cache
def cpu_suits() -> bool:
    return cpu_has("sse4a") and cpu_has("avx512_f") and onednn_runs()  # SSE4a is AMD's alone


def suits(queries: Tensor, span: int) -> bool:
    """Whether `attend_by_heads` beats SDPA for queries [B, key heads, N, size] on `span` cached tokens."""
    shape_suits = span >= SHORTEST and queries.shape[2] in QUERIES
    return shape_suits and queries.dtype == torch.float32 and queries.is_cpu and cpu_suits()


def attend_by_heads(queries: Tensor, entries: Tensor, mask: Tensor, past: int, scale: float) -> Tensor:
    """Attention of queries [heads, N, size] on a cache of keys and then values [2 * heads, capacity, size].

    Every query sees the first `past` tokens, so the additive mask [N, span] is applied only after them.
    """
    span = mask.shape[1]
    rounded_span = math.ceil(span / STEP) * STEP
    keys, values = entries[:, :rounded_span].chunk(2)
    tree_mask = F.pad(mask[:, past:], (0, keys.shape[1] - span), value=-torch.inf)  # hides what rounding has added
    outputs = []
    for query, key, value in zip(queries * scale, keys, values, strict=True):
        scores = onednn_product(query, key)
        scores[:, past:].add_(tree_mask)
        torch.softmax(scores, -1, out=scores)
        outputs.append(onednn_product(scores, value.T))
    return torch.stack(outputs)
