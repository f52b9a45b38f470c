"""Tau without running the target every round.

The text does not depend on the drafter, and a round only ever follows the text. So once an answer and its hidden
states are recorded, the real decode loop can run against the recording, and gives the rounds that decoding would.
"""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ddtree import generate
from model import Drafter
from target import Target
from target.batch import Batch


class Recording:
    """Stands in for the target on one prompt and its answer."""

    def __init__(self, target: Target, prompt: list[int], answer: list[int], layer_ids: Sequence[int]) -> None:
        self.prompt, self.answer = prompt, answer
        self.tokens = torch.tensor(prompt + answer)
        self.tapped = target.hidden_states(self.tokens[None], layer_ids)[0][0]
        self.name, self.config, self.stop_ids = target.name, target.config, target.stop_ids
        self.max_length, self.sequence = target.max_length, 0

    def rounds(self, drafter: Drafter | None, method: str, tree_budget: int, **options: Any) -> list[list[int]]:
        stand_in = cast(Target, self)
        return list(
            generate(stand_in, drafter, self.prompt, len(self.answer), 0.0, tree_budget, method=method, **options)
        )

    @torch.no_grad()
    def streaks(self, drafter: Drafter, best: int = 8) -> list[int]:
        """For each anchor, 1 + the run of slots whose token is among the drafter's `best`."""
        streaks = []
        for anchors in torch.arange(len(self.prompt), len(self.tokens) - 1).split(32):
            if len(anchors):
                places = anchors[:, None] + torch.arange(1, drafter.config.block_size)
                logits = drafter.block_logits(self.tapped[None], self.tokens[None], anchors)
                labels = F.pad(self.tokens, (0, drafter.config.block_size), value=-1)[places]
                hits = (logits.topk(min(best, logits.shape[-1])).indices.cpu() == labels[..., None]).any(-1)
                streaks += (1 + hits.cumprod(1).sum(1)).tolist()
        return streaks

    def prefill(self, prompt_ids: Sequence[int], layer_ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        return self._logits(torch.tensor([len(prompt_ids) - 1])), self.tapped[: len(prompt_ids)]

    def verify(self, tokens: Tensor, positions: Tensor, ancestors: Tensor) -> tuple[Tensor, Tensor]:
        """Right for the nodes on the text. The walk never reaches the others."""
        return self._logits(positions), self.tapped[positions]

    def commit(self, path: Sequence[int]) -> None:
        pass

    def _logits(self, positions: Tensor) -> Tensor:
        return F.one_hot(self.tokens[positions + 1]).to(torch.uint8)


def write_answers(
    target: Target, prompts: Sequence[list[int]], max_new_tokens: int, temperature: float = 0.0, seed: int = 0
) -> list[list[int]]:
    """The target's answers, written in batches of prompts of like length."""
    answers: dict[int, list[int]] = {}
    order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    for group in (order[start : start + 24] for start in range(0, len(order), 24)):
        batch = Batch(target, len(group), len(prompts[group[-1]]) + max_new_tokens)
        for i in group:
            batch.add(i, prompts[i], min(max_new_tokens, target.max_length - len(prompts[i])), temperature, seed + i)
        while len(batch):
            answers.update(batch.step())
    return [answers[i] for i in range(len(prompts))]


def tau(rounds: Iterable[list[int]]) -> float:
    """Tokens a target pass. The pass over the prompt counts, and gains one."""
    lengths = [len(tokens) for tokens in rounds]
    return sum(lengths) / len(lengths)
