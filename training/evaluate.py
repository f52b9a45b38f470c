"""How good a drafter is: tau on the target's own greedy answers to held-out prompts."""

from itertools import islice
from statistics import mean
from typing import Any

import numpy as np

from common.messages import Refusal
from data import read_conversations
from data.pack import Corpus, Row
from data.render import encode_opening
from evaluation.replay import Recording, plain_loss, write_answers
from evaluation.scores import tau, tau_interval
from model import Cache, Drafter
from target.info import TargetInfo
from training.ranks import Ranks


def held_out_prompts(corpus: Corpus, count: int) -> list[list[int]]:
    return [_prompt_of(row, turn) for turn, row in enumerate(corpus.held_out(count))]


def _prompt_of(row: Row, turn: int) -> list[int]:
    """All before one of the document's answers. They take turns, so that late turns and long contexts count too."""
    ids, mask = row.input_ids[0].tolist(), row.loss_mask[0].tolist()
    starts = [place for place in range(2, len(mask)) if mask[place] and not mask[place - 1]]
    return ids[: starts[turn % len(starts)] if starts else min(32, len(ids) - 1)]  # plain text is all answer


def given_prompts(target: TargetInfo, settings: Any) -> list[list[int]]:
    """Those of eval_data that fit. Its share `thinking` is spread evenly."""
    share, prompts = settings.thinking, []
    for i, conversation in enumerate(islice(read_conversations(settings.eval_data), settings.eval_prompts)):
        thinks = conversation.get("thinking", int((i + 1) * share) > int(i * share))
        prompts.append(encode_opening(target.tokenizer, conversation, thinks))
    if not all(0 < len(prompt) < target.max_length for prompt in prompts):
        raise Refusal(f"a prompt in {settings.eval_data} is empty or fills the target's context: remove it")
    return prompts


def row_loss(drafter: Drafter, rows: list[Row]) -> float:
    states = (drafter.target.hidden_states(row.input_ids, drafter.config.target_layer_ids) for row in rows)
    return mean(plain_loss(drafter, *each, *row[:2]) for each, row in zip(states, rows, strict=True))


class Evaluator:
    """Each rank has the target answer its share of the prompts once, and replays those answers at each evaluation."""

    def __init__(self, drafter: Drafter, prompts: list[list[int]], ranks: Ranks, max_new_tokens: int) -> None:
        self.ranks, mine = ranks, prompts[ranks.rank :: ranks.size]
        answers = write_answers(drafter.target, mine, max_new_tokens)
        self.recordings = [Recording(drafter, *pair, max_new_tokens) for pair in zip(mine, answers, strict=True)]

    def __call__(self, drafter: Drafter, tree_budget: int) -> dict[str, Any]:
        """Lookup is left out, so that the figures are the drafter's own."""
        chain, tree = (self.rounds(drafter, method, tree_budget) for method in ("chain", "conditioned"))
        scores = dict(tau_chain=tau(chain), tau_tree=tau(tree), tau_interval=tau_interval(tree), prompts=len(tree))
        return {name: np.round(value, 4).tolist() for name, value in scores.items()}  # type: ignore[call-overload]

    def rounds(self, drafter: Drafter, method: str, tree_budget: int) -> list[list[int]]:
        """Of all ranks' answers."""
        was_training = drafter.training
        mine = [recording.rounds(drafter.eval(), method, tree_budget) for recording in self.recordings]
        drafter.train(was_training).cache = Cache()  # the next step needs the memory
        return sum(self.ranks.gather(mine), [])

    def loss(self, drafter: Drafter) -> float:
        return round(mean(sum(self.ranks.gather([each.loss(drafter) for each in self.recordings]), [])), 4)
