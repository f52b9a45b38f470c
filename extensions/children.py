"""From a draft to the heap's `children(path)`. The device picks each slot's candidates, and the host does the rest."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ddtree import Children
from extensions.selector import SlotRanker
from model import Cache

_codebooks: WeakKeyDictionary[Cache, list[np.ndarray]] = WeakKeyDictionary()  # an edited drafter gets a new cache


def candidates(selector: Any, count: int, hidden: Tensor, logits: Tensor) -> Tensor:
    """For each slot: its `count` best tokens, their log q, and the selector's gates.

    They lie side by side, so that the device is waited for once. fp32 holds any token id.
    """
    log_q, tokens = logits.log_softmax(-1, dtype=torch.float32).topk(count)
    gates = selector.hidden_projection(hidden) if selector else hidden[:, :0]
    return torch.cat([tokens.float(), log_q, gates.float()], dim=1)


def drafted_children(drafter: Any, anchor: int, hidden: Tensor, logits: Tensor, width: int) -> Children:
    """A node's children are the next slot's `width` best tokens, given the node's own token.

    Only a DFlash 2 drafter has a selector to score that with. Any other offers the same tokens to every node.
    """
    selector = getattr(drafter, "candidate_selector", None)
    count = min(selector.top_k if selector else width, logits.shape[-1])
    plain = partial(candidates, selector, count)
    if hasattr(drafter, "candidates"):  # as fast/'s stand-in has
        table = drafter.candidates(plain, count, hidden, logits)
    else:
        table = plain(hidden, logits).cpu().numpy()
    tokens = table[:, :count].astype(np.int64)
    log_q = table[:, count : 2 * count]
    gates = table[:, 2 * count :]

    if selector and drafter.cache not in _codebooks:
        _codebooks[drafter.cache] = selector.codebooks()
    codebooks = _codebooks.get(drafter.cache, [])

    @cache  # a tree may never reach the later slots
    def ranker(slot: int) -> SlotRanker:
        return SlotRanker(tokens[slot], log_q[slot], gates[slot], successors=codebooks[1])

    @cache  # many nodes share their depth and their token
    def after(slot: int, parent: int | None) -> dict[int, float]:
        if parent is None:
            return dict(zip(tokens[slot].tolist(), log_q[slot].tolist(), strict=True))
        return ranker(slot).best(predecessor=codebooks[0][parent], count=width)

    def children(path: tuple[int, ...]) -> Iterable[tuple[int, float]]:
        if len(path) >= len(tokens):
            return []
        parent = path[-1] if path else anchor
        return after(len(path), parent if selector else None).items()

    return children
