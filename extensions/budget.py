"""The automatic budget: each round's tree has the size with the most expected tokens a second (as in CaDDTree).

A node adds its probability to the expected tokens. It costs a little time to grow, and a little in the target's pass.
"""

import time
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ddtree import Children, Method, Node
from target import Target
from target.decoder import Decoder, capacity_for

SIZES = (0, 2, 5, 8, 11, 17, 23, 32, 64, 128, 256, 512)  # with the root, the first fill fast/kernel.c's tiles
MEMORY = 0.95  # of the running means, per round
HIT_MEMORY = 0.8  # of the drafter's record, per draft: short, since a needless rest is short too
HIT_RANK = 3  # a guess among this many best is one that a small tree would hold
LONGEST_REST = 32  # rounds; then a drafter that does not pay runs again, in case the text has changed

_measured: WeakKeyDictionary[Decoder, dict[tuple, dict[int, float]]] = WeakKeyDictionary()  # what pass_costs has found


class AutoBudget(Method):
    """Wraps a method, and takes as many of its nodes as pay for their time."""

    def __init__(self, method: Method) -> None:
        super().__init__(method.target, method.drafter, "auto")
        self.method = method
        self.layer_ids = method.layer_ids
        self.sizer: TreeSizer | None = None
        self.drafted = False  # in this round

    def reusable(self, prompt: list[int]) -> int:
        return self.method.reusable(prompt)

    def start(self, text: list[int], tapped: Tensor, temperature: float = 0.0, seed: int = 0) -> None:
        self.method.start(text, tapped, temperature, seed)
        self.length = len(text) - 1

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        if self.sizer is None:
            self.sizer = TreeSizer(pass_costs(self.target, self.length))
            self.method.budget = max(self.sizer.costs)
        if self.sizer.resting:
            without_drafter = getattr(self.method, "propose_without_drafter", lambda max_depth: ())
            return self.sizer.take(iter(without_drafter(max_depth)), draft_time=None)
        start = time.perf_counter()
        nodes = iter(self.method.propose(anchor, max_depth))
        first = list(islice(nodes, 1))  # the draft may wait until a node is asked for
        self.drafted = self.drafter is not None
        return self.sizer.take(chain(first, nodes), time.perf_counter() - start if self.drafted else None)

    def accept(self, tokens: list[int], tapped: Tensor) -> None:
        self.method.accept(tokens, tapped)
        self.length += len(tokens)
        if self.sizer:
            hits = count_hits(tokens, getattr(self.method, "drafted", None)) if self.drafted else None
            self.sizer.record(accepted=len(tokens) - 1, hits=hits)
        self.drafted = False


def count_hits(tokens: list[int], drafted: Children | None) -> int:
    """How many of a round's tokens the drafter foresaw. It is judged on its own guesses, or lookup would cover for it.

    A method that keeps no `drafted` is judged on its tree.
    """
    if drafted is None:
        return len(tokens) - 1
    for depth, token in enumerate(tokens):
        best_guesses = dict(islice(drafted(tuple(tokens[:depth])), HIT_RANK))
        if token not in best_guesses:
            return depth
    return len(tokens)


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


class TreeSizer:
    """Decides how many nodes to take, and when a drafter that does not pay should rest."""

    def __init__(self, costs: dict[int, float]) -> None:
        self.costs = costs  # seconds a pass, by number of nodes
        self.draft_time = float("inf")  # seconds a draft
        self.node_time = 0.0  # seconds to grow one node
        self.expected = 1.0  # the running mean of the nodes that a tree expects to be accepted
        self.accepted = 1.0  # and of those that are
        self.last_expected = 0.0
        self.hits = 1.0  # the running mean of the tokens that a draft foresees
        self.rest = 0  # the drafter's latest rest, in rounds
        self.resting = 0  # and what is left of it

    def take(self, nodes: Iterator[Node], draft_time: float | None) -> list[Node]:
        """The best number of these nodes, which come in falling order of probability."""
        overhead = 0.0
        if draft_time is not None:  # follows a fall at once and a rise slowly, since the first rounds are slow
            self.draft_time = min(draft_time, 1.1 * self.draft_time)
            overhead = self.draft_time
        calibration = min(1.0, (self.accepted + 0.01) / (self.expected + 0.01))  # a drafter can be sure and wrong

        def tokens_a_second(expected: float, size: int) -> float:
            return (1 + calibration * expected) / (overhead + size * self.node_time + self.costs[size])

        grown: list[Node] = []
        expected = 0.0  # the sum of their probabilities
        best_size = 0
        best_expected = 0.0
        start = time.perf_counter()
        for size in self.costs:
            best_rate = tokens_a_second(best_expected, best_size)
            last_probability = grown[-1].probability if grown else 1.0
            if tokens_a_second(expected + last_probability * (size - len(grown)), size) <= best_rate:
                continue  # not even if all further nodes were as good as the last
            for node in islice(nodes, size - len(grown)):
                grown.append(node)
                expected += node.probability
            if tokens_a_second(expected, size) > best_rate:
                best_size = size
                best_expected = expected
        if grown:
            self.node_time += (1 - MEMORY) * ((time.perf_counter() - start) / len(grown) - self.node_time)
        self.last_expected = best_expected
        return grown[:best_size]

    def record(self, accepted: int, hits: int | None) -> None:
        """Learn from a round. `hits` is None if the drafter did not run."""
        self.expected += (1 - MEMORY) * (self.last_expected - self.expected)
        self.accepted += (1 - MEMORY) * (accepted - self.accepted)
        if hits is None:
            self.resting = max(0, self.resting - 1)
            return
        self.hits += (1 - HIT_MEMORY) * (hits - self.hits)
        pays = self.hits * self.costs[0] > self.draft_time
        self.rest = 0 if pays else min(2 * self.rest + 1, LONGEST_REST)
        self.resting = self.rest
