"""Tau without running the target every round.

The text does not depend on the drafter, and a round only ever follows the text. So once an answer and its hidden
states are recorded, the real trees can be walked along the recording, which gives the rounds that decoding would.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from ddtree import Tree, make_method, next_tree
from model import Cache, Drafter, Recipe
from target import Target
from target.batch import Batch

ANSWERS_AT_ONCE = 24  # the rows of a batch in write_answers


class Recording:
    """A prompt, the target's answer of at most `limit` tokens, and the hidden states that this drafter reads."""

    def __init__(self, drafter: Drafter, prompt: list[int], answer: list[int], limit: int) -> None:
        self.prompt = prompt
        self.answer = answer
        self.limit = limit
        self.tokens = torch.tensor([prompt + answer])
        tapped, last_hidden = drafter.target.hidden_states(self.tokens, drafter.config.target_layer_ids)
        self.tapped = tapped.cpu()  # a GPU has no room to keep every recording's states
        self.last_hidden = last_hidden.cpu()

    def rounds(
        self, drafter: Drafter, method: str, tree_budget: int, temperature: float = 0.0, seed: int = 0
    ) -> list[int]:
        """How many tokens each pass of `generate` would yield, given the temperature and seed of the answer."""
        proposer = make_method(drafter.target, drafter, method, tree_budget)
        tapped = self._states(drafter, proposer.layer_ids)
        proposer.start(self.prompt + self.answer[:1], tapped[: len(self.prompt)], temperature, seed)
        rounds = [1]  # the prompt's pass gives the first token
        written = 1
        while written < len(self.answer):
            tree = next_tree(proposer, self.answer[written - 1], max_depth=self.limit - written - 1)
            gained = 1 + _accepted(tree, self.answer[written:-1])  # the answer's last token ends any round
            anchor_place = len(self.prompt) + written - 1
            proposer.accept(self.answer[written : written + gained], tapped[anchor_place : anchor_place + gained])
            rounds.append(gained)
            written += gained
        return rounds

    def loss(self, drafter: Drafter) -> float:
        device = drafter.target.device
        in_answer = torch.arange(self.tokens.shape[1])[None] >= len(self.prompt)
        return plain_loss(drafter, self.tapped.to(device), self.last_hidden.to(device), self.tokens, in_answer)

    def _states(self, drafter: Drafter, layer_ids: Sequence[int]) -> Tensor:
        """The target's states [T, K*H] at the layers that a method asks for, which need not be the drafter's."""
        if layer_ids and list(layer_ids) != list(drafter.config.target_layer_ids):
            tapped, _ = drafter.target.hidden_states(self.tokens, layer_ids)
            return tapped[0]
        return self.tapped[0].to(drafter.target.device)


def _accepted(tree: Tree, upcoming: list[int]) -> int:
    """How many of the recorded text's next tokens the tree has guessed."""
    node = 0
    for depth, token in enumerate(upcoming):
        child = tree.child(node, token)
        if child is None:
            return depth
        node = child
    return len(upcoming)


def as_served(drafter: Any) -> Drafter:
    """A copy that shares the weights, and drafts as vLLM and SGLang do: with no shortlist, and their selector's k."""
    served = copy(drafter)
    served._modules = dict(drafter._modules)  # so that replacing the selector leaves the original's in place
    served.cache = Cache()
    served.config = drafter.config.as_served()
    if drafter.config.selector_rank:
        selector = copy(drafter.candidate_selector)
        selector.top_k = min(served.config.selector_top_k, selector.top_k)
        served.candidate_selector = selector
    return served


def served_rounds(drafter: Drafter, recordings: Iterable[Recording]) -> list[list[int]]:
    """Each recording's rounds as vLLM and SGLang will run the drafter: as a chain, with no lookup."""
    served = as_served(drafter)
    return [recording.rounds(served, "chain", tree_budget=0) for recording in recordings]  # a chain takes no budget


@torch.no_grad()
def plain_loss(drafter: Drafter, tapped: Tensor, last_hidden: Tensor, input_ids: Tensor, loss_mask: Tensor) -> float:
    """The cross-entropy of the plain recipe, always on the same anchors."""
    recipe = Recipe(max_anchors=16, recompute=False)
    rng = torch.Generator().manual_seed(0)
    _, metrics = drafter(tapped, last_hidden, input_ids, loss_mask, recipe=recipe, generator=rng)
    return float(metrics["ce"])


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
    shortest_first = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for start in range(0, len(prompts), ANSWERS_AT_ONCE):
        indices = shortest_first[start : start + ANSWERS_AT_ONCE]
        longest_prompt = prompts[indices[-1]]
        capacity = min(len(longest_prompt) + max_new_tokens, target.max_length)
        batch = Batch(target, len(indices), capacity)
        for index in indices:
            batch.add(index, prompts[index], max_new_tokens, temperature, seed + index, **options)
        while len(batch):
            answers.update(batch.step())
    return [answers[index] for index in range(len(prompts))]
