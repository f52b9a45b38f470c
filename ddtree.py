"""DDTree: turn the drafter's block into a tree, verify the tree in one target pass, and keep the path that it takes.

    slots' guesses        the best 5 prefixes          the target says "the", "dog", "ran"
    1: the .6   a  .3     anchor -+- the -+- cat
    2: cat .5  dog .4             |       +- dog       so the round gains three tokens: two nodes,
                                  +- a ----- cat       and the miss, which is the next anchor

Every token is the target's own pick, made as plain decoding would make it. The tree only decides how many of those
picks one pass can see, so the text is exact at any temperature, whatever proposed the tree.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from numbers import Integral
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.messages import Refusal
from model import Drafter
from target import Target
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

    def ancestors(self) -> Tensor:
        """The attention mask, root included: true where column j is node i or an ancestor of it."""
        size = len(self.nodes) + 1
        rows = [bytearray([1]) + bytes(size - 1)]  # bytes, which copy several times as fast as numpy's rows
        for node, parent in enumerate(self.parents, start=1):
            rows.append(rows[parent].copy())
            rows[node][node] = 1
        return torch.frombuffer(bytearray().join(rows), dtype=torch.bool).view(size, size)

    def walk(self, pick: Callable[[int], int | None]) -> list[int]:
        """The path from the root that follows the target's pick at each node, until a pick is not a child."""
        child_of: dict = {(node.parent, node.token): number for number, node in enumerate(self.nodes, start=1)}
        path = [0]
        while (edge := (path[-1], pick(path[-1]))) in child_of:
            path.append(child_of[edge])
        return path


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
    """Follows one text: `prepare` and `start`, then in each round `propose` a tree and `accept` what the target kept.

    This base proposes nothing, which is plain decoding.
    """

    needs_drafter = False
    layer_ids: Sequence[int] = ()  # the target's layers whose states it wants

    def __init__(self, target: Target, runner: Any, budget: Any) -> None:
        self.target = target
        self.runner = runner  # runs the drafter on this text, if the method needs one
        self.budget = budget  # the most nodes in a tree

    def prepare(self) -> int:
        """Returns how much of its last text the target need not run again."""
        return self.target.max_length

    def start(self, text: list[int], tapped: Tensor, temperature: float = 0.0, seed: int = 0) -> None:
        """`text` ends with the first anchor, and `tapped` has the target's states for the last tokens before that."""

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        """The tree's nodes, likeliest first."""
        return ()

    def accept(self, tokens: list[int], tapped: Tensor) -> None:
        """A round's new tokens, and the target's states for the nodes that it picked them at."""


class DDTree(Method):
    """The published method."""

    needs_drafter = True

    def prepare(self) -> int:
        self.layer_ids = self.runner.drafter.config.target_layer_ids
        return self.runner.prepare()

    def start(self, text: list[int], tapped: Tensor, temperature: float = 0.0, seed: int = 0) -> None:
        self.runner.start(text, tapped)

    def propose(self, anchor: int, max_depth: int) -> Iterable[Node]:
        hidden, logits = self.runner.draft(anchor)  # [slots, H] and [slots, V], in one pass
        return build_tree(logits[:max_depth], self.budget).nodes

    def accept(self, tokens: list[int], tapped: Tensor) -> None:
        self.runner.accept(tokens, tapped)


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

    `method` is one of METHODS: by default "all", or "plain" with no drafter. `block_size` can lower the drafter's.
    The other arguments mean what they do in transformers, and a sampling rule left at None is the checkpoint's.
    """
    sampler = Sampler(
        target, prompt_ids, max_new_tokens, temperature, seed, top_k, top_p, min_p, stop_strings, logits_processor
    )
    name = method or ("all" if drafter else "plain")
    proposer = make_method(target, drafter, name, tree_budget, block_size)
    return one_text_at_a_time(target, sampler, decode(target, proposer, sampler))


def decode(target: Target, method: Method, sampler: Sampler) -> Iterator[list[int]]:
    """`sampler` makes the target's picks and keeps them in `.answer`. Its `.room` is 0 once the text has ended."""
    prompt, answer = sampler.prompt, sampler.answer
    reusable = method.prepare()
    logits, tapped = target.prefill(prompt, method.layer_ids, reusable)
    sampler.picker(logits)(0)  # the first token needs no tree
    method.start(prompt + answer, tapped, sampler.temperature, sampler.seed)
    yield answer[:]

    while sampler.room:
        anchor = answer[-1]
        written = len(answer)
        tree = next_tree(method, anchor, max_depth=sampler.room - 1)
        depths = [0, *tree.depths]
        positions = [len(prompt) + written - 1 + depth for depth in depths]  # the anchor's, plus each node's depth
        logits, _ = target.verify([anchor, *tree.tokens], positions, tree.ancestors())
        path = tree.walk(sampler.picker(logits, depths))
        tapped = target.commit(path)  # the target keeps the path in its cache, and forgets the other nodes
        method.accept(answer[written:], tapped)
        yield answer[written:]


@torch.inference_mode()
def next_tree(method: Method, anchor: int, max_depth: int) -> Tree:
    if method.budget == 0 or max_depth == 0:
        return Tree()
    return Tree(method.propose(anchor, max_depth))


# ---------------------------------------------------------------------------------------------------------------------
# The table of methods, which generate, sample.py, bench.py and the plots all read

METHODS: dict[str, type[Method] | str] = {  # a class, or its name if its file imports this one
    "plain": Method,
    "chain": "extensions.methods:Chain",
    "ddtree": DDTree,
    "conditioned": "extensions.methods:Conditioned",
    "lookup": "extensions.methods:LookupAlone",
    "all": "extensions.methods:ConditionedWithLookup",
}
RUNNER = "extensions.runner:DraftRunner"  # how any of them runs its drafter
AUTO_BUDGET = "extensions.budget:AutoBudget"  # wraps any of them, for tree_budget="auto"
MAX_BUDGET = 4096  # nodes; a pass holds logits for each, and a mask for each pair


def method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise Refusal(f"unknown method {name}: use one of {', '.join(METHODS)}")
    entry = METHODS[name]
    return resolve_name(entry) if isinstance(entry, str) else entry


def needs_drafter(name: str) -> bool:
    return method_class(name).needs_drafter


def check_budget(budget: Any, name: str = "tree_budget") -> None:
    if budget != "auto" and not (isinstance(budget, Integral) and 0 <= int(budget) <= MAX_BUDGET):
        raise Refusal(f"{name} is {budget!r}: give 0 to {MAX_BUDGET} nodes, or auto")


def make_method(
    target: Target, drafter: Drafter | None, name: str, budget: int | str, block_size: int | None = None
) -> Method:
    """For one text."""
    check_budget(budget)
    runner = None
    if needs_drafter(name):
        if drafter is None:
            raise Refusal(f"method {name} needs a drafter: give one, or use lookup or plain")
        runner = resolve_name(RUNNER)(target, drafter, block_size)
    method = method_class(name)(target, runner, 0 if name == "plain" else budget)
    return resolve_name(AUTO_BUDGET)(method) if method.budget == "auto" else method
