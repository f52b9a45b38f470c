"""Telling a sound drafter from one that has diverged, whose state must not replace the last good one."""

import math

import torch

from common.messages import Refusal, say
from model import Drafter
from training.state import Progress

# Limits on the typical size of a matrix's weights, which in a sound drafter is well below 1.
DIVERGED = 3.0
OVERFLOWED = 1e5
WORST_LOSS = 3.0  # times the loss of the first drafter or of a uniform guess, whichever is higher


def is_sound(drafter: Drafter, held_out_loss: float, progress: Progress) -> bool:
    """False if the drafter has diverged, from which it may recover. Raises if its weights overflow."""
    step = progress.step
    if step == 0:
        return True
    matrices = [weight.detach() for weight in drafter.parameters() if weight.ndim == 2]
    size = float(torch.stack([matrix.abs().mean(dtype=torch.float32) for matrix in matrices]).median())
    advice = "The last good state is kept: resume it with a lower learning_rate"
    if not (math.isfinite(held_out_loss) and size < OVERFLOWED):
        raise Refusal(f"the drafter has diverged by step {step}: its weights overflow. {advice}")
    first_loss = progress.log[0].get("held_out_loss", held_out_loss)
    uniform_loss = math.log(drafter.config.vocab_size)
    if size > DIVERGED or held_out_loss > WORST_LOSS * max(first_loss, uniform_loss):
        say(f"The drafter has diverged by step {step}, with weights near {size:.2g}. {advice}")
        return False
    return True


def not_finite(when: str, bad_rows: float) -> Refusal:
    """`bad_rows` counts the step's rows for which the target's hidden states were not finite."""
    if bad_rows:
        cause = "the target's hidden states are not: check its weights, or use --dtype=float32"
    else:
        cause = "the drafter overflows: lower learning_rate or the noise"
    return Refusal(f"the loss is not finite at {when}, because {cause}. No such step was applied")
