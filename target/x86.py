"""Packed linear layers for x86 CPUs, where PyTorch's default product makes 16 rows cost five times one row.

Their ops are private or deprecated, and are named in this file alone. Where one fails, the next kind of layer is taken.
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
    x86 = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
    native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has("avx512_bf16"))
    return x86 and weight.device.type == "cpu" and native


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def onednn_runs() -> bool:
    return isinstance(packed(torch.full((1, 1), 1 / 3, device="cpu")), PackedLinear)  # fp16 would round a third


class PlainLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, gain: Tensor | float) -> None:
        super().__init__()
        self.packed, self.bias = (weight * gain).to(weight.dtype), bias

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
        # FBGEMM packs column by column. At such a width a column's numbers would all share a few lines of the cache.
        self.padding = 16 if inputs % 1024 == 0 else 0
        scaled = torch.from_numpy(np.zeros((outputs, inputs + self.padding), np.float32))  # numpy takes huge pages
        scaled[:, :inputs] = weight
        scale = 2.0 ** (15 - math.frexp(max(map(abs, scaled.aminmax())))[1])  # to the top of fp16's range
        scaled *= scale
        if not all(np.array_equal(rows.half().float(), rows) for rows in scaled.split(32)):
            raise Inexact
        self.packed, self.gain = torch.ops.quantized.linear_prepack_fp16(scaled, bias), torch.as_tensor(gain / scale)
        self.product = torch.ops.quantized.linear_dynamic_fp16.op  # its Python wrapper would add 3% to a pass

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain
        return self.product(F.pad(x, (0, self.padding)) if self.padding else x, self.packed)


class Inexact(Exception):
    """fp16 would round the weight. Those of a 16-bit checkpoint nearly always fit."""


def packed(
    weight: Tensor, bias: Tensor | None = None, gain: Tensor | float = 1.0, dtype: torch.dtype | None = None
) -> nn.Module:
    """A layer for `linear(x * gain, weight.to(dtype), bias)`. It is a HalfLinear only if that changes no bit."""
    weight, dtype = weight.detach().contiguous(), dtype or weight.dtype
    halves = dtype == torch.float32 and torch.backends.quantized.engine == "x86"
    for kind in [HalfLinear, PackedLinear] if halves else [PackedLinear]:
        try:
            layer = kind(weight if kind is HalfLinear else weight.to(dtype), bias, gain)
            layer(weight[:1].to(dtype))
            return layer
        except Inexact:
            pass
        except (AttributeError, RuntimeError):
            _tell_missing("FBGEMM's fp16" if kind is HalfLinear else "oneDNN's packed")
    return PlainLinear(weight.to(dtype), bias, gain)


@cache
def _tell_missing(products: str) -> None:
    advice = "decoding is exact but slower. torch 2.13 has them"
    say(f"{products} products do not run in torch {torch.__version__}, so plainer ones are used: {advice}")


# ---------------------------------------------------------------------------------------------------------------------
# Attention to a long text on AMD's CPUs. There MKL, which SDPA calls, has half the speed of oneDNN.

SHORTEST = 2048  # tokens; below that, a few calls for each head cost what they gain
QUERIES = range(32, 129)  # to a key head; fewer wait for memory either way, and the scores of more outgrow the cache
STEP = 256  # oneDNN compiles a kernel for each new length, so lengths are rounded up to this


@cache
def cpu_suits() -> bool:
    return cpu_has("sse4a") and cpu_has("avx512_f") and onednn_runs()  # SSE4a is AMD's alone


def suits(queries: Tensor, span: int) -> bool:
    fits = span >= SHORTEST and queries.shape[2] in QUERIES and queries.dtype == torch.float32
    return fits and queries.is_cpu and cpu_suits()


def attend_by_heads(queries: Tensor, entries: Tensor, mask: Tensor, past: int, scale: float) -> Tensor:
    """Queries [heads, N, size] on a cache [2 * heads, capacity, size], through a mask [N, span] that hides no past."""
    span, mixed = mask.shape[1], []
    keys, values = entries[:, : math.ceil(span / STEP) * STEP].chunk(2)
    tree_mask = F.pad(mask[:, past:], (0, keys.shape[1] - span), value=-torch.inf)
    for query, key, value in zip(queries * scale, keys, values, strict=True):
        scores = onednn_product(query, key)
        scores[:, past:].add_(tree_mask)
        mixed.append(onednn_product(torch.softmax(scores, -1, out=scores), value.T))
    return torch.stack(mixed)
