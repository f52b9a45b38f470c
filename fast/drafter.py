"""A draft on kernel.c: two calls in place of model.py's two hundred, which take longer than their arithmetic.

model.py stays in charge. It makes each text's first draft and every 64th as well, and from the first time that the two
differ it makes them all. So an edit to it is what runs, and kernel.c need not follow.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import model
from common.graphs import python_effects
from common.messages import say
from extensions.dflash2 import BlockConv, Selector
from extensions.ubtree import EmbeddingSelector
from fast.kernel import Transformer
from target.check import close
from target.inspection import is_plain

KNOWN_PARTS = (model.Drafter, model.Layer, model.Attention, model.MLP, model.RMSNorm)
KNOWN_EXTENSIONS = (BlockConv, Selector, EmbeddingSelector)
CHECK_INTERVAL = 64  # drafts; an edit may show only in a long text
FIRST_ROW = torch.zeros(1, dtype=torch.long)


class KernelDraft:
    """Made from a drafter's weights as they are now."""

    def __init__(self, drafter: model.Drafter) -> None:
        self.transformer: Transformer | None = None
        self.drafts = 0  # of this text
        if not is_plain(drafter, [*KNOWN_PARTS, *KNOWN_EXTENSIONS]):
            self._give_way("the drafter has a hook, or a layer of another kind")
            return
        try:
            self.transformer = _describe(drafter)
        except (ValueError, AttributeError):
            self._give_way("the drafter's layers have other parts or shapes than the kernel's")

    def draft(
        self, drafter: model.Drafter, tapped: Tensor, anchor: int, block_size: int, plain: Callable[[], Tensor]
    ) -> Tensor:
        """Cache the states [n, K*H] that end the context, and return the slots' hidden states. So does `plain`."""
        if not self.transformer:
            return plain()
        is_checked = self.drafts % CHECK_INTERVAL == 0
        self.drafts += 1
        hidden = _draft(self.transformer, drafter, tapped, anchor, block_size)
        if not is_checked:
            return hidden

        with python_effects(list(drafter.modules())) as effects:
            expected = plain()  # which writes its own context over the kernel's
        if effects:
            self._give_way(effects[0])
        elif not close(hidden, expected, tolerance=1e-4):
            self._give_way("model.py's draft differs from the kernel's")
        return expected

    def _give_way(self, reason: str) -> None:
        say(f"Drafting with PyTorch, which is slower: {reason}")
        self.transformer = None


def _describe(drafter: model.Drafter) -> Transformer:
    size = drafter.config.head_dim
    frequencies = drafter.frequencies[size // 2 :]
    transformer = Transformer(drafter.config, size, frequencies, drafter.rope_gain, drafter.norm)
    transformer.add_context(drafter.fc, drafter.hidden_norm)
    for layer in drafter.layers:
        transformer.add_layer(layer, size**-0.5, layer.window, layer.causal)
    return transformer


def _draft(transformer: Transformer, drafter: model.Drafter, tapped: Tensor, anchor: int, block_size: int) -> Tensor:
    """The block is a tree in which each node may see all the others. Its keys and values land past the context."""
    config = drafter.config
    length = drafter.cache.length
    cache = drafter.reserve(length + block_size).flatten(0, 2)[None]
    context_positions = torch.arange(length - len(tapped), length)
    transformer.write_context(tapped.float().contiguous()[None], context_positions[None], cache, FIRST_ROW)

    tokens = torch.tensor([anchor] + [config.mask_token_id] * (block_size - 1))
    x = drafter.target.embedding.weight.index_select(0, tokens).float() * config.input_embedding_scale
    positions = torch.arange(length, length + block_size)
    sees_all = torch.ones(block_size, block_size, dtype=torch.bool)
    transformer.tree_pass(x[None], positions[None], sees_all, cache, FIRST_ROW)
    return x[1:]
