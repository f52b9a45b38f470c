"""DDTree: turn the drafter's block into a tree, verify the tree in one target pass, and keep the path that it takes.

    slots' guesses        the best 5 prefixes          the target says "the", "dog", "ran"
    1: the .6   a  .3     anchor -+- the -+- cat
    2: cat .5  dog .4             |       +- dog       so the round gains three tokens: two nodes,
                                  +- a ----- cat       and the miss, which is the next anchor

Every token is the target's own pick, made as plain decoding would make it. The tree only decides how many of those
picks one pass can see, so the text is exact at any temperature, whatever proposed the tree.
Lines marked "extension" go beyond the paper, and can be skipped.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.messages import Refusal
from extensions import Children
from extensions.budget import AutoBudget, pass_costs
from extensions.graphs import make_graphs
from extensions.lookup import WIDTH, Lookup
from extensions.noise import GumbelNoise
from extensions.packed import packed
from extensions.shortlist import Shortlist
from model import Drafter
from target import Target
from target.sampling import Sampler
from target.turns import one_text_at_a_time

# ---------------------------------------------------------------------------------------------------------------------
# The tree


class Node(NamedTuple):
    token: int
    depth: int
    parent: int
    probability: float = 1.0  # of the whole path down to it, as the drafter sees it


class Tree:
    """Nodes are numbered from 1, parents before children. The root, which is the anchor, is 0 and is not listed."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self.tokens = [node.token for node in self.nodes]
        self.depths = [node.depth for node in self.nodes]
        self.parents = [node.parent for node in self.nodes]

    def ancestors(self) -> Tensor:
        """The attention mask, root included: true where column j is node i or an ancestor of it."""
        visible = np.eye(len(self.tokens) + 1, dtype=bool)
        for node, parent in enumerate(self.parents, start=1):
            visible[node] |= visible[parent]
        return torch.from_numpy(visible)

    def walk(self, pick: Callable[[int], int | None]) -> list[int]:
        """The path from the root that follows the target's pick at each node, until a pick is not a child."""
        child: dict = {edge: node for node, edge in enumerate(zip(self.parents, self.tokens, strict=True), start=1)}
        path = [0]
        while node := child.get((path[-1], pick(path[-1]))):
            path.append(node)
        return path


def best_first(children: Children, max_depth: float = math.inf) -> Iterator[Node]:
    """All prefixes as nodes, likeliest first.

    `children(path)` gives the tokens that may follow a path, with their log probabilities, best first.

    A tree's expected accepted length is the sum of its nodes' probabilities, and no child is likelier than its
    parent. So the first n nodes are a tree, and the best one of that size. The next node is always the first child or
    the next sibling of an earlier one, so the heap needs to hold only those.
    """
    heap: list[tuple[float, int, int]] = []  # -log probability, parent, rank among the parent's children
    grown: list[Any] = [((), 0.0, children(()))]  # for each node: its path, its log probability, its children

    def offer(parent: int, rank: int) -> None:
        path, score, options = grown[parent]
        if rank < len(options) and len(path) < max_depth:
            heapq.heappush(heap, (-(score + options[rank][1]), parent, rank))

    offer(0, 0)
    while heap:
        cost, parent, rank = heapq.heappop(heap)
        above, _, options = grown[parent]
        path = (*above, options[rank][0])
        yield Node(path[-1], len(path), parent, math.exp(-cost))
        grown.append((path, -cost, children(path)))
        offer(parent, rank + 1)
        offer(len(grown) - 1, 0)


def by_depth(logits: Tensor, width: int) -> Children:
    """DDTree's assumption: whatever came before it, a slot offers its `width` best tokens."""

    @cache  # so the work is done once, and only if someone asks
    def slots() -> list[list[tuple[int, float]]]:
        log_q, tokens = logits.float().log_softmax(-1).topk(min(width, logits.shape[-1]))
        both = torch.stack([tokens.float(), log_q], dim=-1).tolist()  # one wait for the device
        return [[(int(token), score) for token, score in slot] for slot in both]

    return lambda path: slots()[len(path)] if len(path) < len(logits) else []


def build_tree(logits: Tensor, budget: int) -> Tree:
    """The published DDTree: the `budget` likeliest prefixes under a block's logits [slots, V]."""
    return Tree(islice(best_first(by_depth(logits, budget)), budget))


# ---------------------------------------------------------------------------------------------------------------------
# The loop


def generate(
    target: Target,
    drafter: Drafter | None,
    prompt_ids: Sequence[int] | Tensor,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    tree_budget: int | str = "auto",
    *,
    top_k: int | None = 0,
    top_p: float | None = 1.0,
    min_p: float | None = None,
    seed: int | None = None,
    stop_strings: str | Sequence[str] | None = None,
    logits_processor: Callable | Sequence[Callable] | None = None,
    method: str | None = None,
    block_size: int | None = None,
) -> Iterator[list[int]]:
    """Yield the tokens of each target pass, up to a stop, `max_new_tokens` or the end of the target's context.

    `method` is one of METHODS: by default "all", or "plain" with no drafter. `block_size` can lower the drafter's.
    The other arguments mean what they do in transformers.
    """
    sampler = Sampler(
        target, prompt_ids, max_new_tokens, temperature, seed, top_k, top_p, min_p, stop_strings, logits_processor
    )
    proposer = Proposer(target, drafter, method or ("all" if drafter else "plain"), tree_budget, block_size)
    if target.compile:  # extension: so that nothing is compiled in mid-answer
        budget = proposer.budget if sampler.room > 2 else 0  # or there is no room for a tree
        make_graphs(target, proposer.drafter, proposer.block_size, budget, len(sampler.prompt) + sampler.room)
    return one_text_at_a_time(target, sampler, decode(target, proposer, sampler))


def decode(target: Target, proposer: "Proposer", sampler: Sampler) -> Iterator[list[int]]:
    """`sampler` makes the target's picks and keeps them in `.answer`. Its `.room` is 0 once the text has ended."""
    prompt, answer = sampler.prompt, sampler.answer
    logits, tapped = target.prefill(prompt, proposer.layer_ids, reuse=proposer.prepare())
    sampler.picker(logits)(0)  # the first token needs no tree
    proposer.start(prompt + answer, tapped, sampler.temperature, sampler.seed)
    yield answer[:]

    while sampler.room:
        anchor, written = answer[-1], len(answer)
        tree = proposer.propose(anchor, max_depth=sampler.room - 1)
        depths = [0, *tree.depths]
        positions = len(prompt) + written - 1 + torch.tensor(depths)  # the anchor's, plus each node's depth
        logits, tapped = target.verify(torch.tensor([anchor, *tree.tokens]), positions, tree.ancestors())
        path = tree.walk(sampler.picker(logits, depths))
        proposer.accept(answer[written:], torch.stack([tapped[node] for node in path]))
        target.commit(path)  # the target keeps the path in its cache, and forgets the other nodes
        yield answer[written:]


# ---------------------------------------------------------------------------------------------------------------------
# Where the trees come from. The methods differ only in the answer to children(path).

METHODS = {
    "plain": "no tree: a token a pass",
    "chain": "DFlash: one child per node, to the end of the block",
    "ddtree": "the published DDTree: children depend on the depth alone",
    "conditioned": "a DFlash 2 selector scores children given their parent",
    "lookup": "repeats in the text, with no drafter",
    "all": "conditioned and lookup together",
}
MAX_BUDGET = 4096  # nodes; a pass holds logits for each, and a mask for each pair


def needs_drafter(method: str) -> bool:
    if method not in METHODS:
        raise Refusal(f"unknown method {method}: use one of {', '.join(METHODS)}")
    return method not in ("plain", "lookup")


def check_budget(budget: Any, name: str = "tree_budget") -> None:
    if budget != "auto" and not (isinstance(budget, Integral) and 0 <= int(budget) <= MAX_BUDGET):
        raise Refusal(f"{name} is {budget!r}: give 0 to {MAX_BUDGET} nodes, or auto")


class Proposer:
    """Follows one text: `prepare` and `start`, then `propose` a tree and `accept` what the target kept, in turns."""

    def __init__(
        self, target: Target, drafter: Drafter | None, method: str, budget: Any, block_size: int | None = None
    ) -> None:
        check_budget(budget)
        if needs_drafter(method) and drafter is None:
            raise Refusal(f"method {method} needs a drafter: give one, or use lookup or plain")
        self.target, self.method, self.budget = target, method, 0 if method == "plain" else budget
        self.drafter, self.layer_ids, self.block_size = drafter if needs_drafter(method) else None, [], 0
        if self.drafter:
            config = self.drafter.config
            config.check_fits(target)
            self.block_size = config.block_size if block_size is None else block_size
            if self.block_size not in range(2, config.block_size + 1):
                raise Refusal(f"block_size is {block_size}: give 2 to {config.block_size}, the drafter's own")
            self.layer_ids = config.target_layer_ids
            self.budget = self.block_size - 1 if method == "chain" else budget

    def prepare(self) -> int:
        """Returns how much of the target's last text it need not run again: all for which the drafter has context."""
        if not self.drafter:
            return self.target.max_length
        self.packed = packed(self.drafter)  # extension: faster copies of the weights, made anew if those have changed
        cache = self.drafter.cache
        return len(cache) if cache.owner == (id(self.target), self.target.sequence, self.packed.key) else 0

    def start(self, text: list[int], tapped: Tensor, temperature: float = 0.0, seed: int = 0) -> None:
        """`text` ends with the first anchor, and `tapped` has the target's states for the last tokens before that."""
        if self.drafter:
            self.drafter.cache.rewind(len(text) - 1 - len(tapped))
            self.drafter.cache.waiting.append(tapped)
            self.drafter.cache.owner = (id(self.target), self.target.sequence, self.packed.key)
            self.shortlist = Shortlist(self.drafter, self.packed.head, text)  # extension
        self.length = len(text) - 1
        self.dice = GumbelNoise(self.target, temperature, seed)  # extension
        self.lookup = Lookup(text, self.dice.luck) if self.method in ("lookup", "all") else None  # extension
        self.auto: AutoBudget | None = None

    def propose(self, anchor: int, max_depth: int) -> Tree:
        if self.budget == 0 or max_depth == 0:
            return Tree()
        if self.budget == "auto":  # extension: takes as many nodes as pay for their time
            self.auto = self.auto or AutoBudget(pass_costs(self.target, self.length), bool(self.drafter))
            return Tree(self.auto.choose(partial(self.nodes, anchor, max_depth)))
        return Tree(self.nodes(anchor, max_depth, self.budget))

    @torch.inference_mode()
    def nodes(self, anchor: int, max_depth: int, budget: int, drafts: bool = True) -> Iterable[Node]:
        self.guesses = children = by_depth(torch.empty(0, 0), 0)  # no slots, so no children
        if self.drafter and drafts:
            with self.packed:
                hidden = self.drafter.draft(anchor, self.block_size)[:max_depth]
                logits = self.shortlist.logits(hidden)  # [slots, V]; with no shortlist, drafter.logits(hidden)
            if self.method in ("conditioned", "all"):  # extension: when sampling, the target's noise is known
                logits = self.dice.tilt(logits)
            width = 1 if self.method == "chain" else min(budget, WIDTH) if self.lookup else budget
            self.guesses = children = by_depth(logits, width)
            if self.method == "ddtree":
                return build_tree(logits, budget).nodes
            if selector := self.drafter.candidate_selector:  # extension: DFlash 2
                self.guesses = children = selector.given_parent(hidden, logits, anchor, width, self.packed.codebooks)
        if self.lookup:  # extension
            children = self.lookup.blend(children)
        return islice(best_first(children, max_depth), budget)

    def accept(self, tokens: list[int], tapped: Tensor) -> None:
        self.length += len(tapped)
        self.dice.written += len(tokens)  # extension
        if self.drafter:
            self.drafter.cache.waiting.append(tapped)
            self.shortlist.extend(tokens)  # extension
        if self.lookup:  # extension
            self.lookup.extend(tokens)
        if self.auto:  # extension
            self.auto.record(tokens, self.guesses)
