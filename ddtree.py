"""DDTree: turn the drafter's block into a tree, verify the tree in one target pass, and keep the path that it takes.

    slots' guesses        the best 5 prefixes          the target says "the", "dog", "ran"
    1: the .6   a  .3     anchor -+- the -+- cat
    2: cat .5  dog .4             |       +- dog       so the round gains three tokens: two nodes,
                                  +- a ----- cat       and the miss, which is the next anchor

Every token is the target's own pick, made as plain decoding would make it. The tree only decides how many of those
picks one pass can see, so the text is exact at any temperature, whatever proposed the tree. The mean number of tokens
that a pass gains is called tau.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.messages import Refusal
from model import Drafter
from target import Target
from target.decoder import shared_length
from target.inspection import drop_cache_if_edited
from target.lock import one_text_at_a_time
from target.sampling import Sampler

# ---------------------------------------------------------------------------------------------------------------------
# The tree

# What the heap asks: a node's path -> the tokens that may follow it, with their log probabilities, best first.
Children = Callable[[tuple[int, ...]], Iterable[tuple[int, float]]]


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
        self._numbers = {(node.parent, node.token): number for number, node in enumerate(self.nodes, start=1)}

    def ancestors(self) -> Tensor:
        """The attention mask, root included: true where column j is node i or an ancestor of it."""
        size = len(self.nodes) + 1
        rows = [bytearray([1]) + bytes(size - 1)]  # bytes, which copy several times as fast as numpy's rows
        for node, parent in enumerate(self.parents, start=1):
            rows.append(rows[parent].copy())
            rows[node][node] = 1
        return torch.frombuffer(bytearray().join(rows), dtype=torch.bool).view(size, size)

    def child(self, parent: int, token: int) -> int | None:
        """The number of the node below `parent` that guesses this token, if there is one."""
        return self._numbers.get((parent, token))


def best_first(children: Children, max_depth: float = math.inf) -> Iterator[Node]:
    """All prefixes as nodes, likeliest first.

    A tree's expected accepted length is the sum of its nodes' probabilities, and no child is likelier than its
    parent. So the first n nodes are a tree, and the best one of that size. The next node is always the first child or
    the next sibling of an earlier one, so the heap needs to hold only those.
    """
    heap: list[tuple[float, int, int]] = []  # -log probability, parent, token
    # For each node: its path, its log probability, and those of its children that have not been offered yet.
    grown: list[Any] = [((), 0.0, iter(children(())))]

    def offer_next_child(parent: int) -> None:
        _, score, remaining = grown[parent]
        if child := next(remaining, None):
            token, log_probability = child
            heapq.heappush(heap, (-(score + log_probability), parent, token))

    offer_next_child(0)
    while heap:
        cost, parent, token = heapq.heappop(heap)
        path = grown[parent][0] + (token,)
        yield Node(token, len(path), parent, math.exp(-cost))
        grown.append((path, -cost, iter(children(path) if len(path) < max_depth else ())))
        offer_next_child(parent)
        offer_next_child(len(grown) - 1)


def by_depth(logits: Tensor, width: int) -> Children:
    """DDTree's assumption: whatever came before it, a slot offers its `width` best tokens."""
    log_q, tokens = logits.log_softmax(-1, dtype=torch.float32).topk(min(width, logits.shape[-1]))
    all_tokens, all_log_q = torch.stack([tokens, log_q]).tolist()  # together, to wait for the device once
    slots = [list(zip(map(int, ids), scores, strict=True)) for ids, scores in zip(all_tokens, all_log_q, strict=True)]
    return lambda path: slots[len(path)] if len(path) < len(slots) else []


def build_tree(logits: Tensor, budget: int) -> Tree:
    """The published DDTree: the `budget` likeliest prefixes under a block's logits [slots, V]."""
    return Tree(islice(best_first(by_depth(logits, budget)), budget))


# ---------------------------------------------------------------------------------------------------------------------
# Where the trees come from. To try an idea, copy DDTree, and name the copy in METHODS at the end of this file.


class Method:
    """Follows one text: it will `start` on the prompt, and in each round `propose` a tree and `accept` what was kept.

    This base proposes nothing, which is plain decoding.
    """

    def __init__(self, target: Target, drafter: Any, budget: Any) -> None:
        self.target = target
        self.drafter = drafter  # a Drafter, or None if the method needs none
        self.budget = budget  # the most nodes in a tree
        self.layer_ids = drafter.config.target_layer_ids if drafter else []  # the target's layers to tap

    def reusable(self, prompt: list[int]) -> int:
        """For how many of the prompt's first tokens it needs no states, as when an earlier turn has given them."""
        return len(prompt)

    def start(self, text: list[int], tapped: Tensor, temperature: float = 0.0, seed: int = 0) -> None:
        """`text` ends with the first anchor, and `tapped` has the target's states for the last tokens before that."""

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        """The tree's nodes, likeliest first."""
        return ()

    def accept(self, tokens: list[int], tapped: Tensor) -> None:
        """A round's new tokens. `tapped` is one token behind them: it is of the old anchor and the accepted nodes."""


class DDTree(Method):
    """The published method."""

    def reusable(self, prompt: list[int]) -> int:
        return shared_length(self.drafter.cache.tokens, prompt)

    def start(self, text: list[int], tapped: Tensor, temperature: float = 0.0, seed: int = 0) -> None:
        self.text = list(text)
        self.drafter.follow(self.text, tapped)

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        hidden = self.drafter.draft(anchor)  # [slots, H]
        logits = self.drafter.logits(hidden)  # [slots, V]
        return build_tree(logits[:max_depth], self.budget).nodes

    def accept(self, tokens: list[int], tapped: Tensor) -> None:
        self.text += tokens
        self.drafter.follow(self.text, tapped)


class Chain(DDTree):
    """DFlash on its own: each slot's best token, to the end of the block."""

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        logits = self.drafter.logits(self.drafter.draft(anchor))
        return best_first(by_depth(logits[:max_depth], width=1))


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
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    stop_strings: str | Sequence[str] | None = None,
    logits_processor: Callable | Sequence[Callable] | None = None,
    method: str | None = None,
    block_size: int | None = None,
) -> Iterator[list[int]]:
    """Yield the tokens of each target pass, up to a stop, `max_new_tokens` or the end of the target's context.

    `method` is one of METHODS. The default is "all", which is DDTree with extensions, or "plain" with no drafter.
    `tree_budget` is the most nodes in a tree, and `block_size` can lower the drafter's.
    The other arguments mean what they do in transformers, and a sampling rule left at None is the checkpoint's.
    """
    sampler = Sampler(
        target, prompt_ids, max_new_tokens, temperature, seed, top_k, top_p, min_p, stop_strings, logits_processor
    )
    name = method or ("all" if drafter else "plain")
    check_method(target, drafter, name, tree_budget, block_size)

    def rounds() -> Iterator[list[int]]:
        yield from decode(target, make_method(target, drafter, name, tree_budget, block_size), sampler)

    return one_text_at_a_time(target, sampler, rounds())  # an error if another text takes the target's caches


def decode(target: Target, method: Method, sampler: Sampler) -> Iterator[list[int]]:
    """`sampler` picks from the target's logits. It watches `answer` grow, and `room` is how many tokens may follow."""
    prompt, answer = sampler.prompt, sampler.answer

    # The prompt's pass gives the first token, with no tree.
    logits, tapped = target.prefill(prompt, method.layer_ids, reuse=method.reusable(prompt))
    answer.append(sampler.pick(logits[0]))
    method.start(prompt + answer, tapped, sampler.temperature, sampler.seed)
    yield answer[:]

    while sampler.room:
        # Guess, and run the target on the anchor and all the guesses at once.
        anchor = answer[-1]
        tree = next_tree(method, anchor, max_depth=sampler.room - 1)  # the miss is a token too
        depths = [0, *tree.depths]
        positions = [len(prompt) + len(answer) - 1 + depth for depth in depths]  # the anchor's, plus each node's depth
        logits, _ = target.verify([anchor, *tree.tokens], positions, tree.ancestors())

        # Walk down from the root, for as long as the tree has guessed what the target picks.
        pick_at = sampler.picker(logits, depths)
        path = []
        node: int | None = 0
        while node is not None and sampler.room:
            path.append(node)
            answer.append(pick_at(node))
            node = tree.child(node, answer[-1])

        tapped = target.commit(path)  # the target keeps the path in its cache, and forgets the other nodes
        new_tokens = answer[-len(path) :]
        method.accept(new_tokens, tapped)
        yield new_tokens


@torch.inference_mode()
def next_tree(method: Method, anchor: int, max_depth: int) -> Tree:
    if method.budget == 0 or max_depth == 0:
        return Tree()
    return Tree(method.propose(anchor, max_depth))


# ---------------------------------------------------------------------------------------------------------------------
# The table of methods, which generate, sample.py, bench.py and the plots all read. Extensions are imported on demand.


def chain(target: Target, drafter: Any, budget: Any) -> Method:
    slots = drafter.block_size - 1
    if drafter.config.selector_rank:  # a DFlash 2 drafter picks each token given the one before
        from extensions.methods import SelectedChain

        return SelectedChain(target, drafter, slots)
    return Chain(target, drafter, slots)


def conditioned(target: Target, drafter: Any, budget: Any) -> Method:
    from extensions.methods import Conditioned

    return Conditioned(target, drafter, budget)


def lookup(target: Target, drafter: Any, budget: Any) -> Method:
    from extensions.methods import LookupAlone

    return LookupAlone(target, drafter, budget)


def conditioned_with_lookup(target: Target, drafter: Any, budget: Any) -> Method:
    from extensions.methods import ConditionedWithLookup

    return ConditionedWithLookup(target, drafter, budget)


METHODS: dict[str, Callable[[Target, Any, Any], Method]] = {
    "plain": Method,
    "chain": chain,
    "ddtree": DDTree,
    "conditioned": conditioned,  # a node's children depend on its token
    "lookup": lookup,  # repeats of the text so far
    "all": conditioned_with_lookup,
}
NO_DRAFTER = {"plain", "lookup"}
NO_BUDGET = {"plain", "chain"}
MAX_BUDGET = 4096  # nodes; a pass holds logits for each, and a mask for each pair


def make_method(
    target: Target, drafter: Drafter | None, name: str, budget: int | str, block_size: int | None = None
) -> Method:
    """For one text."""
    if not needs_drafter(name):
        drafter = None
    if drafter:
        drafter.block_size = block_size or drafter.config.block_size
        drop_cache_if_edited(drafter, target)
    if drafter and (drafter.target.kernel or drafter.target.graphs):
        from fast.drafter import stand_in_for  # which has the same methods, and runs them in C or as CUDA graphs

        drafter = stand_in_for(drafter)

    method = METHODS[name](target, drafter, 0 if name in NO_BUDGET else budget)
    if method.budget == "auto":
        from extensions.budget import AutoBudget  # which sizes each tree for this machine

        return AutoBudget(method)
    return method


def needs_drafter(name: str) -> bool:
    if name not in METHODS:
        raise Refusal(f"unknown method {name}: use one of {', '.join(METHODS)}")
    return name not in NO_DRAFTER


def check_method(target: Target, drafter: Drafter | None, name: str, budget: Any, block_size: int | None) -> None:
    check_budget(budget)
    if not needs_drafter(name):
        return
    if drafter is None:
        raise Refusal(f"method {name} needs a drafter: give one, or use lookup or plain")
    drafter.config.check_fits(target)
    if block_size not in (None, *range(2, drafter.config.block_size + 1)):
        raise Refusal(f"block_size is {block_size}: give 2 to {drafter.config.block_size}, the drafter's own")


def check_budget(budget: Any, name: str = "tree_budget") -> None:
    if budget != "auto" and not (isinstance(budget, Integral) and 0 <= int(budget) <= MAX_BUDGET):
        raise Refusal(f"{name} is {budget!r}: give 0 to {MAX_BUDGET} nodes, or auto")
