"""Keyed sampling: a token's random numbers depend on the seed and its position, not on what was drawn before.

So one seed gives one text, whichever passes the tokens were computed in.
"""

import copy
import operator
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from common.devices import argmax, send
from common.messages import Refusal
from target.info import TargetInfo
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
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        stop_strings: str | Sequence[str] | None = None,
        logits_processor: Callable | Sequence[Callable] | None = None,
    ) -> None:
        check_sampling(max_new_tokens, temperature, top_k, top_p, min_p)
        self.target = target
        self.prompt = read_prompt(target, prompt_ids)
        self.answer: list[int] = []
        self.stop_ids = target.stop_ids
        self.limit = min(int(max_new_tokens), target.max_length - len(self.prompt))  # of the answer's length
        self._looked_at = 0
        self._has_stopped = False
        self.temperature = temperature
        self.greedy = temperature < COLDEST
        self.seed = random.getrandbits(63) if seed is None else operator.index(seed)
        self.ids = send(torch.tensor([self.prompt]), target.device)  # the text, as processors are shown it

        # The checkpoint's own rules, such as a repetition penalty, in transformers' order. Our arguments come first.
        config = copy.copy(target._model.generation_config)
        config.do_sample = not self.greedy
        config.num_beams = 1
        config.temperature = float(temperature)
        config.top_k, config.top_p, config.min_p = cutoffs(target, top_k, top_p, min_p)
        config.max_length = len(self.prompt) + self.limit
        config._eos_token_tensor = send(torch.tensor(self.stop_ids), target.device) if self.stop_ids else None
        given: Any = logits_processor if isinstance(logits_processor, Sequence | None) else [logits_processor]
        own = transformers.LogitsProcessorList(given or [])
        self.processors = target._model._get_logits_processor(
            config, len(self.prompt), self.ids, logits_processor=own, device=target.device
        )
        self.stateless = all(type(processor) in WARPERS for processor in self.processors)
        self.stops = StopStrings(target, config.stop_strings if stop_strings is None else stop_strings, self.prompt)

        # Samplers with the same rule can pick in one call. One with a state has a rule of its own.
        self.rule: tuple = (id(self),)
        if self.stateless:
            self.rule = (self.greedy, *((type(warper), *vars(warper).values()) for warper in self.processors))

    @property
    def room(self) -> int:
        """How many tokens may still come. The caller appends to `answer`, and each new token is looked at here."""
        for token in self.answer[self._looked_at :]:
            self._has_stopped |= token in self.stop_ids or self.stops.completed_by(token)
        self._looked_at = len(self.answer)
        return 0 if self._has_stopped else self.limit - len(self.answer)

    def pick(self, logits: Tensor) -> int:
        """The token that follows the answer, from its logits [V]."""
        noise = None if self.greedy else self.noise(0, logits)
        return int(self.apply_rule(logits[None], noise))

    def picker(self, logits: Tensor, depths: Sequence[int]) -> Callable[[int], int]:
        """For a tree's logits [N, V]: a function from the node that the answer has reached to the pick there."""
        if self.stateless and logits.device.type != "cpu":
            return self._pick_at_all_nodes(logits, depths).__getitem__
        return lambda node: self.pick(logits[node])

    @torch.inference_mode()
    def _pick_at_all_nodes(self, logits: Tensor, depths: Sequence[int]) -> list[int]:
        """Most of these picks are never used, but the device is waited for only once."""
        noise = [] if self.greedy else [torch.stack([self.noise(depth, logits) for depth in depths])]
        if self.target.has_fixed_shapes:
            from fast.padded import picks

            return picks(self, logits, *noise).tolist()
        return self.apply_rule(logits, *noise).tolist()

    def noise(self, depth: int, logits: Tensor) -> Tensor:
        """For the token that lies this far past the next."""
        return gumbel(self.seed, len(self.answer) + depth, logits.shape[-1], logits.device)

    def apply_rule(self, logits: Tensor, noise: Tensor | None = None) -> Tensor:
        """A token for each row of logits [N, V]. Several rows only if stateless."""
        if not self.stateless:
            unseen = self.answer[self.ids.shape[1] - len(self.prompt) :]
            self.ids = torch.cat([self.ids, send(torch.tensor([unseen], dtype=torch.long), self.ids.device)], dim=1)
        if self.processors:
            logits = self.processors(self.ids, logits.to(torch.float32, copy=True))
        if noise is not None:
            # The argmax under Gumbel noise is a sample. Unlike a running sum, rounding in other logits cannot move it.
            logits = logits + noise
        return argmax(logits)


def pick_together(samplers: Sequence[Sampler], logits: Tensor) -> list[int]:
    """The next token of each text, from its row of logits: one call for each rule, and one wait for the device."""
    by_rule = defaultdict(list)
    for row, sampler in enumerate(samplers):
        by_rule[sampler.rule].append(row)
    order, picks = [], []
    for rows in by_rule.values():
        first = samplers[rows[0]]
        their_logits = logits if len(by_rule) == 1 else logits[send(torch.tensor(rows), logits.device)]
        noise = None if first.greedy else torch.stack([samplers[row].noise(0, logits) for row in rows])
        picks.append(first.apply_rule(their_logits, noise))
        order += rows
    by_row = dict(zip(order, torch.cat(picks).tolist(), strict=True))
    return [by_row[row] for row in range(len(samplers))]


@lru_cache(maxsize=64)  # a position is asked for by several nodes, and in several rounds
def gumbel(seed: int, position: int, size: int, device: torch.device) -> Tensor:
    key = int(np.random.SeedSequence([seed % 2**64, position]).generate_state(1)[0])
    uniform = torch.rand(size, generator=torch.Generator(device).manual_seed(key), device=device)
    uniform = uniform.clamp(min=2**-25)  # a 0 would rule its token out, even the only one left
    return -(-uniform.log()).log()


def cutoffs(
    target: TargetInfo, top_k: int | None = None, top_p: float | None = None, min_p: float | None = None
) -> tuple[int, float, float | None]:
    """Each is the one given, or else the checkpoint's, or else off, as in vLLM."""
    checkpoint = target.generation_config
    if top_k is None:
        top_k = max(checkpoint.top_k or 0, 0)  # vLLM's -1 means off too
    if top_p is None:
        top_p = checkpoint.top_p or 1.0
    if min_p is None:
        min_p = checkpoint.min_p
    return int(top_k), top_p, min_p


def check_sampling(max_new_tokens: Any, temperature: Any, top_k: Any, top_p: Any, min_p: Any) -> None:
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
    if len(ids) == 1 and isinstance(ids[0], list):
        ids = ids[0]
    if not all(isinstance(token, Integral) or torch.is_tensor(token) for token in ids):
        raise Refusal("the prompt is not one list of token ids: give the input_ids of one text")
    if len(ids) == 0:
        raise Refusal("the prompt is empty: give at least one token")
    if len(ids) >= target.max_length:
        raise Refusal(f"the prompt has {len(ids)} tokens and the target's context {target.max_length}: shorten it")
    if not 0 <= min(ids) <= max(ids) < target.config.vocab_size:
        raise Refusal("the prompt has token ids outside the target's vocabulary: use the target's own tokenizer")
    return [int(token) for token in ids]
