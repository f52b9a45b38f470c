"""Keyed sampling: the dice for a token depend on the seed and its position, not on what was drawn before.

So one seed gives one text, whichever passes the tokens were computed in.
"""

import copy
import operator
import random
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from common.messages import Refusal
from target.target import Target
from target.text import StopStrings

# These read the logits alone. Every other processor may also read the text so far, or keep a state.
WARPERS = tuple(getattr(transformers, f"{name}LogitsWarper") for name in ("Temperature", "TopK", "TopP", "MinP"))
COLDEST = 1e-6  # a lower temperature is greedy: dividing by it could overflow


class Sampler:
    """Picks the tokens of one text as transformers' `generate` would, and knows when the text has ended."""

    def __init__(
        self,
        target: Target,
        prompt_ids: Sequence[int] | Tensor,
        max_new_tokens: int,
        temperature: float = 0.0,
        seed: int | None = None,
        top_k: int | None = 0,
        top_p: float | None = 1.0,
        min_p: float | None = None,
        stop_strings: str | Sequence[str] | None = None,
        logits_processor: Callable | Sequence[Callable] | None = None,
    ) -> None:
        check_sampling(max_new_tokens, temperature, top_k, top_p, min_p)
        self.prompt, self.stop_ids = read_prompt(target, prompt_ids), target.stop_ids
        self.answer: list[int] = []
        self.room = min(int(max_new_tokens), target.max_length - len(self.prompt))  # tokens that may still come
        self.temperature, self.greedy = temperature, temperature < COLDEST
        self.seed = random.getrandbits(63) if seed is None else operator.index(seed)

        # The checkpoint's own rules, such as a repetition penalty, in transformers' order. Our arguments come first.
        rules = copy.copy(target._model.generation_config)
        rules.do_sample, rules.temperature = not self.greedy, float(temperature)
        rules.top_k, rules.top_p, rules.num_beams = int(top_k or 0), top_p, 1
        rules.min_p = rules.min_p if min_p is None else min_p
        rules.max_length = len(self.prompt) + self.room
        rules._eos_token_tensor = torch.tensor(self.stop_ids, device=target.device) if self.stop_ids else None
        listed = isinstance(logits_processor, Sequence | None)
        own: Any = transformers.LogitsProcessorList((logits_processor or []) if listed else [logits_processor])  # type: ignore[arg-type]
        self.ids = torch.tensor([self.prompt], device=target.device)
        self.processors = target._model._get_logits_processor(
            rules, len(self.prompt), self.ids, logits_processor=own, device=target.device
        )
        self.stateless = all(type(processor) in WARPERS for processor in self.processors)
        self.stops = StopStrings(target, rules.stop_strings if stop_strings is None else stop_strings, self.prompt)

    def picker(self, logits: Tensor, depths: Sequence[int] = (0,)) -> Callable[[int], int | None]:
        """For a tree's logits [N, V]: a function that makes the target's pick at a node, and adds it to the answer.

        It gives None for the token that ends the text, since that leads to no child.
        """
        at_once = self.stateless and logits.device.type != "cpu"  # one wait for the device
        picks = self.choose(logits, depths).tolist() if at_once else None

        def pick(node: int) -> int | None:
            token = self.add(picks[node] if picks else int(self.choose(logits[node : node + 1])))
            return token if self.room else None

        return pick

    def choose(self, logits: Tensor, depths: Sequence[int] = (0,)) -> Tensor:
        """A token for each row of logits [N, V], which lie this far past the text. Many rows only if stateless."""
        if not self.stateless:
            unseen = self.answer[self.ids.shape[1] - len(self.prompt) :]
            self.ids = torch.cat([self.ids, self.ids.new_tensor([unseen])], dim=1)
        if self.processors:
            logits = self.processors(self.ids, logits.to(torch.float32, copy=True))
        if self.greedy:
            return logits.argmax(-1)
        # The argmax under Gumbel noise is a sample. Unlike a running sum, it is not upset by rounding in other logits.
        noise = [gumbel(self.seed, len(self.answer) + depth, logits.shape[-1], logits.device) for depth in depths]
        return (logits + torch.stack(noise)).argmax(-1)

    def add(self, token: int) -> int:
        self.answer.append(token)
        self.room = 0 if token in self.stop_ids or self.stops.completed_by(token) else self.room - 1
        return token


@lru_cache(maxsize=64)  # a position is asked for by several nodes, and in several rounds
def gumbel(seed: int, position: int, size: int, device: torch.device) -> Tensor:
    key = int(np.random.SeedSequence([seed % 2**64, position]).generate_state(1)[0])
    uniform = torch.rand(size, generator=torch.Generator(device).manual_seed(key), device=device)
    return -(-uniform.clamp(min=2**-25).log()).log()  # a uniform of 0 would rule its token out, even the only one left


def check_sampling(max_new_tokens: Any, temperature: Any, top_k: Any = 0, top_p: Any = 1.0, min_p: Any = None) -> None:
    for name, count in dict(max_new_tokens=max_new_tokens, top_k=top_k or 0).items():
        if not (isinstance(count, Real) and count % 1 == 0 and not count < 0):
            raise Refusal(f"{name} is {count!r}: give a whole number, 0 or more")
    if not (isinstance(temperature, Real) and 0 <= float(temperature) < float("inf")):
        raise Refusal(f"temperature is {temperature!r}: give a finite number, 0 or more")
    if top_p is not None and not 0 < top_p <= 1:
        raise Refusal(f"top_p is {top_p}: give more than 0 and at most 1")
    if min_p is not None and not 0 <= min_p <= 1:
        raise Refusal(f"min_p is {min_p}: give 0 to 1")


def read_prompt(target: Target, prompt_ids: Any) -> list[int]:
    """From a list, or from a tensor or array of shape [T] or [1, T]."""
    ids = prompt_ids.tolist() if hasattr(prompt_ids, "tolist") else list(prompt_ids)
    ids = ids[0] if len(ids) == 1 and isinstance(ids[0], list) else ids
    if not all(isinstance(token, Integral) or torch.is_tensor(token) for token in ids):
        raise Refusal("the prompt is not one list of token ids: give the input_ids of one text")
    if len(ids) == 0:
        raise Refusal("the prompt is empty: give at least one token")
    if len(ids) >= target.max_length:
        raise Refusal(f"the prompt has {len(ids)} tokens and the target's context {target.max_length}: shorten it")
    if not 0 <= min(ids) <= max(ids) < target.config.vocab_size:
        raise Refusal("the prompt has token ids outside the target's vocabulary: use the target's own tokenizer")
    return [int(token) for token in ids]
