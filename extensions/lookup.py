"""Lookup: text repeats itself, so what followed the last few tokens before is likely to follow them again.

Each earlier occurrence raises the odds of the token that followed it, by more for a longer match. The odds start from
the drafter's, so both compete for the same nodes; past the block, or with no drafter, they start from nothing.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from math import exp, log

from ddtree import Children

ORDERS = (1, 2, 3, 4, 6, 10)  # the lengths of match that are told apart
MEMORY = 8  # occurrences kept of each, so that a node costs the same at any length of text
WIDTH = 32  # of the drafter's children, the most that are blended: each node sorts its own

# Fitted by maximum likelihood, on the documents that a drafter's run held out.
# They are the log of the least probability, the power of the drafter's, and a weight per order.
WITH_DRAFTER = (-4.04, 0.79, 0.9, 2.03, 1.32, 0.81, 1.49, 3.13)
ALONE = (-3.86, 0.58, 2.42, 2.4, 1.3, 1.0, 1.34, 2.63)

Run = tuple[int, ...]  # some consecutive tokens


class Lookup:
    def __init__(self, tokens: Iterable[int], noise: Callable[[int, int], float] | None = None) -> None:
        self.noise = noise  # what sampling adds to a token's log odds at a depth; the drafter's q has that already
        self.tail: Run = (-1,) * ORDERS[-1]  # the end of the text; no token precedes its start
        self.followers: dict[Run, deque[int]] = defaultdict(lambda: deque(maxlen=MEMORY))
        self.extend(tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            for order in ORDERS:
                self.followers[self.tail[-order:]].append(token)
            self.tail = (*self.tail[1:], token)

    def boosts(self, path: Run, weights: Sequence[float]) -> dict[int, float]:
        """For each token that has followed the end of the text and this path: its share at each order, weighted."""
        tail = self.tail + path
        boosts: dict[int, float] = {}
        for index, order in enumerate(ORDERS):
            followers = self.followers.get(tail[-order:])
            if not followers:  # and so no longer match has any
                break
            share = weights[index] / (len(followers) + 1)  # the 1 stands for a follower not yet seen
            for token in followers:
                boosts[token] = boosts[token] + share if token in boosts else share
        return boosts

    def blend(self, children: Children) -> Children:
        return lambda path: self.rank(path, children(path))

    def rank(self, path: Run, drafted: Iterable[tuple[int, float]]) -> Iterable[tuple[int, float]]:
        """The children of a node, from the drafter's children (if any) and the repeats."""
        if (path or self.tail)[-1:] not in self.followers:
            return drafted
        scores = dict(drafted)
        log_floor, power, *weights = WITH_DRAFTER if scores else ALONE
        floor = exp(log_floor)
        total = 1.0
        for token, boost in self.boosts(path, weights).items():
            if self.noise:
                floor = exp(log_floor + self.noise(len(path), token))
            q = exp(scores[token]) if token in scores else 0.0
            scores[token] = score = power * log(q + floor) + boost
            total += exp(score) - q
        log_total = log(total)
        best_first = sorted(scores, key=scores.__getitem__, reverse=True)
        return ((token, scores[token] - log_total) for token in best_first)  # the heap reads only the first few
