"""The target's own layers, rewired to run trees on preallocated caches."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from common.devices import free_memory, send
from target.attention import SURVEY, TREE, AttentionCache, Rows, TreePass
from target.deltanet import TreeDeltaNet
from target.inspection import hooks_of

# Prompt tokens a pass. A GPU takes many, since it pays for each pass's Python.
PREFILL_CHUNK = 256
GPU_CHUNK = 8192
DELTANET_CHUNK = 1024  # the solve grows as the square, and beyond this outweighs the layer's products


def capacity_for(length: int) -> int:
    """Caches grow by doubling, which keeps the shapes few."""
    return max(1024, 1 << (length - 1).bit_length())


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two texts have in common at their start."""
    for index, (mine, theirs) in enumerate(zip(first, second, strict=False)):
        if mine != theirs:
            return index
    return min(len(first), len(second))


def copy_sharing_weights(module: Any, sharing: Sequence[object] = ()) -> Any:
    """A copy whose layers can be swapped without touching the original. It shares the tensors, and `sharing`."""
    shared = (*module.parameters(), *module.buffers(), *sharing)
    return copy.deepcopy(module, {id(each): each for each in shared})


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
    """A copy of the target's body and head, with caches for `rows` sequences."""

    tree: TreePass  # the last pass, which `commit` keeps a part of
    layer_ids: Sequence[int] = ()  # the layers whose outputs a pass leaves in `tree.tapped`

    @torch.no_grad()
    def __init__(self, body: Any, head: Any, rows: int = 1) -> None:
        """Copy the body, and give each of its attention and DeltaNet layers a cache."""
        super().__init__()
        parts = list(body.modules())
        leaves = [part for part in parts if not any(part.children())]  # some keep more than their parameters
        hooks = [hook for part in parts for hook in hooks_of(part)]
        self.body = copy_sharing_weights(body, sharing=[*leaves, *hooks])
        self.head = head
        self.device = head.weight.device
        self.capacity = 0
        for layer in layers_of(self.body):
            if hasattr(layer, "linear_attn"):
                layer.linear_attn = TreeDeltaNet(layer.linear_attn, rows)

        # In a pass over one token, each attention layer shows its shapes and its window.
        zero = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        self.body.config._attn_implementation = SURVEY
        self.body(input_ids=zero, use_cache=False, tree=TreePass(zero, zero == 0, slice(1), 1), rows=rows)
        self.body.config._attn_implementation = TREE

        self.taps = Taps(self.body)
        self.attention: list[Any] = [part for part in self.body.modules() if isinstance(part, AttentionCache)]
        self.recurrent = [part for part in self.body.modules() if isinstance(part, TreeDeltaNet)]
        self.caches = [*self.attention, *self.recurrent]
        self.mask_kinds = {(cache.window, cache.group, cache.query_dtype) for cache in self.attention}
        for layer in self.recurrent:
            layer.take_terms()
        if body.config._attn_implementation == "sdpa":  # the model itself then leaves out its soft cap
            for cache in self.attention:
                cache.softcap = None

    def reserve(self, capacity: int) -> None:
        if capacity > self.capacity:
            self.resize(capacity)

    def resize(self, capacity: int) -> None:
        for cache in self.attention:
            cache.resize(capacity)
        self.capacity = capacity

    def forward(
        self, tokens: Tensor, positions: Tensor, ancestors: Tensor, rows: Rows, span: int, start: int | None = None
    ) -> Tensor:
        """The last hidden states [B, N, H] of a tree in each row. Nothing is kept until `commit`."""
        tree = TreePass(positions, ancestors, rows, span, start)
        for window, group, dtype in self.mask_kinds:
            tree.add_mask(window, group, dtype)
        self.taps.layer_ids = tuple(self.layer_ids)
        hidden = self.body(input_ids=tokens, position_ids=positions, use_cache=False, tree=tree).last_hidden_state
        tree.tapped = self.taps.take(hidden)
        tree.terms = [layer.take_terms() for layer in self.recurrent]
        self.tree = tree
        return hidden

    def commit(self, path: Tensor) -> None:
        """Keep these nodes of the last pass, which had one row."""
        entries = self.tree.entries[0]
        sources = entries[path]
        destinations = entries[: len(path)]
        for cache in self.attention:
            cache.move(sources, destinations)
        self._commit_states(path[-1:])

    def commit_chains(self, lengths: Sequence[int]) -> None:
        """Keep this many first tokens in each row of the last pass. Their keys and values are in place already."""
        if self.recurrent:
            self._commit_states(send(torch.tensor(lengths) - 1, self.device))
            self.tree.terms = []  # those of a long prompt take gigabytes

    def _commit_states(self, nodes: Tensor) -> None:
        for layer, terms in zip(self.recurrent, self.tree.terms, strict=True):
            layer.commit(nodes, self.tree, terms)

    def states(self) -> list[Tensor]:
        """All that the recurrent layers hold."""
        return [tensor for layer in self.recurrent for tensor in (layer.state, layer.recent)]

    def states_after(self, length: int) -> list[Tensor]:
        """Copies of what `states` would give, had this many tokens of the last pass been committed."""
        node = send(torch.tensor([length - 1]), self.device)
        states = []
        for layer, terms in zip(self.recurrent, self.tree.terms, strict=True):
            state = layer.state.clone()
            recent = layer.step_to(node, self.tree, terms, state)
            states += [state, recent.clone()]
        return states

    def forget(self, row: int) -> None:
        """Before a new text. A KV cache needs nothing, as the mask hides what lies past the text's end."""
        for state in self.states():
            state[row].zero_()

    def zero_from(self, position: int) -> None:
        for cache in self.attention:
            cache.entries[:, :, position:].zero_()

    def copy_row(self, source: int, destination: int, length: int) -> None:
        for cache in self.attention:
            cache.entries[destination, :, :length] = cache.entries[source, :, :length]
        for state in self.states():
            state[destination] = state[source]

    def chunk_length(self, context: int) -> int:
        """How many tokens one pass may take, of a prompt of this length."""
        if self.device.type != "cuda":
            return PREFILL_CHUNK
        width = self.body.config.hidden_size
        activations = 128 * width  # these three are generous counts of a token's bytes
        masks = 48 * context
        terms = 24 * width * len(self.recurrent)
        fitting = free_memory(self.device) // 2 // (activations + masks + terms)
        longest = DELTANET_CHUNK if self.recurrent else GPU_CHUNK
        return max(PREFILL_CHUNK, min(fitting, longest))

    def run_chain(self, tokens: Tensor, start: int) -> Tensor:
        """The last hidden states [T, H] of tokens [T] that follow the first row's first `start`. Commits nothing."""
        end = start + len(tokens)
        positions = torch.arange(start, end, device=self.device)
        chain = positions[:, None] >= positions
        return self(tokens[None], positions[None], chain, slice(1), end, start)[0]
