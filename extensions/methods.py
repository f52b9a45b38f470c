"""The other methods of ddtree.py's table. They differ from the published one in their answer to children(path)."""

from collections.abc import Iterable
from functools import cache
from itertools import islice
from typing import Any

from torch import Tensor

from ddtree import Children, DDTree, Method, Node, best_first
from extensions.dflash2 import SlotRanker
from extensions.lookup import WIDTH, Lookup
from extensions.noise import GumbelNoise
from extensions.runner import DraftRunner
from target import Target


def no_children(path: tuple[int, ...]) -> list[tuple[int, float]]:
    return []


def drafted_children(runner: DraftRunner, anchor: int, width: int, noise: GumbelNoise | None = None) -> Children:
    """Draft a block. A node's children are the next slot's `width` best tokens, given the node's own token.

    Only a DFlash 2 drafter has a selector to score that with. Any other offers the same tokens to every node.
    """
    selector = runner.drafter.candidate_selector
    codebooks: Any = runner.speedups.codebooks
    tokens, log_q, gates = runner.candidates(anchor, selector.top_k if selector else width, noise)

    @cache  # a tree may never reach the later slots
    def ranker(slot: int) -> SlotRanker:
        return SlotRanker(tokens[slot], log_q[slot], gates[slot], successors=codebooks[1])

    @cache  # many nodes share their depth and their token
    def after(slot: int, parent: int | None) -> dict[int, float]:
        if parent is None:
            return dict(zip(tokens[slot].tolist(), log_q[slot].tolist(), strict=True))
        return ranker(slot).best(predecessor=codebooks[0][parent], count=width)

    def children(path: tuple[int, ...]) -> Iterable[tuple[int, float]]:
        if len(path) >= len(tokens):
            return []
        parent = path[-1] if path else anchor
        return after(len(path), parent if selector else None).items()

    return children


class Chain(DDTree):
    """DFlash: one child for each node, to the end of the block."""

    def __init__(self, target: Target, runner: DraftRunner, budget: Any) -> None:
        super().__init__(target, runner, budget=runner.block_size - 1)

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        return best_first(drafted_children(self.runner, anchor, width=1), max_depth)


class Conditioned(DDTree):
    """Children are scored given their parent, and given the noise that the target will sample with."""

    def start(self, text: list[int], tapped: Tensor, temperature: float = 0.0, seed: int = 0) -> None:
        super().start(text, tapped, temperature, seed)
        self.noise = GumbelNoise(self.target, temperature, seed)

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        self.drafted = drafted_children(self.runner, anchor, self.budget, self.noise)
        return islice(best_first(self.drafted, max_depth), self.budget)

    def accept(self, tokens: list[int], tapped: Tensor) -> None:
        super().accept(tokens, tapped)
        self.noise.written += len(tokens)


class LookupAlone(Method):
    """Repeats in the text, with no drafter."""

    def start(self, text: list[int], tapped: Tensor, temperature: float = 0.0, seed: int = 0) -> None:
        self.noise = GumbelNoise(self.target, temperature, seed)
        self.lookup = Lookup(text, self.noise.log_odds if temperature else None)

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        return islice(best_first(self.lookup.blend(no_children), max_depth), self.budget)

    def accept(self, tokens: list[int], tapped: Tensor) -> None:
        self.noise.written += len(tokens)
        self.lookup.extend(tokens)


class ConditionedWithLookup(Conditioned):
    """The default. Repeats in the text raise the drafter's odds, and go on past the end of its block."""

    def start(self, text: list[int], tapped: Tensor, temperature: float = 0.0, seed: int = 0) -> None:
        super().start(text, tapped, temperature, seed)
        self.lookup = Lookup(text, self.noise.log_odds if temperature else None)

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        self.drafted = drafted_children(self.runner, anchor, min(self.budget, WIDTH), self.noise)
        return islice(best_first(self.lookup.blend(self.drafted), max_depth), self.budget)

    def propose_without_drafter(self, max_depth: int) -> Iterable[Node]:
        """For the rounds in which the automatic budget rests the drafter."""
        return islice(best_first(self.lookup.blend(no_children), max_depth), self.budget)

    def accept(self, tokens: list[int], tapped: Tensor) -> None:
        super().accept(tokens, tapped)
        self.lookup.extend(tokens)
