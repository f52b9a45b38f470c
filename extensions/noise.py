"""A tree that knows the sampling noise. The target samples argmax(logits + temperature * noise), and that noise depends
only on the seed and the position (target/sampling.py). So the drafter can add it to its own logits before it guesses.
"""

import torch
from torch import Tensor

from target import Target
from target.sampling import COLDEST, gumbel

WEIGHT = 0.75  # of the noise: below 1, as the drafter's own error is noise too
FLATTENING = 0.25  # a sample is harder to guess than the argmax, so the logits are flattened as the temperature rises
MEAN_NOISE = 0.5772


class GumbelNoise:
    """The noise of one text."""

    def __init__(self, target: Target, temperature: float = 0.0, seed: int = 0) -> None:
        self.target = target
        self.temperature = 0.0 if temperature < COLDEST else temperature
        self.seed = seed
        self.written = 1  # tokens of the answer so far
        self.divisor = 1 + FLATTENING * self.temperature

    def at(self, depth: int) -> Tensor:
        """What the target will add to its logits [V] for the token that lies this far past the next."""
        return gumbel(self.seed, self.written + depth, self.target.head.weight.shape[0], self.target.device)

    def perturb(self, logits: Tensor) -> Tensor:
        """A block's logits [slots, V], with the noise that the target will add at each slot."""
        if not self.temperature:
            return logits
        noise = torch.stack([self.at(slot) for slot in range(len(logits))])
        return torch.add(logits, noise, alpha=WEIGHT * self.temperature).div_(self.divisor)

    def log_odds(self, depth: int, token: int) -> float:
        """What the noise adds to a token's log odds. On a GPU this is 0, since reading the noise would be a wait."""
        if not self.temperature or self.target.device.type != "cpu":
            return 0.0
        return WEIGHT * self.temperature * (float(self.at(depth)[token]) - MEAN_NOISE) / self.divisor
