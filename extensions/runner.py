"""Runs a drafter along one text, as fast as the device allows: in C on a CPU, and as one CUDA graph on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

import model
from common.devices import send
from common.graphs import Graphs, compiled, pad_rows
from common.messages import Refusal
from extensions.noise import GumbelNoise
from extensions.shortlist import rare_tokens, shortlist_logits
from model import Cache, Drafter
from target import Target
from target.decoder import capacity_for
from target.inspection import hooks_of, weights_checksum

CONTEXT_ROWS = 32  # a graph adds this many tokens to the context; padding lands past the end
RARE_ROWS = 256  # and scores at least this many tokens beyond the shortlist


class Candidates(NamedTuple):
    """Each slot's best tokens, on the host."""

    tokens: np.ndarray  # [slots, k], best first
    log_q: np.ndarray  # [slots, k]
    gates: np.ndarray  # [slots, the selector's rank], if there is a selector


class Speedups:
    """What is made from a drafter's weights, and kept from text to text for as long as those stay as they are."""

    def __init__(self, drafter: Drafter, checksum: int) -> None:
        self.checksum = checksum
        self.graphs: WeakKeyDictionary[Graphs, Graphs] = WeakKeyDictionary()  # by the target's
        self.codebooks = drafter.candidate_selector.codebooks() if drafter.candidate_selector else None
        self.kernel: Any = None  # these two are fast/drafter.py's
        self.shortlist: Any = None
        self.compiled_layers: dict[Any, Callable] = {}
        if drafter.training:  # its weights may change at any moment
            return
        if drafter.target.compile:
            untouched = [layer for layer in drafter.layers if "forward" not in vars(layer) and not hooks_of(layer)]
            self.compiled_layers = {layer: compiled(layer.forward) for layer in untouched}
        if drafter.target.kernel and drafter.norm.weight.dtype == torch.float32:
            from fast.drafter import KernelDraft

            self.kernel = KernelDraft(drafter)

    @contextmanager
    def compiled(self) -> Iterator[None]:
        """Only while drafting: training's shapes are too many."""
        for layer, forward in self.compiled_layers.items():
            layer.forward = forward
        try:
            yield
        finally:
            for layer in self.compiled_layers:
                del layer.forward


def drafter_checksum(drafter: Drafter) -> int:
    """Changes with whatever Speedups are made from: weights, their addresses, code, hooks and settings."""
    target = drafter.target
    tensors = [*drafter.parameters(), *drafter.buffers()]
    addresses = [tensor.data_ptr() for tensor in (*tensors, target.head.weight, target.embedding.weight)]
    settings: list[object] = [repr(drafter.config), bool(target.kernel), *map(id, vars(model).values())]
    for module in drafter.modules():
        settings += map(id, [*vars(type(module)).values(), *filter(callable, vars(module).values()), *hooks_of(module)])
        settings += [value for value in vars(module).values() if isinstance(value, int | float | str)]
    return hash((weights_checksum(tensors), *addresses, *settings))


_speedups: WeakKeyDictionary[Cache, Speedups] = WeakKeyDictionary()  # freed with the drafter, or with its cache


class DraftRunner:
    def __init__(self, target: Target, drafter: Drafter, block_size: int | None = None) -> None:
        config = drafter.config
        config.check_fits(target)
        self.target = target
        self.drafter = drafter
        self.has_shortlist = 0 < config.shortlist < config.vocab_size
        self.block_size = config.block_size if block_size is None else block_size
        if self.block_size not in range(2, config.block_size + 1):
            raise Refusal(f"block_size is {block_size}: give 2 to {config.block_size}, the drafter's own")

    def prepare(self) -> int:
        """Returns how much of the target's last text the drafter has context for."""
        cache = self.drafter.cache
        checksum = drafter_checksum(self.drafter)
        if cache not in _speedups or _speedups[cache].checksum != checksum:
            _speedups[cache] = Speedups(self.drafter, checksum)
        self.speedups = _speedups[cache]
        return len(cache) if cache.owner == self._owner() else 0

    def start(self, text: list[int], tapped: Tensor) -> None:
        cache = self.drafter.cache
        cache.rewind(len(text) - 1 - len(tapped))
        cache.owner = self._owner()
        self.graphs = self._graphs()
        self.shortlist = self._kernel_shortlist()
        self.rare: set[int] = set()  # the text's tokens that are not on the shortlist
        self.accept(text, tapped)

    def accept(self, tokens: list[int], tapped: Tensor) -> None:
        self.drafter.cache.waiting.append(tapped)
        if self.has_shortlist:
            new = rare_tokens(self.drafter.config.shortlist, tokens) - self.rare
            self.rare |= new
            if self.shortlist:
                self.shortlist.add(new)

    def draft(self, anchor: int) -> tuple[Tensor, Tensor]:
        """The slots' hidden states [slots, H] and logits [slots, V], with -inf off the shortlist."""

        def whole_vocabulary(hidden: Tensor, logits: Tensor, tokens: Tensor | None) -> tuple[Tensor, Tensor]:
            if tokens is None:
                return hidden, logits
            everywhere = logits.new_full((len(logits), self.drafter.config.vocab_size), -torch.inf)
            return hidden, everywhere.scatter_reduce_(1, tokens.expand_as(logits), logits, "amax")

        hidden, logits = self._run(anchor, whole_vocabulary, key="logits")
        return hidden, logits

    def candidates(self, anchor: int, count: int, noise: GumbelNoise | None = None) -> Candidates:
        """The `count` best tokens of each slot, after the target's sampling noise is added if that is given."""
        selector = self.drafter.candidate_selector

        def best(hidden: Tensor, logits: Tensor, tokens: Tensor | None, *perturbation: Tensor) -> tuple[Tensor]:
            if perturbation:
                logits = GumbelNoise.perturb(logits, tokens, *perturbation)
            log_q, columns = logits.log_softmax(-1, dtype=torch.float32).topk(min(count, logits.shape[-1]))
            ids = columns if tokens is None else tokens[columns]
            gates = selector.hidden_projection(hidden) if selector else hidden[:, :0]
            return (torch.cat([ids.float(), log_q, gates.float()], dim=1),)  # fp32 holds any token id

        perturbation = noise.for_block(self.block_size - 1) if noise else ()
        [together] = self._run(anchor, best, *perturbation, key=count)
        table = together.cpu().numpy()  # the one wait for the device
        rank = self.drafter.config.selector_rank if selector else 0
        count = (table.shape[1] - rank) // 2  # fewer than were asked for, if the shortlist is shorter
        return Candidates(table[:, :count].astype(np.int64), table[:, count : 2 * count], table[:, 2 * count :])

    @torch.inference_mode()
    def _run(self, anchor: int, finish: Callable[..., tuple], *more_inputs: Tensor, key: object) -> tuple:
        """Bring the cache up to date, draft a block, and return `finish(hidden, logits, tokens, *more_inputs)`.

        `tokens` names the columns of a shortlist's logits, and is None without one. `key` names what `finish` does.
        """
        drafter, graphs = self.drafter, self.graphs
        start = drafter.cache.length
        tapped = drafter.cache.take_waiting()
        length = drafter.cache.length
        if drafter.target.kernel:
            return finish(*self._on_kernel(anchor, tapped), *more_inputs)
        entries = drafter.reserve(length + CONTEXT_ROWS)
        span = length
        if graphs.fixed_shapes:
            span = capacity_for(length)
            if len(tapped) > CONTEXT_ROWS:  # as after a prompt
                drafter.write_context(tapped[:-1], send(torch.tensor(start), tapped.device))
                start = length - 1
                tapped = tapped[-1:]
            tapped = pad_rows(tapped, CONTEXT_ROWS)
        rare_rows = graphs.size(max(len(self.rare), 1), RARE_ROWS)  # never none, so that the first adds no new shape
        padding = [0] * (rare_rows - len(self.rare))
        numbers = torch.tensor([start, length, anchor, *self.rare, *padding])  # together, to be sent in one copy

        with self.speedups.compiled():
            return graphs.run(
                "draft",
                partial(self._on_device, finish, span),
                numbers,
                tapped,
                *more_inputs,
                key=(key, span, self.block_size),
                depends_on=entries.data_ptr(),
                writes=lambda: [entries[:, :, :, start:length]],
                watch=drafter.modules,
            )

    def _on_device(self, finish: Callable, span: int, numbers: Tensor, tapped: Tensor, *more_inputs: Tensor) -> tuple:
        start, length, anchor, rare = numbers.tensor_split([1, 2, 3])
        self.drafter.write_context(tapped, start)
        hidden = self.drafter.draft(anchor, length, self.block_size, span)
        if not self.has_shortlist:
            return finish(hidden, self.drafter.logits(hidden, self.drafter.target.head), None, *more_inputs)
        return finish(hidden, *shortlist_logits(self.drafter, hidden, rare), *more_inputs)

    def _on_kernel(self, anchor: int, tapped: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        drafter = self.drafter
        length = drafter.cache.length

        def in_pytorch() -> Tensor:
            drafter.reserve(length)
            drafter.write_context(tapped, torch.tensor(length - len(tapped)))
            return drafter.draft(torch.tensor([anchor]), torch.tensor([length]), self.block_size, length)

        kernel = self.speedups.kernel
        hidden = kernel.draft(drafter, tapped, anchor, self.block_size, in_pytorch) if kernel else in_pytorch()
        if not self.shortlist:
            return hidden, drafter.logits(hidden, drafter.target.decoder.head), None
        return hidden, drafter.logits(hidden, self.shortlist), self.shortlist.tokens[: self.shortlist.count]

    def _kernel_shortlist(self) -> Any:
        """With no rare tokens yet."""
        if not (self.has_shortlist and self.drafter.target.kernel):
            return None
        from fast.drafter import KernelShortlist

        head = self.drafter.target.decoder.head.weight
        shortlist = self.speedups.shortlist
        if shortlist is None or shortlist.head is not head:
            shortlist = self.speedups.shortlist = KernelShortlist(head, self.drafter.config.shortlist)
        shortlist.count = shortlist.size
        return shortlist

    def _graphs(self) -> Graphs:
        """The drafter's own, which last for as long as the target's: an edit to the target frees both."""
        target_graphs = self.drafter.target.graphs
        if target_graphs not in self.speedups.graphs:
            graphs = self.speedups.graphs[target_graphs] = target_graphs.sibling()
            if any(map(hooks_of, self.drafter.modules())):
                graphs.turn_off("the drafter has a hook, which a replay would not call")
        return self.speedups.graphs[target_graphs]

    def _owner(self) -> tuple:
        """All that the cached context was made from."""
        return id(self.target), self.target.sequence, self.speedups.checksum
