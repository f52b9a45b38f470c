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

from target.messages import say


def cpu_has(feature: str) -> bool:
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get(feature))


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
