"""The target's own layers, rewired to run trees on preallocated caches."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor, nn

from common.messages import Refusal, say
from target.attention import SURVEY, TREE, AttentionCache, TreePass
from target.check import TREE_DIFFERS, Reference, tree_pass_agrees
from target.deltanet import TreeDeltaNet
from target.fast import Packs, speed_up
from target.inspection import hooks_of, is_quantised
from target.x86 import can_pack

PREFILL_CHUNK = 256  # prompt tokens a pass: bounds the masks, and DeltaNet's solve


def capacity_for(length: int) -> int:
    """Caches grow by doubling, which keeps the shapes few."""
    return max(1024, 1 << (length - 1).bit_length())


def copy_sharing_weights(module: Any, sharing: Sequence[object] = ()) -> Any:
    """A copy that shares the module's tensors, and whose layers can be swapped without touching the original."""
    return copy.deepcopy(module, {id(kept): kept for kept in (*module.parameters(), *module.buffers(), *sharing)})


def layers_of(body: Any) -> Any:
    return body.layers if hasattr(body, "layers") else body.h


class Taps:
    """Keeps the outputs of chosen layers alone, where `output_hidden_states` would hold every layer's."""

    def __init__(self, body: Any, layer_ids: Sequence[int] = ()) -> None:
        self.layer_ids = tuple(layer_ids)  # may be changed between passes
        self.outputs: dict[int, Tensor] = {}
        self.hooks = [layer.register_forward_hook(partial(self._keep, i)) for i, layer in enumerate(layers_of(body))]

    def _keep(self, index: int, layer: nn.Module, inputs: tuple, output: Tensor | tuple) -> None:
        if index in self.layer_ids:
            self.outputs[index] = output[0] if isinstance(output, tuple) else output

    def take(self, last_hidden: Tensor) -> Tensor:
        """The tapped states [B, T, K*H] of the pass that gave `last_hidden` [B, T, H]."""
        tapped = torch.cat([last_hidden[..., :0], *(self.outputs[i] for i in self.layer_ids)], dim=-1)
        self.outputs.clear()
        return tapped

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()


class Decoder(nn.Module):
    """A twin of the target's body and head, with caches for `rows` sequences."""

    def __init__(self, model: Reference, rows: int = 1, packs: Packs | None = None) -> None:
        """With `packs`, an x86 CPU takes the fast path."""
        super().__init__()
        body, head = model.body, model.head
        self._rewire(body, head, rows)
        if packs is not None and can_pack(head.weight) and not is_quantised(body):
            with suppress(Exception):  # as when a layer reads the weight of a linear layer that is now packed
                self.head = speed_up(self.body, body, head, packs)
                if tree_pass_agrees(self, model):
                    return
            packs.clear()
            self._rewire(body, head, rows)
            if not tree_pass_agrees(self, model):
                raise Refusal(f"cannot use this target: {TREE_DIFFERS}")
            say("the packed layers differ from this target's own: decoding with its own, which is slower")

    @torch.no_grad()
    def _rewire(self, body: Any, head: Any, rows: int) -> None:
        leaves = [part for part in body.modules() if not any(part.children())]  # some keep more than their parameters
        hooks = [hook for part in body.modules() for hook in hooks_of(part)]
        self.body, self.head, self.capacity = copy_sharing_weights(body, sharing=[*leaves, *hooks]), head, 0
        for layer in layers_of(self.body):
            if hasattr(layer, "linear_attn"):
                layer.linear_attn = TreeDeltaNet(layer.linear_attn, rows)
        zero = torch.zeros(1, 1, dtype=torch.long, device=head.weight.device)
        self.body.config._attn_implementation = SURVEY
        self.body(input_ids=zero, use_cache=False, tree=TreePass(zero, zero == 0, slice(1), 1), rows=rows)
        self.body.config._attn_implementation = TREE
        self.caches = [part for part in self.body.modules() if isinstance(part, AttentionCache | TreeDeltaNet)]
        for cache in self.caches:
            if isinstance(cache, AttentionCache) and body.config._attn_implementation == "sdpa":
                cache.softcap = None  # as the model itself then leaves it out

    def reserve(self, capacity: int) -> None:
        if capacity > self.capacity:
            self.resize(capacity)

    def resize(self, capacity: int) -> None:
        for cache in self.caches:
            if isinstance(cache, AttentionCache):
                cache.grow(capacity)
        self.capacity = capacity

    def forward(
        self, tokens: Tensor, positions: Tensor, ancestors: Tensor, rows: slice, span: int, start: int | None = None
    ) -> Tensor:
        """The last hidden states [B, N, H] of a tree in each row. Nothing is kept until `commit`."""
        self.tree = TreePass(positions, ancestors, rows, span, start)
        return self.body(input_ids=tokens, position_ids=positions, use_cache=False, tree=self.tree).last_hidden_state

    def commit(self, path: Tensor | None = None) -> None:
        """Keep these nodes of the last pass, or all of them if it was a chain."""
        for cache in self.caches:
            cache.commit(self.tree, path)

    def prefill(self, tokens: Tensor, row: int = 0, start: int = 0) -> Iterator[Tensor]:
        """Run tokens [T] as a chain after a row's first `start`. Yields the last hidden states [n, H] of each chunk."""
        for cache in self.caches:
            if isinstance(cache, TreeDeltaNet) and start == 0:
                cache.state[row] = cache.recent[row] = 0
        for done in range(0, len(tokens), PREFILL_CHUNK):
            chunk, first = tokens[done : done + PREFILL_CHUNK], start + done
            positions = torch.arange(first, first + len(chunk), device=tokens.device)
            chain = positions[:, None] >= positions
            hidden = self(chunk[None], positions[None], chain, slice(row, row + 1), first + len(chunk), first)
            self.commit()
            yield hidden[0]

    def move(self, source: int, row: int) -> None:
        for cache in self.caches:
            for buffer in cache.buffers(recurse=False):
                buffer[row] = buffer[source]


# ---------------------------------------------------------------------------------------------------------------------
# The text that the caches hold, so that a prompt which begins with it does not pay for it again.
#
# Attention can go back to any token. A recurrent layer cannot, so its state is copied at a few places. Most lie shortly
# before a prompt's end: there a template rewrites the last turn, and there a new question parts from the last one.

BEFORE_END = (16, 48, 128, 384, 1024)  # where a prompt's snapshots lie
SNAPSHOTS = 2 * len(BEFORE_END)  # at most: the first prompt's, and the newest


class History:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.recurrent = [cache for cache in decoder.caches if isinstance(cache, TreeDeltaNet)]
        self.tokens: list[int] = []
        self.snapshots: dict[int, list[Tensor]] = {}  # by the number of tokens that they have seen
        self.settled = False  # whether the recurrent state is that after `tokens`, and not halfway through a commit

    def prefill(self, prompt: list[int], reuse: int, device: torch.device) -> Iterator[Tensor]:
        """Run what the caches lack of the prompt, its last token at least. Yields as `Decoder.prefill` does."""
        shared = len(commonprefix([self.tokens, prompt[: max(0, min(reuse, len(prompt) - 1))]]))  # type: ignore[list-item]
        start = self._rewind(shared)
        stops = {shared, *(len(prompt) - distance for distance in BEFORE_END)} if self.recurrent else set()
        for begin, end in pairwise([start, *sorted(stop for stop in stops if stop > start), len(prompt)]):
            self._snapshot()
            self.settled = False
            yield from self.decoder.prefill(torch.tensor(prompt[begin:end], device=device), start=begin)
            self.extend(prompt[begin:end])

    def extend(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.settled = True

    def _states(self) -> list[Tensor]:
        return [buffer for cache in self.recurrent for buffer in cache.buffers(recurse=False)]

    def _snapshot(self) -> None:
        if self.recurrent and self.settled:
            self.snapshots[len(self.tokens)] = [state.clone() for state in self._states()]
            if len(self.snapshots) > SNAPSHOTS:
                del self.snapshots[sorted(self.snapshots)[SNAPSHOTS // 2]]

    def _rewind(self, length: int) -> int:
        """Go back to this many tokens, or to the last snapshot before them. Returns how many are left."""
        if not (self.settled and length == len(self.tokens)):
            self.settled = False
            self.snapshots = {seen: states for seen, states in self.snapshots.items() if seen <= length}
            del self.tokens[max(self.snapshots, default=0) if self.recurrent else length :]
            for state, saved in zip(self._states(), self.snapshots.get(len(self.tokens), ()), strict=False):
                state.copy_(saved)
        return len(self.tokens)
