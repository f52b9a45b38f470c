"""The shortlist: a small drafter would spend most of its time in the head, so it scores only some of the tokens.

Token ids run roughly from common to rare, so these are the first `config.shortlist` ids and the tokens of the text.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.devices import send
from model import Drafter
from target import Target

COMMON_PER_RANDOM = 8  # training also scores one random token for this many common ones, to learn to rule those out


@dataclass
class PartialHead:
    tokens: Tensor  # of each column of its logits
    weight: Tensor

    def __call__(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight)


class RareTokens:
    """Those of the text that lie past the first ids."""

    def __init__(self) -> None:
        self.first_places: dict[int, int] = {}  # by token, in the order of the text

    def follow(self, text: list[int], start: int, size: int) -> None:
        """The text may have changed from `start` on."""
        while self.first_places and next(reversed(self.first_places.values())) >= start:
            self.first_places.popitem()
        for place, token in enumerate(text[start:], start):
            if token >= size:
                self.first_places.setdefault(token, place)

    def as_tensor(self) -> Tensor:
        """With token 0, which is common, so that it is never empty."""
        return torch.tensor([0, *self.first_places])


class ShortlistDrafter(Drafter):
    def __init__(self, config: Any, target: Target) -> None:
        super().__init__(config, target)
        self.rare = RareTokens()

    @property
    def has_shortlist(self) -> bool:
        return 0 < self.config.shortlist < self.config.vocab_size

    def training_head(self, tokens: Tensor, generator: torch.Generator | None) -> Any:
        if not self.has_shortlist:
            return super().training_head(tokens, generator)
        size = self.config.shortlist
        others = torch.randint(size, self.config.vocab_size, (size // COMMON_PER_RANDOM,), generator=generator)
        listed = send(torch.cat([torch.arange(size), tokens, others]).unique(), self.target.device)
        return PartialHead(listed, self.target.head.weight[listed])

    def follow(self, text: list[int], tapped: Tensor) -> None:
        super().follow(text, tapped)
        if self.has_shortlist:
            self.rare.follow(text, len(text) - 1 - len(tapped), self.config.shortlist)

    def logits(self, hidden: Tensor, head: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Unless a head is given, the tokens off the shortlist get -inf."""
        if head or not self.has_shortlist:
            return super().logits(hidden, head)
        return self.listed_logits(hidden, send(self.rare.as_tensor(), hidden.device), self.target.head.weight)

    def listed_logits(self, hidden: Tensor, rare: Tensor, weight: Tensor, linear: Callable = F.linear) -> Tensor:
        """[slots, V], by the rows of a head's `weight` for the first ids and for the `rare` ones."""
        size = self.config.shortlist
        common_logits = self.logits(hidden, partial(linear, weight=weight[:size]))
        rare_logits = self.logits(hidden, partial(linear, weight=weight.index_select(0, rare)))
        logits = F.pad(common_logits, (0, len(weight) - size), value=-torch.inf)
        return logits.index_copy_(-1, rare, rare_logits)
