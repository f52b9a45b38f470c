"""Keyed sampling: the dice for a token depend on the seed and its position, not on what was drawn before.

So one seed gives one text, whichever passes the tokens were computed in.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Key = tuple[int, int]  # seed, position in the output


def sample(logits: Tensor, keys: Sequence[Key], temperature: float, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """A token for each row of logits [N, V]. Temperature, then top-k, then top-p, as in transformers."""
    if temperature == 0:
        return logits.argmax(-1)
    logits = (logits.float() - logits.amax(-1, keepdim=True)) / temperature
    if top_k or top_p < 1:
        best, tokens = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))
        if top_k:
            logits = logits.masked_fill(logits < best[:, -1:], -torch.inf)
        if top_p < 1:
            probabilities = best.softmax(-1)
            best = best.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)
            logits = torch.full_like(logits, -torch.inf).scatter(-1, tokens, best)
    # The argmax under Gumbel noise is a sample. Unlike a running sum, it is not upset by rounding in other logits.
    noise = {key: _gumbel(key, logits[0]) for key in set(keys)}
    return (logits + torch.stack([noise[key] for key in keys])).argmax(-1)


def _gumbel(key: Key, like: Tensor) -> Tensor:
    seed = int(np.random.SeedSequence([part % 2**64 for part in key]).generate_state(1)[0])
    uniform = torch.rand(like.shape, generator=torch.Generator(like.device).manual_seed(seed), device=like.device)
    return -(-uniform.log()).log()
