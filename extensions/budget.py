"""The automatic budget: each round's tree has the size with the most expected tokens a second (as in CaDDTree).

A node adds its probability to the expected tokens. It costs a little time to grow, and a little in the target's pass.
"""

import math
import time
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ddtree import Method, Node
from target import Target
from target.decoder import Decoder, capacity_for

SIZES = (0, 2, 5, 8, 11, 17, 23, 32, 64, 128, 256, 512)  # with the root, the first fill fast/kernel.c's tiles
NODE_SECONDS = 5e-5  # about what Python takes to grow one. On a GPU that is more than the node adds to the pass

_measured: WeakKeyDictionary[Decoder, dict[tuple, dict[int, float]]] = WeakKeyDictionary()  # what pass_costs has found


class AutoBudget(Method):
    """Wraps a method, and takes as many of its nodes as pay for their time."""

    def __init__(self, method: Method) -> None:
        super().__init__(method.target, method.drafter, "auto")
        self.method = method
        self.layer_ids = method.layer_ids
        self.costs: dict[int, float] = {}
        self.draft_seconds = math.inf  # the least so far, since the first rounds are slow

    def reusable(self, prompt: list[int]) -> int:
        return self.method.reusable(prompt)

    def start(self, text: list[int], tapped: Tensor, temperature: float = 0.0, seed: int = 0) -> None:
        self.method.start(text, tapped, temperature, seed)
        self.length = len(text) - 1

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        if not self.costs:
            self.costs = pass_costs(self.target, self.length)
            self.method.budget = max(self.costs)
        start = time.perf_counter()
        nodes = iter(self.method.propose(anchor, max_depth))
        first = list(islice(nodes, 1))  # the draft may wait until a node is asked for
        self.draft_seconds = min(self.draft_seconds, time.perf_counter() - start)
        return best_prefix(chain(first, nodes), self.costs, self.draft_seconds)

    def accept(self, tokens: list[int], tapped: Tensor) -> None:
        self.method.accept(tokens, tapped)


def best_prefix(nodes: Iterator[Node], costs: dict[int, float], draft_seconds: float) -> list[Node]:
    """The best number of these nodes, which come likeliest first. `costs` are a pass's seconds, by that number."""

    def tokens_a_second(expected: float, size: int) -> float:
        return (1 + expected) / (draft_seconds + size * NODE_SECONDS + costs[size])

    grown: list[Node] = []
    expected = 0.0  # the sum of their probabilities
    best_size = 0
    best_rate = tokens_a_second(0.0, 0)
    for size in costs:
        last_probability = grown[-1].probability if grown else 1.0
        if tokens_a_second(expected + last_probability * (size - len(grown)), size) <= best_rate:
            continue  # not even if all further nodes were as good as the last
        for node in islice(nodes, size - len(grown)):
            grown.append(node)
            expected += node.probability
        if tokens_a_second(expected, size) > best_rate:
            best_size = size
            best_rate = tokens_a_second(expected, size)
    return grown[:best_size]


def pass_costs(target: Target, length: int) -> dict[int, float]:
    """Seconds for a pass over the root and each number of nodes, up to where a pass costs over twice the least.

    They are measured once for texts of about this length. A pass that is not committed leaves no trace.
    """

    def time_pass(nodes: int) -> float:
        tokens = [node % target.config.vocab_size for node in range(nodes)]  # varied, so that they reach many experts
        start = time.perf_counter()
        logits, _ = target.verify(tokens, [length] * nodes, torch.eye(nodes, dtype=torch.bool))
        logits[0, 0].item()  # waits for the device
        return time.perf_counter() - start

    measured = _measured.setdefault(target.decoder, {})
    conditions = (capacity_for(length), target.has_fixed_shapes)
    if conditions not in measured:
        costs: dict[int, float] = {}
        for size in sorted({target.padded_size(size + 1) - 1 for size in SIZES}):
            seconds = time_pass(size + 1)
            if seconds > 2 * costs.get(0, 0):  # the first size and the last must be right, so they get three tries
                seconds = min(seconds, time_pass(size + 1), time_pass(size + 1))
            costs = {smaller: min(cost, seconds) for smaller, cost in costs.items()}  # a smaller tree cannot cost more
            costs[size] = seconds
            if seconds > 2 * costs[0]:
                break
        measured[conditions] = costs
    return measured[conditions]
