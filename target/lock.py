"""A Target has one set of caches, so it decodes one text at a time."""

import threading
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

ONE_AT_A_TIME = "a Target decodes one text at a time: finish it first, or load a second pair"

# These are kept outside the Target, so that it and its drafter can be copied.
_locks: WeakKeyDictionary = WeakKeyDictionary()
_in_a_round: WeakSet = WeakSet()


def lock_of(target: Any) -> threading.RLock:
    return _locks.setdefault(target, threading.RLock())


def one_text_at_a_time(target: Any, sampler: Any, rounds: Iterator[list[int]]) -> Iterator[list[int]]:
    """No other thread comes between the steps of a round. A text that another has overtaken ends in an error."""
    expected = None  # `target.sequence`, for as long as the caches hold this text
    while sampler.room:
        with lock_of(target):
            if target in _in_a_round or expected not in (None, target.sequence):
                raise RuntimeError(ONE_AT_A_TIME)
            if expected is None:
                expected = target.sequence + 1  # the first round has the prefill
            _in_a_round.add(target)  # a logits processor may call `generate`, in this very thread
            try:
                tokens = next(rounds)
            finally:
                _in_a_round.remove(target)
            if target.sequence != expected:  # or it may use the target in another way
                raise RuntimeError(ONE_AT_A_TIME)
        yield tokens
