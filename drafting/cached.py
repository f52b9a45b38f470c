"""The drafter while decoding: one block a round, on a context whose keys and values are cached."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extensions.dflash2 import rescore
from model import Drafter, block_mask
from target.decoder import capacity_for, twin
from target.fast import can_pack, pack_linears, packed

Children = Callable[[tuple[int, ...]], list[tuple[int, float]]]  # a node's path -> tokens and log q, best first


def by_depth(tokens: list[list[int]], log_q: list[list[float]]) -> Children:
    """DDTree's assumption: a slot's guesses are the same whatever came before it."""
    slots = [list(zip(*slot, strict=True)) for slot in zip(tokens, log_q, strict=True)]
    return lambda path: slots[len(path)] if len(path) < len(slots) else []


class _Ring(nn.Module):
    """One layer's context. Position p lies at p % capacity, so a sliding layer overwrites what left its window."""

    entries: Tensor  # [2, key heads, capacity, size]
    positions: Tensor  # [capacity]; -1 where empty, which is before any document and so never seen

    def __init__(self, drafter: Drafter, window: int | None) -> None:
        super().__init__()
        self.window, config, like = window, drafter.config, drafter.norm.weight
        dtype = torch.bfloat16 if drafter._mixed else like.dtype
        self.register_buffer("entries", like.new_zeros(2, config.num_key_value_heads, 0, config.head_dim, dtype=dtype))
        self.register_buffer("positions", like.new_zeros(0, dtype=torch.long))

    def reserve(self, length: int) -> None:
        extra = min(capacity_for(length), self.window or capacity_for(length)) - len(self.positions)
        if extra > 0:
            self.entries = F.pad(self.entries, (0, 0, 0, extra))
            self.positions = F.pad(self.positions, (0, extra), value=-1)

    def write(self, keys_values: Tensor, positions: Tensor) -> None:
        capacity = len(self.positions)
        places = positions[-capacity:] % capacity
        self.entries.index_copy_(2, places, keys_values[:, :, -capacity:])
        self.positions.index_copy_(0, places, positions[-capacity:])


class CachedDrafter:
    """Follows one sequence: `start`, then `extend` with what the target accepts and `propose` from the new anchor."""

    @torch.inference_mode()
    def __init__(self, drafter: Drafter) -> None:
        target, selector = drafter.target, drafter.candidate_selector
        self.static = target.compile
        self.model: Any = drafter
        self.rings = [_Ring(drafter, layer.window) for layer in drafter.layers]
        self.codebooks = None if selector is None else selector.codebooks()
        # The tokens of the text would change the head's shape, so compiled graphs draft from the whole vocabulary.
        self.shortlist = 0 if self.static else min(drafter.config.shortlist, drafter.config.vocab_size)
        self.head = (
            partial(F.linear, weight=target.head.weight[: self.shortlist]) if self.shortlist else target.decoding_head
        )
        if can_pack(target.head.weight) and drafter.norm.weight.dtype == target.dtype and not self.static:
            self.model = twin(drafter, sharing=[target, vars(drafter).get("_cached")])
            pack_linears(self.model)
            if self.shortlist:
                self.head = packed(target.head.weight[: self.shortlist])
        self._run_write, self._run_draft = target.compiled(self._write), target.compiled(self._draft)

    @classmethod
    def of(cls, drafter: Drafter) -> "CachedDrafter":
        """Packed weights and compiled graphs are kept from text to text, for as long as the weights stay the same."""
        weights = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in drafter.parameters()]
        if drafter.training or vars(drafter).get("_weights") != weights:
            vars(drafter).update(_cached=cls(drafter), _weights=None if drafter.training else weights)
        return vars(drafter)["_cached"]

    @torch.inference_mode()
    def start(self, tokens: Sequence[int], tapped: Tensor) -> None:
        self.length = 0  # of the context in the cache
        self.waiting: list[Tensor] = []  # states that the next draft will add to it
        self.rare: set[int] = set()  # tokens of the text that lie outside the shortlist
        for ring in self.rings:
            ring.positions.fill_(-1)
        self.extend(tokens, tapped)

    def extend(self, tokens: Sequence[int], tapped: Tensor) -> None:
        self.waiting.append(tapped)
        if self.shortlist:
            self.rare.update(token for token in tokens if token >= self.shortlist)

    @torch.inference_mode()
    def propose(self, anchor: int, block_size: int, width: int, conditioned: bool) -> Children:
        """Draft a block, and offer each slot's `width` best tokens, or the selector's ranking given the parent."""
        self._catch_up()
        codebooks = self.codebooks if conditioned else None
        offered, width = width, self.model.candidate_selector.top_k if codebooks else width
        inputs = torch.tensor([anchor, self.length, *sorted(self.rare)]).to(self.model.target.device, non_blocking=True)
        width = min(width, self.shortlist or self.model.config.vocab_size)
        guesses = self._run_draft(inputs, block_size, width, None if self.static else self.length).cpu().numpy()
        tokens, log_q, gates = np.split(guesses, [width, 2 * width], axis=1)
        tokens = tokens.astype(np.int64)
        if not codebooks:
            return by_depth(tokens.tolist(), log_q.tolist())
        predecessors, successors = codebooks

        def given_parent(path: tuple[int, ...]) -> list[tuple[int, float]]:
            slot, parent = len(path), path[-1] if path else anchor
            if slot >= len(tokens):
                return []
            return rescore(tokens[slot], log_q[slot], predecessors[parent] * gates[slot], successors, offered)

        return given_parent

    def _catch_up(self) -> None:
        tapped, self.waiting = torch.cat(self.waiting), []
        start, self.length = self.length, self.length + len(tapped)
        for ring in self.rings:
            ring.reserve(self.length)
        fixed = min(32, *(len(ring.positions) for ring in self.rings))
        if self.static and len(tapped) <= fixed:  # one shape for all rounds: the last token is written repeatedly
            index = torch.arange(fixed, device=tapped.device).clamp(max=len(tapped) - 1)
            self._run_write(tapped[index], start + index)
        else:
            self._write(tapped, torch.arange(start, self.length, device=tapped.device))

    def _write(self, tapped: Tensor, positions: Tensor) -> None:
        for ring, keys_values in zip(self.rings, self.model.encode_context(tapped, positions), strict=True):
            ring.write(keys_values, positions)

    def _draft(self, inputs: Tensor, block_size: int, width: int, span: int | None) -> Tensor:
        """Each slot's best tokens, their log q and the selector's gate, side by side so that one transfer does."""
        anchor, rare = inputs[:1], inputs[2:]
        block = inputs[1:2, None] + torch.arange(block_size, device=inputs.device)
        contexts = [ring.entries[:, :, :span] for ring in self.rings]
        masks = [
            block_mask(ring.positions[:span], block, torch.zeros_like(anchor), layer.causal, layer.window)
            for ring, layer in zip(self.rings, self.model.layers, strict=True)
        ]
        hidden = self.model.run_blocks(anchor, block, contexts, masks)[0]
        logits = self.model.logits(hidden, self.head)
        if self.shortlist:
            rare_head = partial(F.linear, weight=self.model.target.head.weight[rare])
            logits = torch.cat([logits, self.model.logits(hidden, rare_head)], dim=1)
        log_q, tokens = logits.log_softmax(-1, dtype=torch.float32).topk(width)
        if self.shortlist:
            tokens = torch.cat([torch.arange(self.shortlist, device=rare.device), rare])[tokens]
        selector = self.model.candidate_selector
        gates = hidden[:, :0] if selector is None else selector.hidden_projection(hidden)
        return torch.cat([tokens.float(), log_q, gates.float()], dim=1)  # fp32 holds any token id exactly
