"""Copies of a drafter's weights that make decoding faster.

The drafter itself is never copied, so an edited one runs as it was written. Only inside `with packed(drafter):` do its
plain linear layers multiply by copies in the CPU's own layout (target/linear.py). Their `.weight` stays what it was.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch.nn.functional as F
from torch import nn

from target.inspection import weights_checksum
from target.x86 import can_pack
from target.x86 import packed as packed_linear


class Packed(AbstractContextManager):
    def __init__(self, drafter: Any, linears: list[nn.Linear], key: int) -> None:
        self.key, target, size = key, drafter.target, drafter.config.shortlist
        self.linears = {linear: packed_linear(linear.weight, linear.bias).forward for linear in linears}
        self.codebooks = drafter.candidate_selector and drafter.candidate_selector.codebooks()
        self.head: Callable | None = None  # for the shortlist's first ids
        if 0 < size < drafter.config.vocab_size:
            rows = target.head.weight[:size]
            self.head = packed_linear(rows) if linears and can_pack(rows) else partial(F.linear, weight=rows)

    def __enter__(self) -> None:
        for linear, forward in self.linears.items():
            vars(linear)["forward"] = forward

    def __exit__(self, *_: object) -> None:
        for linear in self.linears:
            del vars(linear)["forward"]


_kept: WeakKeyDictionary[nn.Module, Packed] = WeakKeyDictionary()


def packed(drafter: Any) -> Packed:
    """The last text's copies if no weight has changed since, and else new ones.

    Nothing is packed for a drafter in training mode, whose weights may change at any moment, or for compiled graphs.
    """
    target, linears = drafter.target, []
    if not (drafter.training or target.compile):
        linears = [module for module in drafter.modules() if _is_plain(module) and can_pack(module.weight)]
    head = target.head.weight[: drafter.config.shortlist]
    weights = weights_checksum([*drafter.parameters(), *drafter.buffers()])
    key = hash((weights, *linears, head.shape, float(head.float().norm())))
    if drafter not in _kept or _kept[drafter].key != key:
        _kept[drafter] = Packed(drafter, linears, key)
    return _kept[drafter]


def _is_plain(module: nn.Module) -> bool:
    """A subclass, a parametrisation, a pre-hook or a replaced forward may multiply by something else than `.weight`."""
    return type(module) is nn.Linear and "forward" not in vars(module) and not module._forward_pre_hooks
