"""Attention over a tree: each node sees the past and its own ancestors, in a preallocated KV cache."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from common.devices import matmul, sdpa
from common.messages import Refusal

Rows = slice | Tensor  # of the caches, which have a row for each sequence


class TreePass:
    """What the layers share in one pass: N nodes, root first and parents before children, in each of B rows."""

    tapped: Tensor  # [B, N, K*H], once the pass has run

    def __init__(self, positions: Tensor, ancestors: Tensor, rows: Rows, span: int, start: int | None = None) -> None:
        """`rows` is a slice from row 0, unless `start` is given."""
        batch, nodes = positions.shape
        self.positions = positions  # [B, N]; the root's position is also the length of the past
        self.ancestors = ancestors  # [N, N], true where column j is node i or an ancestor of it
        self.rows = rows  # the B rows of the caches
        self.span = span  # how much of a KV cache is read
        self.start = start  # the root's position, if there is one row and Python may know its length
        self.row_ids = rows if isinstance(rows, Tensor) else torch.arange(batch, device=positions.device)
        self.entries = positions[:, :1] + torch.arange(nodes, device=positions.device)  # where the nodes are cached
        self.masks: dict[int | None, Tensor] = {}  # by window, for all the layers that have it
        self.terms: list[Any] = []  # what each DeltaNet layer needs for a commit

    def first(self, window: int | None) -> int:
        """No node sees an entry before this one."""
        if window is None or self.start is None:
            return 0
        return max(0, self.start - window + 1)

    def add_mask(self, window: int | None, group: int, dtype: torch.dtype) -> None:
        """Make the additive mask [B, 1, group * N, span - first]. `group` query heads share each key head."""
        batch, nodes = self.positions.shape
        first = self.first(window)
        columns = torch.arange(first, self.span, device=self.positions.device).expand(batch, -1)
        node_columns = self.entries - first
        is_past = columns < self.positions[:, :1]
        visible = is_past[:, None].expand(-1, nodes, -1)
        visible = visible.scatter(2, node_columns[:, None].expand(-1, nodes, -1), self.ancestors.expand(batch, -1, -1))
        if window is not None:  # by position: a node's place in the cache says nothing of its depth
            key_positions = columns.scatter(1, node_columns, self.positions)
            visible = visible & (self.positions[:, :, None] - key_positions[:, None] < window)
        additive = torch.where(visible, 0.0, -torch.inf).to(dtype)
        self.masks[window] = additive.repeat(1, group, 1)[:, None]


class KVCache(nn.Module):
    entries: Tensor  # [rows, keys' heads then values' heads, capacity, head size]

    def __init__(self, entries: Tensor) -> None:
        super().__init__()
        self.register_buffer("entries", entries)

    def resize(self, capacity: int) -> None:
        self.entries = F.pad(self.entries, (0, 0, 0, capacity - self.entries.shape[2]))

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        """Copy some entries to other places, to close the gaps that rejected nodes leave."""
        self.entries.index_copy_(2, destinations, self.entries.index_select(2, sources))


class AttentionCache(KVCache):
    """One layer's keys and values, and its way of attending to them."""

    stand_in: Callable | None = None  # for SDPA, if fast/attention.py has given one

    def __init__(self, query: Tensor, key: Tensor, rows: int, window: int | None, **options: Any) -> None:
        _, key_heads, _, head_size = key.shape
        super().__init__(key.new_zeros(rows, 2 * key_heads, 0, head_size))
        self.window = window
        self.group = query.shape[1] // key_heads
        self.query_dtype = query.dtype
        self.scale = options.get("scaling") or head_size**-0.5
        self.softcap = options.get("softcap")
        self.sinks = options.get("s_aux")  # a score for each head, which takes its share of attention and has no value

    def attend(self, query: Tensor, key_value: Tensor, tree: TreePass) -> Tensor:
        """Cache the nodes' keys and values, then attend: [B, heads, N, size] -> [B, N, heads, size]."""
        entries = self.entries
        if tree.start is None:
            entries.transpose(1, 2).index_put_((tree.row_ids[:, None], tree.entries), key_value.transpose(1, 2))
        else:
            entries[tree.rows, :, tree.start : tree.span] = key_value
        keys, values = entries[tree.rows, :, tree.first(self.window) : tree.span].chunk(2, dim=1)

        # Query heads that share a key head are stacked as extra queries, so that the cache is read once, uncopied.
        stacked = query.reshape(*keys.shape[:2], -1, query.shape[-1])
        mask = tree.masks[self.window]
        if self.softcap is not None or self.sinks is not None:
            mixed = self._attend_by_hand(stacked, keys, values, mask)
        else:
            mixed = (self.stand_in or sdpa)(stacked, keys, values, mask, scale=self.scale)
        return mixed.reshape(query.shape).transpose(1, 2)

    def _attend_by_hand(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """SDPA has neither a soft cap nor sinks."""
        scores = (queries @ keys.mT).float() * self.scale
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores = scores + mask
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            nodes = queries.shape[2] // self.group
            sinks = self.sinks.float().repeat_interleave(nodes)
            total = total.logaddexp(sinks.view(keys.shape[1], -1, 1))
        return matmul((scores - total).exp().to(values.dtype), values)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: None, tree: TreePass, **__: Any) -> tuple:
    """What transformers' attention layers call in place of SDPA."""
    size = value.shape[-1]
    if size != key.shape[-1]:  # DeepSeek's values are narrower than its keys
        value = F.pad(value, (0, key.shape[-1] - size))
    mixed = module.tree_cache.attend(query, torch.cat([key, value], dim=1), tree)
    return mixed[..., :size].contiguous(), None


def _survey(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> tuple:
    """Called in place of SDPA once, to give the layer the cache that it asks for. The mask is its window's length."""
    if not isinstance(attention_mask, int | None):
        raise Refusal("the target makes its own attention mask, so its layers do not run a tree. Use another family")
    module.tree_cache = AttentionCache(query, key, window=attention_mask, **options)
    return query.new_zeros(1, 1, query.shape[1], value.shape[-1]), None


SURVEY = "nanodflash_survey"
TREE = "nanodflash_tree"
AttentionInterface.register(TREE, _attend)
AttentionInterface.register(SURVEY, _survey)
AttentionMaskInterface.register(SURVEY, lambda local_size=None, **_: local_size)
