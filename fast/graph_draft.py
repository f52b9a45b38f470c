"""The drafter at fixed shapes, as CUDA graphs or compiled. It runs model.py's own layers."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fast.attention import PART, checked_attention
from fast.drafter import FastPath, replaced
from fast.graphs import Graphs, compiled
from model import View, block_mask
from target.decoder import capacity_for
from target.inspection import hooks_of

CONTEXT_ROWS = 32  # a graph encodes this many tokens of context


class GraphPath(FastPath):
    def __init__(self, drafter: Any) -> None:
        super().__init__()
        self.graphs: Graphs = drafter.target.graphs.sibling()  # which may fail without stopping the target's
        if any(map(hooks_of, drafter.modules())):
            self.graphs.turn_off("the drafter has a hook, which a replay would not call")
            self.is_on = False
        self.attention = checked_attention(drafter.target.device, drafter.norm.weight.dtype)
        self.compiled_layers = {}
        if drafter.target.compile and not drafter.training:
            self.compiled_layers = {layer: compiled(layer.forward) for layer in drafter.layers}

    def encode_context(self, drafter: Any, tapped: Tensor, positions: Tensor) -> Tensor:
        if len(tapped) > CONTEXT_ROWS:  # as after a prompt
            return type(drafter).encode_context(drafter, tapped, positions)
        function = partial(type(drafter).encode_context, drafter)
        keys_values = self._run(drafter, "context", function, tapped, positions, rows=CONTEXT_ROWS)
        return keys_values[:, :, :, : len(tapped)]

    def draft(self, drafter: Any, anchor: int) -> Tensor:
        length = len(drafter.cache)
        span = capacity_for(length)
        function = partial(_draft, drafter, span)
        address = drafter.cache.entries.data_ptr()
        with ExitStack() as stack:
            for layer in drafter.layers:
                stack.enter_context(replaced(layer.self_attn, sdpa=self.attention))
            for layer, forward in self.compiled_layers.items():
                stack.enter_context(replaced(layer, forward=forward))
            return self._run(drafter, "draft", function, torch.tensor([anchor, length]), key=span, address=address)

    def logits(self, drafter: Any, hidden: Tensor) -> Tensor:
        return drafter.logits(hidden)  # its few kernels are launched while the draft runs

    def candidates(self, drafter: Any, plain: Callable, count: int, hidden: Tensor, logits: Tensor) -> np.ndarray:
        return self._run(drafter, "candidates", plain, hidden, logits, key=count).cpu().numpy()

    def _run(
        self, drafter: Any, name: str, function: Callable, *inputs: Tensor, address: int = 0, **options: Any
    ) -> Tensor:
        """`address` is that of the cache, if the function reads it."""
        options |= dict(depends_on=(address, drafter.target.checksum), watch=drafter.modules)
        [output] = self.graphs.run(name, lambda *each: (function(*each),), *inputs, **options)
        return output


def _draft(drafter: Any, span: int, numbers: Tensor) -> Tensor:
    """`Drafter.draft`, for an anchor and a length that only the device knows.

    Each layer reads the last `span` positions, or its window. The mask hides any that lie before 0.
    """
    anchor, length = numbers.split(1)
    block = length + torch.arange(drafter.block_size, device=numbers.device)[None]
    by_kind = {}  # the positions that a kind of layer reads, and its mask
    for causal, window in dict.fromkeys((layer.causal, layer.window) for layer in drafter.layers):
        reach = min(span, window or span)
        if reach >= PART:  # with the block's own keys, they fill whole parts
            reach += -(reach + drafter.block_size) % PART
        places = length + torch.arange(-reach, 0, device=numbers.device)
        mask = block_mask(places, block, torch.zeros_like(anchor), causal, window)
        by_kind[causal, window] = places.clamp(min=0), mask
    views = []
    for layer, keys_values in zip(drafter.layers, drafter.cache.entries, strict=True):
        places, mask = by_kind[layer.causal, layer.window]
        views.append([View(keys_values.index_select(2, places), mask)])
    return drafter.run_blocks(anchor, block, views)[0]
