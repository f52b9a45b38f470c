"""A tree that knows the dice. The target samples argmax(logits + temperature * noise), and that noise depends only on
the seed and the position (target/sampling.py). So the drafter can add it to its own logits before it guesses.
"""

import torch
from torch import Tensor

from target import Target
from target.sampling import COLDEST, gumbel

WEIGHT = 0.75  # of the noise: below 1, as the drafter's own error is noise too
CAUTION = 0.25  # a sample is harder to guess than the argmax, so the logits are flattened by this times the temperature
MEAN_NOISE = 0.5772


class GumbelNoise:
    """Those of one text. Its tokens are counted from the start of the answer."""

    def __init__(self, target: Target, temperature: float = 0.0, seed: int = 0) -> None:
        self.target, self.temperature, self.seed = target, 0.0 if temperature < COLDEST else temperature, seed
        self.written, self.caution = 1, 1 + CAUTION * self.temperature

    def noise(self, depth: int) -> Tensor:
        return gumbel(self.seed, self.written + depth, self.target.head.weight.shape[0], self.target.device)

    def tilt(self, logits: Tensor) -> Tensor:
        """A block's logits [slots, V], as likely as the dice make them."""
        if not self.temperature:
            return logits
        noise = torch.stack([self.noise(slot) for slot in range(len(logits))])
        return (logits + WEIGHT * self.temperature * noise) / self.caution

    def luck(self, depth: int, token: int) -> float:
        """What the dice add to a token's log odds. On a GPU they are not asked, as that would wait for it."""
        if not self.temperature or self.target.device.type != "cpu":
            return 0.0
        return WEIGHT * self.temperature * (float(self.noise(depth)[token]) - MEAN_NOISE) / self.caution
