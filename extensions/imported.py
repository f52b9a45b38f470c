"""What the drafters of speculators and DeepSpec add to DFlash. checkpoint/imported.py reads them.

    block      t4 [m] [m]       with sample_from_anchor, every row guesses the token after its own,
    guesses    t5  t6  t7       so the block runs a row fewer

A drafter may also have a head of its own for a part of the vocabulary, and DSpark has a Markov head.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from model import Drafter, View
from target import Target


class MarkovHead(nn.Module):
    """DSpark's: b after a scores logit(b) + <w1[a], w2[b]>. To the tree, that is a selector whose gates are all 1."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.top_k = config.selector_top_k
        self.markov_w1 = nn.Embedding(config.vocab_size, config.markov_rank)
        self.markov_w2 = nn.Linear(config.markov_rank, config.vocab_size, bias=False)

    def hidden_projection(self, hidden: Tensor) -> Tensor:
        return hidden.new_ones(len(hidden), self.markov_w2.in_features)

    def codebooks(self) -> list[np.ndarray]:
        return [table.weight.float().numpy(force=True) for table in (self.markov_w1, self.markov_w2)]

    def along_chain(self, anchor: int, logits: Tensor) -> Tensor:
        """The slots' logits [slots, V], each given the best token of the slot before. They span the vocabulary."""
        previous = logits.new_full((1,), anchor, dtype=torch.long)
        rows = []
        for slot_logits in logits:
            rows.append(slot_logits + self.markov_w2(self.markov_w1(previous)))
            previous = rows[-1].argmax(-1)
        return torch.cat(rows)


class ImportedDrafter(Drafter):
    def __init__(self, config: Any, target: Target) -> None:
        super().__init__(config, target)
        if config.draft_vocab_size:
            self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)
            self.head_tokens = nn.Parameter(torch.arange(config.draft_vocab_size), requires_grad=False)  # of its rows
        if config.markov_rank:
            self.candidate_selector = MarkovHead(config)

    def run_blocks(
        self, anchors: Tensor, positions: Tensor, views: list[list[View]], recompute: bool = False
    ) -> Tensor:
        if not self.config.sample_from_anchor:
            return super().run_blocks(anchors, positions, views, recompute)
        size = positions.shape[1]
        shorter = [[_without_last_rows(view, size) for view in layer_views] for layer_views in views]
        return self.norm(self.run_layers(anchors, positions[:, :-1], shorter, recompute))

    def logits(self, hidden: Tensor, head: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """A head of its own goes before any other, and the tokens that it lacks get -inf."""
        if not self.config.draft_vocab_size:
            return super().logits(hidden, head)
        own = self.lm_head(hidden)
        logits = own.new_full((*own.shape[:-1], self.config.vocab_size), -torch.inf)
        return logits.index_copy_(-1, self.head_tokens, own)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        self.config.check_native("train")


def _without_last_rows(view: View, size: int) -> View:
    """The last row of each block of this size is taken out of the mask, as a query and as a key."""
    queries = view.mask.unflatten(0, (-1, size))[:, :-1].flatten(0, 1)
    context, blocks = queries.tensor_split([view.context.shape[2]], dim=1)
    keys = blocks.unflatten(1, (-1, size))[:, :, :-1].flatten(1)
    return View(view.context, torch.cat([context, keys], dim=1))
