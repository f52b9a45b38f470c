"""A draft on kernel.c: three calls in place of model.py's two hundred, which take longer than their arithmetic.

model.py stays in charge. It makes the first draft as well, and another whenever a text is twice as long as any before.
If the two ever differ, it makes all the rest. So an edit to it is what runs, and kernel.c need not follow.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from common.graphs import python_effects
from common.messages import say
from extensions.dflash2 import BlockConv, Selector
from extensions.ubtree import EmbeddingSelector
from fast.kernel import Transformer, product
from model import MLP, Attention, Drafter, Layer, RMSNorm
from target.check import close
from target.inspection import is_plain

KNOWN_PARTS = (Drafter, Layer, Attention, MLP, RMSNorm, BlockConv, Selector, EmbeddingSelector)


class KernelDraft:
    """Made from a drafter's weights as they are now."""

    def __init__(self, drafter: Drafter) -> None:
        self.transformer: Transformer | None = None
        self.checked_length = 0  # of the longest context on which model.py has agreed
        self.first_row = torch.zeros(1, dtype=torch.long)
        if not is_plain(drafter, KNOWN_PARTS):
            self._give_way("the drafter has a hook, or a layer of another kind")
            return
        try:
            self.transformer = _describe(drafter)
        except (ValueError, AttributeError):
            self._give_way("the drafter's layers have other parts or shapes than the kernel's")

    def draft(
        self, drafter: Drafter, tapped: Tensor, anchor: int, block_size: int, plain: Callable[[], Tensor]
    ) -> Tensor:
        """Cache the states [n, K*H] that end the context, and return the slots' hidden states. So does `plain`."""
        if not self.transformer:
            return plain()
        hidden = self._run(self.transformer, drafter, tapped, anchor, block_size)
        if drafter.cache.length < 2 * self.checked_length:
            return hidden

        with python_effects(list(drafter.modules())) as effects:
            expected = plain()  # which writes its own context over the kernel's
        if effects:
            self._give_way(effects[0])
        elif not close(hidden, expected, tolerance=1e-4):
            self._give_way("model.py's draft differs from the kernel's")
        self.checked_length = drafter.cache.length
        return expected

    def _run(self, transformer: Transformer, drafter: Drafter, tapped: Tensor, anchor: int, size: int) -> Tensor:
        """The block is a tree in which each node may see all the others. Its keys and values land past the context."""
        config = drafter.config
        length = drafter.cache.length
        cache = drafter.reserve(length + size).flatten(0, 2)[None]
        positions = torch.arange(length - len(tapped), length + size)[None]
        transformer.write_context(tapped.float().contiguous()[None], positions[:, :-size], cache, self.first_row)

        tokens = torch.tensor([anchor] + [config.mask_token_id] * (size - 1))
        x = drafter.target.embedding.weight.index_select(0, tokens).float()
        if config.input_embedding_scale != 1:
            x *= config.input_embedding_scale
        sees_all = torch.ones(size, size, dtype=torch.bool)
        transformer.tree_pass(x[None], positions[:, -size:], sees_all, cache, self.first_row)
        return x[1:]

    def _give_way(self, reason: str) -> None:
        say(f"Drafting with PyTorch, which is slower: {reason}")
        self.transformer = None


def _describe(drafter: Drafter) -> Transformer:
    size = drafter.config.head_dim
    frequencies = drafter.frequencies[size // 2 :]
    transformer = Transformer(drafter.config, size, frequencies, drafter.rope_gain, drafter.norm)
    transformer.add_context(drafter.fc, drafter.hidden_norm)
    for layer in drafter.layers:
        transformer.add_layer(layer, size**-0.5, layer.window, layer.causal)
    return transformer


class KernelShortlist:
    """The head's rows for the first `size` ids, followed by those of a text's rare tokens, so that one product does."""

    def __init__(self, head: Tensor, size: int) -> None:
        self.head = head
        self.size = size
        self.rows = torch.empty_like(head)  # takes memory only as far as it is filled
        self.rows[:size] = head[:size]
        self.tokens = torch.arange(len(head))  # of each row
        self.count = size  # of the rows in use

    def add(self, rare: Iterable[int]) -> None:
        for token in rare:
            self.rows[self.count] = self.head[token]
            self.tokens[self.count] = token
            self.count += 1

    def __call__(self, hidden: Tensor) -> Tensor:
        return product(hidden.float().contiguous(), self.rows[: self.count]).to(hidden.dtype)
