"""The shortlist: a small drafter would spend most of its time in the head, so it scores only some of the tokens.

Token ids run roughly from common to rare, so these are the first `size` ids and the tokens of the text.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.devices import send
from target import Target


class PartialHead(NamedTuple):
    tokens: Tensor  # of each column of its logits
    weight: Tensor

    def __call__(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight)


def training_head(target: Target, size: int, row: Tensor, generator: torch.Generator | None) -> Any:
    """The target's head, or its part for this row. That has a few tokens at random too, to learn to rule them out."""
    if not 0 < size < target.config.vocab_size:
        return target.head
    others = torch.randint(size, target.config.vocab_size, (size // 8,), generator=generator)
    tokens = send(torch.cat([torch.arange(size), row, others]).unique(), target.device)
    return PartialHead(tokens, target.head.weight[tokens])


class Shortlist:
    """Follows one text. `common` is the head for the first ids, which are all ids if the drafter has no shortlist."""

    def __init__(self, drafter: Any, common: Callable | None, text: Iterable[int]) -> None:
        self.drafter, self.common = drafter, common
        self.size = drafter.config.shortlist or drafter.config.vocab_size
        self.rare: set[int] = set()
        self.extend(text)

    def extend(self, tokens: Iterable[int]) -> None:
        self.rare.update(token for token in tokens if token >= self.size)

    def logits(self, hidden: Tensor) -> Tensor:
        """[slots, V], with -inf for the tokens that are left out."""
        drafter, target = self.drafter, self.drafter.target
        logits = drafter.logits(hidden, self.common or target.decoding_head)
        if self.size >= drafter.config.vocab_size:
            return logits
        rare = send(torch.tensor(list(self.rare), dtype=torch.long), hidden.device)
        logits = F.pad(logits, (0, drafter.config.vocab_size - self.size), value=-torch.inf)
        return logits.index_copy_(1, rare, drafter.logits(hidden, PartialHead(rare, target.head.weight[rare])))
