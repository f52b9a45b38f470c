"""Losses that aim at acceptance itself, in place of KL: LK (arXiv 2602.23881) and BV (arXiv 2609.34832).

Each takes the teacher's probabilities p and the drafter's q, on the same columns [A, B-1, n], and gives a number for
each slot. Under a shortlist, p keeps the share that it has of the whole vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-30


def overlap(p: Tensor, q: Tensor) -> Tensor:
    """The chance that speculative sampling accepts a draw from q."""
    return torch.minimum(p, q).sum(-1).float().clamp(min=TINY)


def lk(p: Tensor, q: Tensor) -> Tensor:
    return -overlap(p, q).log()


def lk_hybrid(p: Tensor, q: Tensor, kl: Tensor) -> Tensor:
    """KL while the overlap is low, and total variation as it rises."""
    accepted = overlap(p, q)
    share_of_kl = torch.exp(-3 * accepted.detach())
    return share_of_kl * kl + (1 - share_of_kl) * (1 - accepted)


def bv(p: Tensor, q: Tensor, log_ratios: Tensor, valid: Tensor, done: float) -> Tensor:
    """`log_ratios` is log q - log p of the text's own tokens. BV weighs its slots itself, so give it equal weights.

    A slot's score is its chance of acceptance under block verification. At first all slots count alike. From halfway
    through the run each counts by its score, which makes the gradient that of the log of the accepted length.
    """
    ratio = F.pad(log_ratios[:, :-1], (1, 0)).cumsum(1)  # of the path down to the slot
    reached = ratio.cummin(1).values
    surplus = (ratio - reached).clamp(max=30).exp()
    log_scores = reached + overlap(p, surplus[..., None].to(q.dtype) * q).log()
    weights = (min(1.0, 2 * done) * log_scores.detach()).masked_fill(~valid, -1e9).softmax(1)
    return -weights * valid.sum(1, keepdim=True) * log_scores
