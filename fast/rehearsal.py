"""Records every graph that an answer may need, before the clock starts. A recording takes as long as several passes.

There is a graph for each size of tree at each span of the KV cache. To reach a span, the models are told that the
text is that long, and run on whatever their caches hold there. What they hold of the prompt stays as it was.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ddtree import MAX_BUDGET, make_method, needs_drafter, next_tree
from fast.graphs import Graphs
from model import Drafter
from target import Target
from target.decoder import capacity_for
from target.sampling import Sampler

_done: WeakKeyDictionary[Graphs, set[tuple]] = WeakKeyDictionary()


@torch.inference_mode()
def rehearse(
    target: Target,
    drafter: Drafter | None,
    prompt_ids: list[int],
    max_new_tokens: int,
    method: str,
    tree_budget: int | str,
    block_size: int | None = None,
    **sampling: Any,
) -> None:
    """Takes what `generate` will be given."""
    sampler = Sampler(target, prompt_ids, max_new_tokens, **sampling)
    first = len(sampler.prompt)
    last = first + sampler.limit
    drafter = drafter if needs_drafter(method) else None

    # The longest comes first too: a cache that grows moves, and that frees the graphs which read it.
    for length in (last, first, *_starts_of_spans(first, last), last):
        proposer = make_method(target, drafter, method, tree_budget, block_size)
        done = _done.setdefault(target.graphs, set())
        if _conditions(target, drafter, length, method, tree_budget, sampler) not in done:
            with _pretending(target, drafter, first, length):
                _run_every_size(target, proposer, sampler, length)
            done.add(_conditions(target, drafter, length, method, tree_budget, sampler))


def _starts_of_spans(first: int, last: int) -> Iterator[int]:
    """The lengths at which a text that grows from `first` to `last` tokens needs a larger cache."""
    length = capacity_for(first) + 1
    while length <= last:
        yield length
        length = capacity_for(length) + 1


def _conditions(
    target: Target, drafter: Drafter | None, length: int, method: str, budget: Any, sampler: Sampler
) -> tuple:
    """All that decides which graphs a round at this length replays."""
    tree_sizes = [2**power for power in range(MAX_BUDGET.bit_length())]
    spans = [capacity_for(length + 1 + size) for size in tree_sizes]  # a large tree may reach into the next
    caches = (target.decoder.capacity, drafter and (drafter.cache, drafter.cache.entries.data_ptr()))
    return (capacity_for(length), *spans, *caches, method, budget, sampler.rule)


def _run_every_size(target: Target, proposer: Any, sampler: Sampler, length: int) -> None:
    def run_pass(size: int) -> torch.Tensor:
        logits, _ = target.verify([0] * size, [length] * size, torch.eye(size, dtype=torch.bool))
        if sampler.stateless:
            sampler.picker(logits, [0] * size)
        tapped = target.commit([0])
        del target._history.tokens[length:]
        return tapped

    target.decoder.layer_ids = tuple(proposer.layer_ids)
    proposer.start([0] * (length + 2), run_pass(1), sampler.temperature, sampler.seed)
    next_tree(proposer, 0, max_depth=1)  # drafts, and has an automatic budget find its largest tree
    largest = max(proposer.costs) if proposer.budget == "auto" else proposer.budget
    for size in sorted({target.padded_size(1 + nodes) for nodes in range(largest + 1)}):
        run_pass(size)


@contextmanager
def _pretending(target: Target, drafter: Drafter | None, prompt_length: int, length: int) -> Iterator[None]:
    """Past the prompt's length, the caches are written over."""
    history = target._history
    tokens = history.tokens
    states = [state.clone() for state in target.decoder.states()]
    settled = history.settled and len(tokens) < prompt_length
    history.tokens = [0] * length
    if drafter:
        context = drafter.cache.tokens
        drafter.cache.tokens = [0] * length
    try:
        yield
    finally:
        history.tokens = tokens[: prompt_length - 1]
        history.settled = settled
        for state, before in zip(target.decoder.states(), states, strict=True):
            state.copy_(before)
        if drafter:
            drafter.cache.tokens = context[: prompt_length - 1]
