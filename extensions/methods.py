"""The other methods of ddtree.py's table. They differ from the published one in their answer to children(path)."""

from collections.abc import Iterable
from itertools import islice

from torch import Tensor

from ddtree import Chain, Children, DDTree, Method, Node, best_first, by_depth
from extensions.children import drafted_children
from extensions.imported import MarkovHead
from extensions.lookup import WIDTH, Lookup
from extensions.noise import GumbelNoise


def no_children(path: tuple[int, ...]) -> list[tuple[int, float]]:
    return []


class SelectedChain(Chain):
    """DFlash 2's own: each token is the selector's best after the one before."""

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        hidden = self.drafter.draft(anchor)
        logits = self.drafter.logits(hidden)
        selector = self.drafter.candidate_selector
        if isinstance(selector, MarkovHead):  # DSpark's own chain picks from the whole vocabulary
            return best_first(by_depth(selector.along_chain(anchor, logits), width=1), max_depth)
        return best_first(drafted_children(self.drafter, anchor, hidden, logits, width=1), max_depth)


class Conditioned(DDTree):
    """Children are scored given their parent, and given the noise that the target will sample with."""

    def start(self, text: list[int], tapped: Tensor, temperature: float = 0.0, seed: int = 0) -> None:
        super().start(text, tapped, temperature, seed)
        self.noise = GumbelNoise(self.target, temperature, seed)

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        hidden = self.drafter.draft(anchor)
        logits = self.drafter.logits(hidden)
        return islice(best_first(self.children(anchor, hidden, logits), max_depth), self.budget)

    def children(self, anchor: int, hidden: Tensor, logits: Tensor) -> Children:
        """From the slots' hidden states [slots, H] and logits [slots, V]. To extend the default, override this."""
        return drafted_children(self.drafter, anchor, hidden, self.noise.perturb(logits), self.width())

    def width(self) -> int:
        """The most children that the drafter offers a node."""
        return self.budget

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

    def children(self, anchor: int, hidden: Tensor, logits: Tensor) -> Children:
        return self.lookup.blend(super().children(anchor, hidden, logits))

    def width(self) -> int:
        return min(self.budget, WIDTH)

    def accept(self, tokens: list[int], tapped: Tensor) -> None:
        super().accept(tokens, tapped)
        self.lookup.extend(tokens)
