"""Attention over a tree: each node sees the past and its own ancestors, in a preallocated cache."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface

from target.x86 import attend_by_heads, suits


def without_cudnn(device: torch.device) -> AbstractContextManager:
    """cuDNN's attention builds a plan for every new length, and our lengths change with every pass."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others) if device.type == "cuda" else nullcontext()


def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    with without_cudnn(query.device):
        return F.scaled_dot_product_attention(query, key, value, mask, **options)


class TreePass:
    """What the layers share in one pass: N nodes, root first and parents before children, in each of B rows."""

    def __init__(self, positions: Tensor, ancestors: Tensor, rows: slice, span: int, start: int | None = None) -> None:
        self.positions = positions  # [B, N]; the root's position is also the length of the past
        self.ancestors = ancestors  # [N, N], true where column j is node i or an ancestor of it
        self.rows = rows  # the B rows of the cache
        self.span = span  # how much of the cache is read
        self.start = start  # the root's position, if there is one row and the pass is no graph
        batch, nodes = (torch.arange(size, device=positions.device) for size in positions.shape)
        self.each_row, self.entries = batch[:, None], positions[:, :1] + nodes  # where the nodes are cached
        self.masks: dict[int | None, Tensor] = {}
        self.turns: Tensor | None = None  # RoPE, as the fast path wants it
        self.moves: tuple[Tensor, Tensor] | None = None  # of a commit: the entries that it keeps, and their new places

    def first(self, window: int | None) -> int:
        """No node sees an entry before this one."""
        return 0 if window is None or self.start is None else max(0, self.start - window + 1)

    def mask(self, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        """The additive mask [B, 1, group * N, span - first], made once for all the layers with this window."""
        if window not in self.masks:
            (rows, nodes), entries = self.positions.shape, self.entries - self.first(window)
            index = torch.arange(self.first(window), self.span, device=self.positions.device).expand(rows, -1)
            past = (index < self.positions[:, :1])[:, None].expand(-1, nodes, -1)
            visible = past.scatter(2, entries[:, None].expand(-1, nodes, -1), self.ancestors.expand(rows, -1, -1))
            if window is not None:  # by position: a node's place in the cache says nothing of its depth
                key_positions = index.scatter(1, entries, self.positions)
                visible = visible & (self.positions[:, :, None] - key_positions[:, None] < window)
            self.masks[window] = torch.where(visible, 0.0, -torch.inf).to(dtype).repeat(1, group, 1)[:, None]
        return self.masks[window]


class AttentionCache(nn.Module):
    """One layer's keys and values, and its way of attending to them."""

    entries: Tensor  # [rows, keys' heads then values' heads, capacity, head size]

    def __init__(self, key: Tensor, rows: int, window: int | None, **options: Any) -> None:
        super().__init__()
        self.register_buffer("entries", key.new_zeros(rows, 2 * key.shape[1], 0, key.shape[3]))
        self.window, self.scale = window, options.get("scaling") or key.shape[3] ** -0.5
        self.softcap, self.sinks = options.get("softcap"), options.get("s_aux")

    def grow(self, capacity: int) -> None:
        self.entries = F.pad(self.entries, (0, 0, 0, capacity - self.entries.shape[2]))

    def attend(self, query: Tensor, key_value: Tensor, tree: TreePass) -> Tensor:
        """Cache the nodes' keys and values, then attend: [B, heads, N, size] -> [B, N, heads, size]."""
        cached = self.entries[tree.rows]
        if tree.start is None:
            cached.transpose(1, 2).index_put_((tree.each_row, tree.entries), key_value.transpose(1, 2))
        else:
            cached[:, :, tree.start : tree.span] = key_value
        keys, values = cached[:, :, tree.first(self.window) : tree.span].chunk(2, dim=1)
        # Query heads that share a key head are stacked as extra queries, so that the cache is read once, uncopied.
        stacked = query.reshape(*keys.shape[:2], -1, query.shape[-1])
        mask = tree.mask(self.window, query.shape[1] // keys.shape[1], query.dtype)
        if self.softcap is None and self.sinks is None:
            if tree.start is not None and self.window is None and suits(stacked, tree.span):
                mixed = attend_by_heads(stacked[0], cached[0], mask[0, 0], tree.start, self.scale)
            else:
                mixed = sdpa(stacked, keys, values, mask, scale=self.scale)
            return mixed.reshape(query.shape).transpose(1, 2)
        scores = (stacked @ keys.mT).float() * self.scale
        scores = mask + (scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap)
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:  # a score for each head, which takes its share of attention and has no value
            total = total.logaddexp(self.sinks.float().repeat_interleave(query.shape[2]).view(keys.shape[1], -1, 1))
        return ((scores - total).exp().to(values.dtype) @ values).reshape(query.shape).transpose(1, 2)

    def commit(self, tree: TreePass, path: Tensor | None) -> None:
        """Close the gaps that the rejected nodes leave. A whole chain (no path) is in place already."""
        if path is not None:
            kept, places = tree.moves = tree.moves or (tree.entries[0, path], tree.entries[0, : len(path)])
            self.entries.index_copy_(2, places, self.entries.index_select(2, kept))


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: None, tree: TreePass, **__: Any) -> tuple:
    """What transformers' attention layers call in place of SDPA."""
    size = value.shape[-1]
    if size != key.shape[-1]:  # DeepSeek's values are narrower than its keys
        value = F.pad(value, (0, key.shape[-1] - size))
    return module.tree_cache.attend(query, torch.cat([key, value], dim=1), tree)[..., :size].contiguous(), None


def _survey(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> tuple:
    """Called in its place once, with the window's length for a mask. Gives the layer the cache that it asks for."""
    if not isinstance(attention_mask, int | None):
        raise NotImplementedError("it makes its own attention mask")
    module.tree_cache = AttentionCache(key, window=attention_mask, **options)
    return query.new_zeros(1, 1, query.shape[1], value.shape[-1]), None


SURVEY, TREE = "nanodflash_survey", "nanodflash_tree"
AttentionInterface.register(TREE, _attend)
AttentionInterface.register(SURVEY, _survey)
AttentionMaskInterface.register(SURVEY, lambda local_size=None, **_: local_size)
