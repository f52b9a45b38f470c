"""A decoder against the clock, with the prompt's pass apart from decoding, and whether it wrote the target's text."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from target import Target
from target.decoder import capacity_for

WARM_UP_TOKENS = 24


@dataclass
class Timing:
    """One decoder's answer to one prompt."""

    tokens: int
    prefill_seconds: float  # the prompt's pass
    decoding_seconds: float  # all that follows it
    prefill_tokens: int = 1  # how many of the tokens the prompt's pass gave
    text: list[int] = field(default_factory=list)  # llama.cpp gives none
    rounds: list[int] | None = None  # the tokens gained in each pass; only our own methods tell
    same_text: bool | None = None  # as the reference's, if compare_texts has compared them
    logit_gap: float | None = None  # between the two tokens at which the texts part


class Contender(NamedTuple):
    method: str  # a name in ddtree.METHODS, or a peer's
    run: Callable[[list[int], int, int], Timing]  # of a prompt, max_new_tokens and a seed
    drafter: str | None = None
    budget: int | str | None = None


def time_rounds(rounds: Iterator[list[int]]) -> Timing:
    """Run what `generate` returned. Its first round is the prompt's pass."""
    start = time.perf_counter()
    first = next(rounds)
    prefill_end = time.perf_counter()
    all_rounds = [first, *rounds]
    end = time.perf_counter()
    text = [token for tokens in all_rounds for token in tokens]
    gains = [len(tokens) for tokens in all_rounds]
    return Timing(len(text), prefill_end - start, end - prefill_end, text=text, rounds=gains)


def warm_up(contenders: list[Contender], prompts: list[list[int]], max_new_tokens: int) -> None:
    """On the shortest prompt for each size of KV cache, as each size has its own CUDA graphs and budget costs."""
    shortest: dict[int, list[int]] = {}
    for prompt in sorted(prompts, key=len):
        shortest.setdefault(capacity_for(len(prompt)), prompt)
    for prompt in shortest.values():
        for contender in contenders:
            contender.run(prompt, min(WARM_UP_TOKENS, max_new_tokens), 0)


def compare_texts(target: Target, prompts: list[list[int]], timings: dict[Contender, list[Timing]]) -> None:
    """Fill in each timing's `same_text` and `logit_gap`. The reference is a decoder that speculates on nothing."""
    references = [answers for contender, answers in timings.items() if contender.method in ("generate", "plain")]
    if not references:
        return
    for answers in timings.values():
        for prompt, answer, reference in zip(prompts, answers, references[0], strict=True):
            answer.same_text = answer.text == reference.text
            answer.logit_gap = _logit_gap(target, prompt, answer.text, reference.text)


def _logit_gap(target: Target, prompt: list[int], text: list[int], reference: list[int]) -> float | None:
    """Rounding can flip a near-tie, so this says how near the tie was. None if the texts agree as far as both go."""
    for place, (token, expected) in enumerate(zip(text, reference, strict=False)):
        if token != expected:
            logits, _ = target.prefill(prompt + reference[:place])
            return abs(float(logits[0, expected] - logits[0, token]))
    return None
