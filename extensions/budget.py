"""The automatic budget: each round's tree has the size with the most expected tokens a second (as in CaDDTree).

A node adds its probability to the expected tokens, and a little time to the target's pass.
"""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

from drafting.cached import Children

SIZES = (0, 3, 7, 11, 16, 23, 32, 64, 128, 256, 512)
MEMORY = 0.95  # of the running means, per round
HIT_MEMORY = 0.8  # of the drafter's record, per draft: short, since a needless rest is short too
HIT_RANK = 3  # a guess among this many best is one that a small tree would hold
LONGEST_REST = 32  # rounds; then a drafter that does not pay runs again, in case the text has changed

Node = TypeVar("Node")


def measure_costs(run_pass: Callable[[int], object], sizes: list[int]) -> dict[int, float]:
    """Seconds for a pass over the root and each number of nodes, up to where a pass costs over twice the least."""
    costs: dict[int, float] = {}
    for size in sizes:
        timings = []
        for _ in range(3):  # the first may compile, and any may be disturbed
            start = time.perf_counter()
            run_pass(size)
            timings.append(time.perf_counter() - start)
        costs = {smaller: min(cost, *timings) for smaller, cost in costs.items()} | {size: min(timings)}
        if costs[size] > 2 * costs[0]:
            break
    return costs


class AutoBudget:
    def __init__(self, costs: dict[int, float]) -> None:
        self.costs, self.largest = costs, max(costs)  # seconds a pass by number of nodes, and the most nodes
        self.promised = self.accepted = 1.0  # running means, in nodes a round
        self.hits, self.draft_time = 1.0, float("inf")  # of a draft: the tokens that it foresees, and its seconds
        self.rest = self.resting = 0  # the drafter's latest rest, in rounds, and what is left of it
        self._promise = 0.0

    def take(self, nodes: Iterator[tuple[Node, float]], draft_time: float | None) -> list[Node]:
        """The best number of these nodes, which come with their probabilities, in falling order."""
        if draft_time is not None:  # follows a fall at once and a rise slowly, since the first rounds are slow
            self.draft_time = min(draft_time, 1.1 * self.draft_time)
        overhead = 0.0 if draft_time is None else self.draft_time
        trust = min(1.0, (self.accepted + 0.01) / (self.promised + 0.01))  # a drafter can be sure and wrong
        taken: list[Node] = []
        promise, last = 0.0, 1.0
        best_rate, best_size, self._promise = 1 / (overhead + self.costs[0]), 0, 0.0
        for size, cost in self.costs.items():
            if (1 + trust * (promise + last * (size - len(taken)))) / (overhead + cost) <= best_rate:
                continue  # not even if all further nodes were as good as the last
            for node, last in islice(nodes, size - len(taken)):  # noqa: B020
                taken.append(node)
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
        else:
            misses = (i for i, token in enumerate(tokens) if token not in dict(drafted(tuple(tokens[:i]))[:HIT_RANK]))
            self.hits += (1 - HIT_MEMORY) * (next(misses, len(tokens)) - self.hits)
            pays = self.hits * self.costs[0] > self.draft_time
            self.rest = self.resting = 0 if pays else min(2 * self.rest + 1, LONGEST_REST)
