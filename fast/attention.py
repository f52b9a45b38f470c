"""Attention of a few queries on a long text, spread over a whole GPU.

Given a mask, SDPA's kernel starts a thread block for each tile of queries in each head, and that block walks all the
keys alone. A tree has so few queries that most of the GPU would idle. Plain products have no such limit: the scores
are tiled along the keys, and the values are summed in parts of the keys, side by side. One softmax spans all the
parts, so one that is wholly masked just gets weights of zero.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from common.devices import has_values, sdpa
from common.messages import say
from target.check import close, rounding_tolerance

PART = 256  # keys
SHORTEST = 2048  # keys; on fewer, SDPA's one kernel is about as quick as these five
ENOUGH_BLOCKS = 100  # an H100 has 132 multiprocessors


def sdpa_blocks(query: Tensor) -> int:
    """The thread blocks of SDPA's memory-efficient kernel, for queries [B, heads, n, size]."""
    batch, heads, queries, size = query.shape
    tile = 64 if size <= 128 else 32
    return batch * heads * math.ceil(queries / tile)


def split_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None = None) -> Tensor:
    """As SDPA, on [B, heads, n or keys, size], with a mask that is boolean or additive."""
    batch, heads, queries, size = query.shape
    keys = key.shape[2]
    if keys < SHORTEST or keys % PART or sdpa_blocks(query) >= ENOUGH_BLOCKS:
        return sdpa(query, key, value, mask, scale=scale)
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)

    scores = _product_in_fp32(query.flatten(0, 1), key.flatten(0, 1).mT).view(batch, heads, queries, keys)
    weights = torch.add(mask, scores, alpha=scale or size**-0.5).softmax(-1)
    by_part = weights.unflatten(-1, (-1, PART)).transpose(2, 3)  # [B, heads, parts, n, PART]
    by_part = by_part.to(value.dtype, memory_format=torch.contiguous_format)
    mixed = _product_in_fp32(by_part.flatten(0, 2), value.reshape(-1, PART, size))
    return mixed.view(batch, heads, -1, queries, size).sum(2).to(query.dtype)


def _product_in_fp32(first: Tensor, second: Tensor) -> Tensor:
    """Rounded to 16 bits, a score of 20 would be off by a tenth. SDPA's kernel does not round it either."""
    if first.dtype == torch.float32 or first.device.type == "cpu":
        return torch.bmm(first.float(), second.float())
    return torch.bmm(first, second, out_dtype=torch.float32)


@cache
def checked_attention(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """`split_attention` if it agrees with SDPA here, and else SDPA."""
    rng = torch.Generator().manual_seed(0)
    key, value = torch.randn(2, 1, 2, SHORTEST, 64, generator=rng, device="cpu").to(device, dtype)
    if not has_values(key):
        return split_attention
    query = key[:, :, :3].contiguous()
    mask = (torch.arange(SHORTEST, device=device) < SHORTEST // 3).repeat(3, 1)
    try:
        if close(split_attention(query, key, value, mask), sdpa(query, key, value, mask), rounding_tolerance(key)):
            return split_attention
        fault = "its result differs from SDPA's"
    except RuntimeError as error:
        fault = str(error).partition("\n")[0]
    say(f"Attention does not split its keys, which is slower on long texts: {fault}", on_any_rank=True)
    return sdpa
