"""Lookup: text repeats itself, so what followed the last few tokens before is likely to follow them again.

Each earlier occurrence raises the odds of the token that followed it, by more for a longer match. The odds start from
the drafter's, so both compete for the same nodes; past the block, or with no drafter, they start from nothing.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter, mul

from ddtree import Children

ORDERS = (1, 2, 3, 4, 6, 10)  # the lengths of match that are told apart
MEMORY = 8  # occurrences kept of each, so that a node costs the same at any length of text
WIDTH = 32  # of the drafter's children, the most that are blended: each node sorts its own

# Fitted by tools/fit_lookup.py: the log of the least probability, the power of the drafter's, and a weight per order.
WITH_DRAFTER = (-4.04, 0.79, 0.9, 2.03, 1.32, 0.81, 1.49, 3.13)
ALONE = (-3.86, 0.58, 2.42, 2.4, 1.3, 1.0, 1.34, 2.63)

Run = tuple[int, ...]  # some consecutive tokens


class Lookup:
    def __init__(self, tokens: Iterable[int], noise: Callable[[int, int], float] = lambda depth, token: 0.0) -> None:
        self.noise = noise  # what sampling adds to a token's log odds; the drafter's q has that already
        self.tail: Run = ()  # the end of the text
        self.followers: dict[Run, deque[int]] = defaultdict(lambda: deque(maxlen=MEMORY))
        self.extend(tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            for order in ORDERS:
                if order <= len(self.tail):
                    self.followers[self.tail[-order:]].append(token)
            self.tail = (*self.tail, token)[-ORDERS[-1] :]

    def longest_match(self, path: Sequence[int]) -> Run:
        """The longest end of the text and this path that has come before."""
        tail = (*self.tail, *path)
        match: Run = ()
        for order in ORDERS:
            if order > len(tail) or tail[-order:] not in self.followers:
                break
            match = tail[-order:]
        return match

    def evidence(self, match: Run) -> dict[int, list[float]]:
        """The tokens that have followed the ends of this match, with their share at each order."""
        shares: dict[int, list[float]] = defaultdict(lambda: [0.0] * len(ORDERS))
        for index, order in enumerate(ORDERS):
            if order > len(match):
                break
            followers = self.followers[match[-order:]]
            share = 1 / (len(followers) + 1)
            for token in followers:
                shares[token][index] += share
        return shares

    def blend(self, children: Children) -> Children:
        """For one round. Nodes with the same depth and the same match must get the same answer from `children`."""
        ranked: dict[tuple[int, Run], list[tuple[int, float]]] = {}

        def blended(path: tuple[int, ...]) -> list[tuple[int, float]]:
            match = self.longest_match(path)
            if not match:
                return children(path)
            key = (len(path), match)
            if key not in ranked:
                ranked[key] = self.rank(len(path), match, children(path))
            return ranked[key]

        return blended

    def rank(self, depth: int, match: Run, drafted: list[tuple[int, float]]) -> list[tuple[int, float]]:
        """The children of a node, best first, from the drafter's children (if any) and the repeats."""
        log_floor, power, *weights = WITH_DRAFTER if drafted else ALONE
        scores = dict(drafted)
        total = 1.0
        for token, shares in self.evidence(match).items():
            q = math.exp(scores.get(token, -math.inf))
            floor = math.exp(log_floor + self.noise(depth, token))
            scores[token] = power * math.log(q + floor) + sum(map(mul, weights, shares))
            total += math.exp(scores[token]) - q
        log_total = math.log(total)
        return sorted([(token, score - log_total) for token, score in scores.items()], key=itemgetter(1), reverse=True)
