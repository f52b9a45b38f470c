"""The shortlist: a small drafter would spend most of its time in the head, so it scores only some of the tokens.

Token ids run roughly from common to rare, so these are the first `size` ids and the tokens of the text.
"""

from collections.abc import Iterable
from functools import partial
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


def rare_tokens(size: int, text: Iterable[int]) -> set[int]:
    """Those of a text that a shortlist of this size lacks."""
    return {token for token in text if token >= size}


def shortlist_logits(drafter: Any, hidden: Tensor, rare: Tensor) -> tuple[Tensor, Tensor]:
    """Logits [slots, n] for the first ids and then for `rare`, where 0 is padding, and the token of each column."""
    size = drafter.config.shortlist
    common_logits = drafter.logits(hidden, partial(F.linear, weight=drafter.target.head.weight[:size]))
    rare_logits = drafter.logits(hidden, PartialHead(rare, drafter.target.head.weight[rare]))
    logits = torch.cat([common_logits, rare_logits.masked_fill(rare == 0, -torch.inf)], dim=1)
    return logits, torch.cat([torch.arange(size, device=rare.device), rare])
