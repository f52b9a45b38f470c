"""How good a drafter is: tau on the target's own greedy answers to held-out prompts."""

from typing import Any

from data.pack import Corpus
from drafting.replay import Recording, tau, write_answers
from model import Drafter
from training.ranks import Ranks


class Evaluator:
    """Each rank has the target answer its share of the prompts once, and replays those answers at each evaluation."""

    def __init__(self, drafter: Drafter, corpus: Corpus, ranks: Ranks, prompts: int, max_new_tokens: int) -> None:
        self.ranks, questions = ranks, []
        for row in corpus.held_out(prompts)[ranks.rank :: ranks.size]:
            first = int(row.loss_mask[0].int().argmax())  # plain text is all answer, so its opening is the prompt
            questions.append(row.input_ids[0, : first if first > 1 else min(32, row.input_ids.shape[1] - 1)].tolist())
        target, layer_ids = drafter.target, drafter.config.target_layer_ids
        answers = write_answers(target, questions, max_new_tokens)
        self.recordings = [Recording(target, *pair, layer_ids) for pair in zip(questions, answers, strict=True)]

    def __call__(self, drafter: Drafter, tree_budget: int) -> dict[str, Any]:
        """Lookup is left out, so that the figures are the drafter's own."""
        scores = {}
        for name, method in (("tau_chain", "chain"), ("tau_tree", "conditioned")):
            mine = [tokens for each in self.recordings for tokens in each.rounds(drafter, method, tree_budget)]
            scores[name] = tau(tokens for theirs in self.ranks.gather(mine) for tokens in theirs)
        return scores
