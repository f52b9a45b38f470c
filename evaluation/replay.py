"""Tau without running the target every round.

The text does not depend on the drafter, and a round only ever follows the text. So once an answer and its hidden
states are recorded, the real trees can be walked along the recording, which gives the rounds that decoding would.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ddtree import make_method, next_tree
from model import Drafter, Recipe
from target import Target
from target.batch import Batch


class Recording:
    """A prompt, the target's answer of at most `limit` tokens, and the hidden states that this drafter reads."""

    def __init__(self, drafter: Drafter, prompt: list[int], answer: list[int], limit: int) -> None:
        self.prompt, self.answer, self.limit = prompt, answer, limit
        self.tokens = torch.tensor([prompt + answer])
        states = drafter.target.hidden_states(self.tokens, drafter.config.target_layer_ids)
        self.tapped, self.last_hidden = (each.cpu() for each in states)  # a GPU has no room to keep them

    def rounds(
        self, drafter: Drafter, method: str, tree_budget: int, temperature: float = 0.0, seed: int = 0
    ) -> list[int]:
        """How many tokens each pass of `generate` would yield, given the temperature and seed of the answer."""
        proposer, start = make_method(drafter.target, drafter, method, tree_budget), len(self.prompt)
        tapped, rounds, written = self.tapped[0].to(drafter.target.device), [1], 1
        proposer.prepare()
        proposer.start(self.prompt + self.answer[:1], tapped[:start], temperature, seed)
        drafter.cache.owner = None  # this text is not the target's last
        while written < len(self.answer):
            tree = next_tree(proposer, self.answer[written - 1], max_depth=self.limit - written - 1)
            # The pick at a node is known if the node lies on the text, and the walk reaches no other.
            ahead = dict(enumerate(self.answer[written:-1]))
            path = tree.walk([ahead.get(depth) for depth in (0, *tree.depths)].__getitem__)
            proposer.accept(self.answer[written:][: len(path)], tapped[start + written - 1 :][: len(path)])
            rounds.append(len(path))
            written += len(path)
        return rounds

    def loss(self, drafter: Drafter) -> float:
        tapped, last_hidden = (each.to(drafter.target.device) for each in (self.tapped, self.last_hidden))
        in_answer = torch.arange(self.tokens.shape[1])[None] >= len(self.prompt)
        return plain_loss(drafter, tapped, last_hidden, self.tokens, in_answer)

    @torch.no_grad()
    def streaks(self, drafter: Drafter, best: int = 8) -> list[int]:
        """For each anchor, 1 + the run of slots whose token is among the drafter's `best`."""
        streaks, tapped, tokens = [], self.tapped.to(drafter.target.device), self.tokens[0]
        for anchors in torch.arange(len(self.prompt), len(tokens) - 1).split(32):
            if len(anchors):
                places = anchors[:, None] + torch.arange(1, drafter.config.block_size)
                logits = drafter.block_logits(tapped, self.tokens, anchors)
                labels = F.pad(tokens, (0, drafter.config.block_size), value=-1)[places]
                hits = (logits.topk(min(best, logits.shape[-1])).indices.cpu() == labels[..., None]).any(-1)
                streaks += (1 + hits.cumprod(1).sum(1)).tolist()
        return streaks


@torch.no_grad()
def plain_loss(drafter: Drafter, *document: torch.Tensor) -> float:
    """The cross-entropy of the plain recipe, always on the same anchors."""
    recipe, dice = Recipe(max_anchors=16, recompute=False), torch.Generator().manual_seed(0)
    return float(drafter(*document, recipe=recipe, generator=dice)[1]["ce"])


def write_answers(
    target: Target,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    temperature: float = 0.0,
    seed: int = 0,
    **options: Any,
) -> list[list[int]]:
    """The target's answers, written in batches of prompts of like length. `options` are a Sampler's."""
    answers: dict[int, list[int]] = {}
    order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    for group in (order[start : start + 24] for start in range(0, len(order), 24)):
        batch = Batch(target, len(group), min(len(prompts[group[-1]]) + max_new_tokens, target.max_length))
        for i in group:
            batch.add(i, prompts[i], max_new_tokens, temperature, seed + i, **options)
        while len(batch):
            answers.update(batch.step())
    return [answers[i] for i in range(len(prompts))]
