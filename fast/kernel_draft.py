"""The drafter on kernel.c. Its layers are Qwen3's, so a draft is a tree pass in which each node may see all others."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fast.drafter import FastPath
from fast.kernel import Transformer, best_columns, product
from target.inspection import hooks_of


class KernelPath(FastPath):
    def __init__(self, drafter: Any) -> None:
        super().__init__()
        self.first_row = torch.zeros(1, dtype=torch.long)
        self.first_slot = 0 if getattr(drafter.config, "sample_from_anchor", False) else 1  # see extensions/imported.py
        self.rows = self.first_slot + drafter.block_size - 1
        self.sees_all = torch.ones(self.rows, self.rows, dtype=torch.bool)
        self.block = torch.full((1, self.rows), drafter.config.mask_token_id)
        if drafter.training or drafter.norm.weight.dtype != torch.float32:  # in training, weights change at any moment
            self.is_on = False
        elif any(hooks_of(module) or "forward" in vars(module) for module in drafter.modules()):
            self.give_way("the drafter has a hook, which the kernel would not call")
        else:
            try:
                self.transformer = _describe(drafter)
            except (ValueError, AttributeError):
                self.give_way("the drafter's layers have other parts or shapes than the kernel's")

    def encode_context(self, drafter: Any, tapped: Tensor, positions: Tensor) -> Tensor:
        return self.transformer.encode_context(tapped.float().contiguous(), positions)

    def draft(self, drafter: Any, anchor: int) -> Tensor:
        """The block's own keys and values land in the cache, past the context."""
        length = len(drafter.cache)
        drafter.cache.reserve(length + self.rows)
        entries = drafter.cache.entries.flatten(0, 2)[None]
        positions = torch.arange(length, length + self.rows)[None]
        self.block.numpy()[0, 0] = anchor
        x = torch.embedding(drafter.target.embedding.weight, self.block).float()
        if drafter.config.input_embedding_scale != 1:
            x *= drafter.config.input_embedding_scale
        self.transformer.tree_pass(x, positions, self.sees_all, entries, self.first_row)
        return x[0, self.first_slot :]

    def logits(self, drafter: Any, hidden: Tensor) -> Tensor:
        """By the 16-bit head that the target decodes with."""
        head = drafter.target.decoder.head
        if getattr(drafter, "has_shortlist", False):
            return drafter.listed_logits(hidden, drafter.rare.as_tensor(), head.weight, _linear)
        return drafter.logits(hidden, head)

    def candidates(self, drafter: Any, plain: Callable, count: int, hidden: Tensor, logits: Tensor) -> np.ndarray:
        selector = getattr(drafter, "candidate_selector", None)
        if not self.is_on or (selector and type(selector.hidden_projection) is not nn.Linear):
            return plain(hidden, logits).numpy()
        parts = [*best_columns(logits.float().contiguous(), count)]
        if selector:
            parts.append(product(hidden.contiguous(), *selector.hidden_projection.parameters()).numpy())
        return np.concatenate(parts, axis=1, dtype=np.float32)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return product(x.float().contiguous(), weight).to(x.dtype)


def _describe(drafter: Any) -> Transformer:
    size = drafter.config.head_dim
    transformer = Transformer(drafter.config, size, drafter.frequencies[: size // 2], drafter.rope_gain, drafter.norm)
    transformer.add_context(drafter.fc, drafter.hidden_norm)
    for layer in drafter.layers:
        transformer.add_layer(layer, size**-0.5, layer.window, layer.causal)
    return transformer
