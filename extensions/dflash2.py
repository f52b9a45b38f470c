"""DFlash 2: convolutions along the block, and a selector. Both let a slot depend on the one before it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.devices import send
from extensions.selector import Selector
from extensions.shortlist import PartialHead, ShortlistDrafter
from extensions.ubtree import EmbeddingSelector
from model import Layer, Recipe, Slots, View
from target import Target


class BlockConv(nn.Module):
    """Causal convolutions along the block, before and after a sublayer."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.taps = taps = config.conv_kernel_size
        self.group_size = config.conv_group_size
        self.base_kernel = nn.Parameter(torch.zeros(2, taps, width))  # before and after; tap 0 is the slot itself
        self.kernel_projection = nn.Linear(width, 2 * taps * width // self.group_size, bias=False)
        nn.init.ones_(self.base_kernel[:, 0])
        nn.init.ones_(self.base_kernel[0, :2])  # so slot 1 reads the anchor before attention has learnt to
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, sublayer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """A tap's weight is learnt for each channel, plus a term for each group of channels that x itself decides."""
        dynamic = self.kernel_projection(x).unflatten(-1, (2, self.taps, -1, 1))  # [A, B, 2, taps, groups, 1]
        base = self.base_kernel.unflatten(-1, (-1, self.group_size))  # [2, taps, groups, group size]
        before, after = (base + dynamic).flatten(-2).unbind(2)  # each [A, B, taps, H]
        return self._convolve(sublayer(self._convolve(x, before)), after)

    def _convolve(self, x: Tensor, kernel: Tensor) -> Tensor:
        """Blocks are the batch of x [A, B, H], so none reaches into the next."""
        weights = kernel.unbind(2)
        output = weights[0] * x
        for tap in range(1, self.taps):
            earlier = F.pad(x, (0, 0, tap, 0))[:, :-tap]
            output = torch.addcmul(output, weights[tap], earlier)
        return output


class ConvLayer(Layer):
    def __init__(self, config: Any, layer_type: str) -> None:
        super().__init__(config, layer_type)
        self.attention_conv = BlockConv(config)
        self.mlp_conv = BlockConv(config)

    def forward(self, x: Tensor, rope: Tensor, views: list[View]) -> Tensor:
        attend = partial(self.self_attn, rope=rope, views=views)
        x = x + self.attention_conv(attend, self.input_layernorm(x))
        return x + self.mlp_conv(self.mlp, self.post_attention_layernorm(x))


@dataclass
class HeadWithCodebooks(PartialHead):
    """The selector's rows are looked up once for all slices, since each lookup's gradient is as large as a table."""

    successors: Tensor  # of the head's tokens
    text_tokens: Tensor  # those of the row, sorted
    predecessors: Tensor  # of those


class DFlash2Drafter(ShortlistDrafter):
    """It may have a shortlist too."""

    layer_class = ConvLayer
    soft_selector = False  # whether the selector learns the teacher's probabilities, and not its best token alone

    def __init__(self, config: Any, target: Target) -> None:
        super().__init__(config, target)
        self.candidate_selector = EmbeddingSelector(config, target) if config.codebook_mlp else Selector(config)

    def training_head(self, tokens: Tensor, generator: torch.Generator | None) -> Any:
        head = super().training_head(tokens, generator)
        if not self.has_shortlist:
            return head
        selector = self.candidate_selector
        text_tokens = send(tokens.unique(), self.target.device)
        successors = selector.successors(head.tokens)
        return HeadWithCodebooks(head.tokens, head.weight, successors, text_tokens, selector.predecessors(text_tokens))

    def slot_losses(self, slots: Slots, recipe: Recipe) -> dict[str, Tensor]:
        parts = super().slot_losses(slots, recipe)
        selector = self.candidate_selector
        previous = send(slots.previous, slots.hidden.device)
        successors_of: Callable
        if self.has_shortlist:
            predecessors = F.embedding(torch.searchsorted(slots.head.text_tokens, previous), slots.head.predecessors)
            successors_of = partial(F.embedding, weight=slots.head.successors)
        else:
            predecessors = selector.predecessors(previous)
            successors_of = selector.successors
        parts["selector"] = selector.loss(slots, predecessors, successors_of, self.soft_selector)
        parts["loss"] = parts["loss"] + parts["selector"]
        return parts
