"""How good a drafter is: tau on the target's own greedy answers to held-out prompts."""

import gc

from data.pack import Corpus
from drafting.replay import Recording, write_answers
from drafting.scores import tau
from model import Drafter
from target.decoder import twin
from training.ranks import Ranks


class Evaluator:
    """Each rank has the target answer its share of the prompts once, and replays those answers at each evaluation."""

    def __init__(self, drafter: Drafter, corpus: Corpus, ranks: Ranks, prompts: int, max_new_tokens: int) -> None:
        self.ranks, questions = ranks, []
        for row in corpus.held_out(prompts)[ranks.rank :: ranks.size]:
            first = int(row.loss_mask[0].int().argmax())  # plain text is all answer, so its opening is the prompt
            questions.append(row.input_ids[0, : first if first > 1 else min(32, row.input_ids.shape[1] - 1)].tolist())
        answers = write_answers(drafter.target, questions, max_new_tokens)
        self.recordings = [Recording(drafter, *pair, max_new_tokens) for pair in zip(questions, answers, strict=True)]

    def __call__(self, drafter: Drafter, tree_budget: int) -> dict[str, float]:
        """Lookup is left out, so that the figures are the drafter's own."""
        drafter = twin(drafter, sharing=[drafter.target]).eval()
        drafter.load_state_dict({k: w.to(drafter.target.dtype) for k, w in drafter.state_dict().items()}, assign=True)
        scores = {}
        for name, method in (("tau_chain", "chain"), ("tau_tree", "conditioned")):
            mine = [recording.rounds(drafter, method, tree_budget) for recording in self.recordings]
            scores[name] = round(tau(sum(self.ranks.gather(mine), [])), 4)
        del drafter
        gc.collect()  # the copy and its cache refer to each other, and the next step needs their memory
        return scores
