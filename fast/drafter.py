"""A stand-in for a drafter, whose two hundred small calls to PyTorch take longer than their arithmetic.

It has the drafter's methods, and runs `encode_context` and `draft` in kernel.c or as CUDA graphs. model.py stays in
charge: it runs as well the first time, and again whenever a text is twice as long as any before. If the two ever
differ, it runs alone from then on. So an edit to model.py is what runs, and nothing here need follow it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from common.messages import say
from fast.graphs import python_effects
from model import Cache, Drafter
from target.check import close, rounding_tolerance

_paths: WeakKeyDictionary[Cache, "FastPath"] = WeakKeyDictionary()  # an edited drafter gets a new cache


class FastPath:
    """What is made from a drafter's weights, and lasts from text to text. It must not keep the drafter alive."""

    def __init__(self) -> None:
        self.is_on = True
        self.agreed: dict[str, int] = {}  # by method: the longest text on which model.py has agreed with it

    def give_way(self, reason: str) -> None:
        say(f"Drafting with PyTorch, which is slower: {reason}")
        self.is_on = False

    def encode_context(self, drafter: Any, tapped: Tensor, positions: Tensor) -> Tensor:
        raise NotImplementedError

    def draft(self, drafter: Any, anchor: int) -> Tensor:
        raise NotImplementedError

    def logits(self, drafter: Any, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def candidates(self, drafter: Any, plain: Callable, count: int, hidden: Tensor, logits: Tensor) -> np.ndarray:
        """`plain(hidden, logits)` on the host, where `plain` is extensions/children.py's function of this name."""
        raise NotImplementedError


def stand_in_for(drafter: Drafter) -> Any:
    if drafter.cache not in _paths:
        if drafter.target.kernel:
            from fast.kernel_draft import KernelPath

            _paths[drafter.cache] = KernelPath(drafter)
        else:
            from fast.graph_draft import GraphPath

            _paths[drafter.cache] = GraphPath(drafter)
    return StandIn(drafter, _paths[drafter.cache])


class StandIn:
    def __init__(self, drafter: Drafter, path: FastPath) -> None:
        self.drafter = drafter
        self.path = path

    def __getattr__(self, name: str) -> Any:
        return getattr(self.drafter, name)

    def follow(self, text: list[int], tapped: Tensor) -> None:
        encode = partial(self._checked, self.path.encode_context, self.drafter.encode_context, len(text))
        with replaced(self.drafter, encode_context=encode):
            self.drafter.follow(text, tapped)

    @torch.inference_mode()
    def draft(self, anchor: int) -> Tensor:
        return self._checked(self.path.draft, self.drafter.draft, len(self.drafter.cache), anchor)

    def logits(self, hidden: Tensor, head: Callable | None = None) -> Tensor:
        if head or hidden.ndim != 2:
            return self.drafter.logits(hidden, head)
        return self.path.logits(self.drafter, hidden)

    def candidates(self, plain: Callable, count: int, hidden: Tensor, logits: Tensor) -> np.ndarray:
        return self.path.candidates(self.drafter, plain, count, hidden, logits)

    def _checked(self, fast: Callable, plain: Callable, length: int, *inputs: Any) -> Tensor:
        path = self.path
        if not path.is_on:
            return plain(*inputs)
        result = fast(self.drafter, *inputs)
        if length < 2 * path.agreed.get(fast.__name__, 0):
            return result

        with python_effects(list(self.drafter.modules())) as effects:
            expected = plain(*inputs)
        if effects:
            path.give_way(effects[0])
        elif not close(result, expected, rounding_tolerance(expected)):
            path.give_way(f"the drafter's own {fast.__name__} differs from fast/'s")
        path.agreed[fast.__name__] = length
        return expected


@contextmanager
def replaced(module: Any, **methods: Callable) -> Iterator[None]:
    """Give one module other methods, for the length of a block."""
    attributes = vars(module)
    before = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del attributes[name]
        attributes.update(before)
