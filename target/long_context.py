"""Attention to a long text on AMD's CPUs. There MKL, which SDPA calls, has half the speed of oneDNN."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from target.linear import cpu_has, onednn_product, onednn_runs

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
