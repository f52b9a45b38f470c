"""The automatic budget: each round's tree has the size with the most expected tokens a second (as in CaDDTree).

A node adds its probability to the expected tokens, and a little time to the target's pass.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import torch

from extensions import Children
from target import Target
from target.decoder import capacity_for

SIZES = (0, 3, 7, 11, 16, 23, 32, 64, 128, 256, 512)
MEMORY = 0.95  # of the running means, per round
HIT_MEMORY = 0.8  # of the drafter's record, per draft: short, since a needless rest is short too
HIT_RANK = 3  # a guess among this many best is one that a small tree would hold
LONGEST_REST = 32  # rounds; then a drafter that does not pay runs again, in case the text has changed


def pass_costs(target: Target, length: int) -> dict[int, float]:
    """Seconds for a pass over the root and each number of nodes, up to where a pass costs over twice the least.

    They are measured once for texts of about this length. A pass that is not committed leaves no trace.
    """

    def time_pass(nodes: int) -> float:
        start = time.perf_counter()
        tokens = torch.arange(nodes) % target.config.vocab_size  # varied, so that they reach many experts
        target.verify(tokens, torch.full((nodes,), length), torch.eye(nodes, dtype=torch.bool))[0].argmax(-1).tolist()
        return time.perf_counter() - start

    span = target.capacity if target.compile else capacity_for(length)  # a compiled pass reads all of the cache
    if span not in target.costs:
        costs: dict[int, float] = {}
        for size in sorted({target.padded_size(size + 1) - 1 for size in SIZES}):
            seconds = time_pass(size + 1)  # it may be disturbed, and then the next size's time takes its place
            if seconds > 2 * costs.get(0, 0):  # but the first size and the last must be right
                seconds = min(seconds, time_pass(size + 1), time_pass(size + 1))
            costs = {smaller: min(cost, seconds) for smaller, cost in costs.items()} | {size: seconds}
            if seconds > 2 * costs[0]:
                break
        target.costs[span] = costs
    return target.costs[span]


class AutoBudget:
    def __init__(self, costs: dict[int, float], has_drafter: bool = True) -> None:
        self.has_drafter = has_drafter
        self.costs, self.largest = costs, max(costs)  # seconds a pass by number of nodes, and the most nodes
        self.promised = self.accepted = 1.0  # running means, in nodes a round
        self.hits, self.draft_time = 1.0, float("inf")  # of a draft: the tokens that it foresees, and its seconds
        self.rest = self.resting = 0  # the drafter's latest rest, in rounds, and what is left of it
        self._promise = 0.0

    def choose(self, offer: Callable[[int, bool], Iterable]) -> list:
        """`offer(budget, drafts)` runs the drafter if it is told to, and gives up to that many nodes."""
        start, drafts = time.perf_counter(), self.has_drafter and not self.resting
        nodes = iter(offer(self.largest, drafts))
        first = list(islice(nodes, 1))  # waits for the device
        return self.take(chain(first, nodes), time.perf_counter() - start if drafts else None)

    def take(self, nodes: Iterator[Any], draft_time: float | None) -> list:
        """The best number of these nodes, which come in falling order of probability."""
        if draft_time is not None:  # follows a fall at once and a rise slowly, since the first rounds are slow
            self.draft_time = min(draft_time, 1.1 * self.draft_time)
        overhead = 0.0 if draft_time is None else self.draft_time
        trust = min(1.0, (self.accepted + 0.01) / (self.promised + 0.01))  # a drafter can be sure and wrong
        taken: list = []
        promise, last = 0.0, 1.0
        best_rate, best_size, self._promise = 1 / (overhead + self.costs[0]), 0, 0.0
        for size, cost in self.costs.items():
            if (1 + trust * (promise + last * (size - len(taken)))) / (overhead + cost) <= best_rate:
                continue  # not even if all further nodes were as good as the last
            for node in islice(nodes, size - len(taken)):
                taken.append(node)
                last = node.probability
                promise += last
            if (rate := (1 + trust * promise) / (overhead + cost)) > best_rate:
                best_rate, best_size, self._promise = rate, size, promise
        return taken[:best_size]

    def record(self, tokens: list[int], drafted: Children) -> None:
        """Learn from a round's tokens. The drafter is judged on its own guesses, or lookup would cover for it."""
        self.promised += (1 - MEMORY) * (self._promise - self.promised)
        self.accepted += (1 - MEMORY) * (len(tokens) - 1 - self.accepted)
        if self.resting:
            self.resting -= 1
        elif self.has_drafter:
            misses = (i for i, token in enumerate(tokens) if token not in dict(drafted(tuple(tokens[:i]))[:HIT_RANK]))
            self.hits += (1 - HIT_MEMORY) * (next(misses, len(tokens)) - self.hits)
            pays = self.hits * self.costs[0] > self.draft_time
            self.rest = self.resting = 0 if pays else min(2 * self.rest + 1, LONGEST_REST)
