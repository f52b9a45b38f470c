"""DFlash 2's selector, which ranks a slot's best tokens again, given the token before it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Slots, dot


class Selector(nn.Module):
    """Among a slot's best tokens, b after a scores logit(b) + <predecessor[a] * W hidden, successor[b]>."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        vocab_size = config.vocab_size
        rank = config.selector_rank
        self.top_k = min(config.selector_top_k, vocab_size)
        self.predecessor_codebook = nn.Parameter(0.1 * torch.randn(vocab_size, rank))
        self.successor_codebook = nn.Parameter(0.1 * torch.randn(vocab_size, rank))
        self.hidden_projection = nn.Linear(config.hidden_size, rank, bias=False)

    def predecessors(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.predecessor_codebook)

    def successors(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.successor_codebook)

    def loss(self, slots: Slots, predecessors: Tensor, successors_of: Callable[[Tensor], Tensor], soft: bool) -> Tensor:
        """Each slot's cross-entropy among its candidates, given the row of the true previous token.

        `successors_of` takes columns of the slots' logits.
        """
        columns, wanted = self.candidates(slots, soft)
        query = predecessors * self.hidden_projection(slots.hidden)
        scores = slots.log_q.gather(-1, columns).float() + dot(successors_of(columns), query[..., None, :])
        return -(scores.log_softmax(-1) * wanted).sum(-1)

    def candidates(self, slots: Slots, soft: bool) -> tuple[Tensor, Tensor]:
        """Each slot's best columns, and how far each is wanted: the label alone, or if `soft` by the teacher."""
        columns = slots.log_q.detach().topk(self.top_k).indices
        found = (columns == slots.labels[..., None]).any(-1)
        columns[..., -1] = torch.where(found, columns[..., -1], slots.labels)  # a missing label replaces the worst
        if not soft:
            return columns, columns == slots.labels[..., None]
        return columns, slots.teacher[slots.teacher_rows[..., None], columns].float().softmax(-1)

    def tables(self) -> tuple[Tensor, Tensor]:
        """The predecessors and the successors of the whole vocabulary."""
        return self.predecessor_codebook, self.successor_codebook

    def codebooks(self) -> list[np.ndarray]:
        """The tables on the host, where the tree is grown."""
        return [table.float().numpy(force=True) for table in self.tables()]


class SlotRanker:
    """Ranks one slot's candidates again for each parent, on the host. What no parent changes is worked out once."""

    def __init__(self, tokens: np.ndarray, log_q: np.ndarray, gate: np.ndarray, successors: np.ndarray) -> None:
        self.tokens = tokens
        self.log_q = log_q
        self.gated_successors = successors.take(tokens, axis=0) * gate
        self.mass = np.exp(log_q).sum()

    def best(self, predecessor: np.ndarray, count: int) -> dict[int, float]:
        """The `count` best candidates after a parent, given its row of the codebook, with their log probabilities.

        They share out the probability that they had together, so what the drafter gave to other tokens stays unspent.
        """
        scores = self.log_q + self.gated_successors.dot(predecessor)
        order = scores.argsort()[::-1][:count]
        scores -= scores[order[0]]
        shift = math.log(self.mass / np.exp(scores).sum())
        return dict(zip(self.tokens[order].tolist(), (scores[order] + shift).tolist(), strict=True))
