"""How good a drafter is: tau on the target's own greedy answers to held-out prompts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import mean, pvariance
from typing import Any

from common.messages import Refusal
from configurator import Settings
from data.loops import loop_start
from data.pack import Corpus, Row, answer_spans
from data.template import on_a_fixed_day
from evaluation.prompts import draw_questions
from evaluation.replay import Recording, plain_loss, served_rounds, write_answers
from evaluation.scores import paired_difference, tau, tau_interval
from model import Cache, Drafter
from target.info import TargetInfo
from training.prepare import eval_conversations
from training.ranks import Ranks


def held_out_prompts(corpus: Corpus, count: int) -> list[list[int]]:
    return [_prompt_of(row, number) for number, row in enumerate(corpus.held_out(count))]


def _prompt_of(row: Row, number: int) -> list[int]:
    """All that comes before one of a document's answers. `number` picks which, so that late turns count too."""
    ids = row.input_ids[0].tolist()
    answer_starts = [start for start, _ in answer_spans(row.loss_mask[0].tolist()) if start > 1]
    if not answer_starts:  # plain text is all answer
        return ids[: min(32, len(ids) - 1)]
    return ids[: answer_starts[number % len(answer_starts)]]


@on_a_fixed_day()
def given_prompts(target: TargetInfo, settings: Settings) -> list[list[int]]:
    """Prompts from eval_data, as bench.py measures them. The share `thinking` of them have thinking on."""
    prompts = []
    conversations = eval_conversations(settings, settings.eval_prompts)
    for i, question in enumerate(draw_questions(conversations, settings.eval_prompts)):
        thinks = int((i + 1) * settings.thinking) > int(i * settings.thinking)
        prompts.append(
            question.encode(target.tokenizer, question.conversation.get("thinking", thinks), target.max_length)
        )
    if not all(0 < len(prompt) < target.max_length for prompt in prompts):
        raise Refusal(f"a prompt in {settings.eval_data} is empty or fills the target's context: remove it")
    return prompts


@contextmanager
def evaluating(drafter: Drafter) -> Iterator[None]:
    was_training = drafter.training
    drafter.eval()
    yield
    drafter.train(was_training)
    drafter.cache = Cache()  # the next step needs the memory


def row_loss(drafter: Drafter, rows: list[Row]) -> float:
    """The mean cross-entropy of these documents."""
    losses = []
    with evaluating(drafter):
        for row in rows:
            tapped, last_hidden = drafter.target.hidden_states(row.input_ids, drafter.config.target_layer_ids)
            losses.append(plain_loss(drafter, tapped, last_hidden, row.input_ids, row.loss_mask))
    return mean(losses)


def is_clearly_worse(rounds: list[list[int]], than: list[list[int]]) -> bool:
    """Whether tau is lower on the same answers, by more than the noise at 95%.

    The paired interval over prompts is far too narrow when there are few of them. So the drop must also exceed two
    standard errors of the rounds, taken as independent.
    """
    change, _, upper = paired_difference(than, rounds)
    samples = [sum(answers, []) for answers in (rounds, than)]
    standard_error = math.sqrt(sum(pvariance(gains) / len(gains) for gains in samples))
    return upper < 0 and change < -2 * standard_error


def tree_method(drafter: Drafter) -> str:
    """The method that builds this drafter's best tree without lookup."""
    return "conditioned" if drafter.config.selector_rank else "ddtree"


class Evaluator:
    """Each rank has the target answer its share of the prompts once, and replays those answers at each evaluation.

    An answer that loops counts up to its first repeat.
    """

    def __init__(self, drafter: Drafter, prompts: list[list[int]], ranks: Ranks, max_new_tokens: int) -> None:
        self.ranks = ranks
        mine = prompts[ranks.rank :: ranks.size]
        target = drafter.target
        answers = write_answers(target, mine, max_new_tokens)
        answers = [answer[: loop_start(target.tokenizer, answer, target.stop_ids)] for answer in answers]
        self.recordings = [Recording(drafter, *pair, max_new_tokens) for pair in zip(mine, answers, strict=True)]

    def __call__(self, drafter: Drafter, tree_budget: int) -> dict[str, Any]:
        """The scores for the log, and the tree's "rounds". Lookup is left out, so that they are the drafter's own."""
        chain = self.rounds(drafter, "chain", tree_budget)
        tree = self.rounds(drafter, tree_method(drafter), tree_budget)
        return {
            "tau_chain": round(tau(chain), 4),
            "tau_tree": round(tau(tree), 4),
            "tau_interval": [round(bound, 4) for bound in tau_interval(tree)],
            "prompts": len(tree),
            "rounds": tree,
        }

    def rounds(self, drafter: Drafter, method: str, tree_budget: int) -> list[list[int]]:
        """For each prompt, the tokens that each pass of the target gains."""
        with evaluating(drafter):
            return self._gather([recording.rounds(drafter, method, tree_budget) for recording in self.recordings])

    def served_rounds(self, drafter: Drafter) -> list[list[int]]:
        """The same, as vLLM and SGLang will run the drafter."""
        with evaluating(drafter):
            return self._gather(served_rounds(drafter, self.recordings))

    def loss(self, drafter: Drafter) -> float:
        with evaluating(drafter):
            return round(mean(self._gather([recording.loss(drafter) for recording in self.recordings])), 4)

    def answer_lengths(self) -> list[int]:
        return self._gather([len(recording.answer) for recording in self.recordings])

    def _gather(self, mine: list[Any]) -> list[Any]:
        """All ranks' results, in the order of the prompts."""
        shares = self.ranks.gather(mine)
        count = sum(map(len, shares))
        return [shares[i % len(shares)][i // len(shares)] for i in range(count)]
