"""Tau without running the target every round.

The text does not depend on the drafter, and a round only ever follows the text. So once an answer and its hidden
states are recorded, the real trees can be walked along the recording, which gives the rounds that decoding would.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ddtree import Proposer
from model import Drafter
from target import Target
from target.batch import Batch


class Recording:
    """A prompt, the target's answer of at most `limit` tokens, and the hidden states that this drafter reads."""

    def __init__(self, drafter: Drafter, prompt: list[int], answer: list[int], limit: int) -> None:
        self.prompt, self.answer, self.limit = prompt, answer, limit
        self.tokens = torch.tensor(prompt + answer)
        self.tapped = drafter.target.hidden_states(self.tokens[None], drafter.config.target_layer_ids)[0][0]

    def rounds(self, drafter: Drafter, method: str, tree_budget: int) -> list[int]:
        """How many tokens each pass of `generate` would yield."""
        proposer, start = Proposer(drafter.target, drafter, method, tree_budget), len(self.prompt)
        rounds, written = [1], 1
        proposer.start(self.prompt + self.answer[:1], self.tapped[:start])
        ahead = self.answer + [-1] * self.limit
        while written < len(self.answer):
            tree = proposer.propose(ahead[written - 1], max_depth=self.limit - written - 1)
            # The pick at a node is known if the node lies on the text, and the walk reaches no other.
            gained = len(tree.walk([ahead[written + depth] for depth in (0, *tree.depths)]))
            tokens = self.answer[written : written + gained]
            proposer.accept(tokens, self.tapped[start + written - 1 :][:gained])
            rounds.append(len(tokens))
            written += gained
        return rounds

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
