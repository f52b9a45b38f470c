"""Why acceptance is low: what a drafter was trained on, beside what it is now asked to draft.

Training leaves a record in config.json, as "trained_on" under "nanodflash". It has no path and no text of a chat.

    template       a hash of the target's chat template
    thinking       the share of answers that begin with a thought
    prompt_tokens  the median length of a prompt
    answer_tokens  and of an answer
    temperatures   those that the target wrote the answers at; null if they came with the data
    tau            on greedy answers to held-out prompts, of the tree without lookup; null if it was not measured
    tree_budget    the nodes of that tree
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from statistics import mean, median_low
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase as Tokenizer

from common.messages import escape_controls
from data.loops import loop_start
from data.pack import Corpus, answer_spans
from data.render import decode
from data.template import split_thought, style_of
from evaluation.replay import Recording
from evaluation.scores import tau
from model import Drafter

USUAL_BUDGET = 16  # nodes, where neither a record nor a setting gives a number
LOOKUP_MARGIN = 1.1  # a smaller gain over lookup is a few lucky guesses, and does not pay for drafting
FEWEST_TOKENS = 16  # a shorter answer says nothing of a drafter
WELL_UNDER = 2 / 3  # of the held-out tau's gain over plain decoding
LOW_TAU = 1.5  # for a drafter with no record
DESCRIBED_DOCUMENTS = 256
OTHER_THINKING = 0.4  # a difference in the share of thinking that is worth naming
OTHER_LENGTH = 4  # and a factor in length
WORST_PROMPTS = 3
POSITIONS = (0, 16, 64, 256, 1024)  # where each stretch of an answer begins

Exchange = tuple[list[int], list[int]]  # the tokens of a prompt, and of its answer


class Trial(NamedTuple):
    """The drafter on one of bench.py's prompts."""

    group: str
    question: str  # the user's last words
    prompt: list[int]
    answer: list[int]
    rounds: list[int]  # of `own_tree`


# ---------------------------------------------------------------------------------------------------------------------
# The record


def training_record(
    tokenizer: Tokenizer, corpus: Corpus, temperature: float | list[float] | None, tree_budget: int
) -> dict[str, Any]:
    """For DrafterConfig.trained_on. An export adds the tau."""
    exchanges = []
    for row in corpus.trained_on(DESCRIBED_DOCUMENTS):
        ids = row.input_ids[0].tolist()
        exchanges += [(ids[:start], ids[start:end]) for start, end in answer_spans(row.loss_mask[0].tolist())]
    temperatures = None if temperature is None else np.unique(temperature).tolist()
    return describe(tokenizer, exchanges) | {"temperatures": temperatures, "tree_budget": tree_budget}


def describe(tokenizer: Tokenizer, exchanges: Sequence[Exchange]) -> dict[str, Any]:
    """What is read off the tokens, for training's answers and bench.py's alike."""
    return {
        "template": hashlib.sha256(str(tokenizer.chat_template).encode()).hexdigest()[:16],
        "thinking": round(mean(float(_thinks(tokenizer, *exchange)) for exchange in exchanges), 2),
        "prompt_tokens": median_low(len(prompt) for prompt, _ in exchanges),
        "answer_tokens": median_low(len(answer) for _, answer in exchanges),
    }


def _thinks(tokenizer: Tokenizer, prompt: list[int], answer: list[int]) -> bool:
    message = {"role": "assistant", "content": decode(tokenizer, answer)}
    message = split_thought(style_of(tokenizer), message, decode(tokenizer, prompt[-16:]))
    return bool(message.get("reasoning_content", "").strip())


def own_tree(drafter: Drafter) -> tuple[str, int]:
    """The method and the budget that the held-out tau is of. With no selector, "conditioned" grows DDTree's tree."""
    method = "conditioned" if drafter.config.selector_rank else "ddtree"
    return method, (drafter.config.trained_on or {}).get("tree_budget", USUAL_BUDGET)


# ---------------------------------------------------------------------------------------------------------------------
# The drafter beside lookup


class TextAlone(Recording):
    """Enough to replay lookup, which reads no hidden states. So no model runs."""

    def __init__(self, prompt: list[int], answer: list[int], limit: int) -> None:
        self.prompt = prompt
        self.answer = answer
        self.limit = limit
        self.tapped = torch.empty(1, len(prompt) + len(answer), 0)


def adds_nothing(rounds: list[list[int]], lookup_rounds: list[list[int]]) -> bool:
    """Whether the default method's rounds on some answers are as good as lookup's alone, and no better."""
    is_enough_text = sum(map(sum, rounds)) >= FEWEST_TOKENS
    return is_enough_text and tau(rounds) < LOOKUP_MARGIN * tau(lookup_rounds)


def beside_lookup(groups: list[str], rounds: list[list[int]], lookup_rounds: list[list[int]]) -> list[str]:
    """A line for each group of prompts on which the drafter adds nothing to lookup."""
    lines = []
    for group in dict.fromkeys(groups):
        members = [index for index, each in enumerate(groups) if each == group]
        both = [rounds[index] for index in members]
        alone = [lookup_rounds[index] for index in members]
        if adds_nothing(both, alone):
            taus = f"tau is {tau(both):.2f} with it, and {tau(alone):.2f} without"
            lines.append(f"On {escape_controls(group)} the drafter adds nothing to lookup: {taus}.")
    return lines


# ---------------------------------------------------------------------------------------------------------------------
# A tau that is well under the held-out one


def explain_low_tau(drafter: Drafter, trials: list[Trial], temperature: float) -> list[str]:
    """Lines about the groups of prompts on which the drafter's own tau is low. None if there is no such group."""
    record = drafter.config.trained_on or {}
    held_out = record.get("tau")
    expected = 1 + WELL_UNDER * (held_out - 1) if held_out else LOW_TAU
    by_group = defaultdict(list)
    for trial in trials:
        by_group[trial.group].append(_up_to_first_repeat(drafter, trial))
    low_groups = [group for group, its_trials in by_group.items() if _is_under(its_trials, expected)]
    low = [trial for group in low_groups for trial in by_group[group]]
    if not low:
        return []

    _, budget = own_tree(drafter)
    verdict = f"well under its held-out {held_out:.2f}" if held_out else "which is low"
    lines = [f"On {', '.join(low_groups)} the drafter's own tau is {_tau(low):.2f}, {verdict}."]
    lines.append(f"That is at {budget} nodes, without lookup, and up to an answer's first repeat.")
    if record:
        now = describe(drafter.target.tokenizer, [(trial.prompt, trial.answer) for trial in low])
        nothing = (
            "Its template, thinking, temperature and lengths are as in training. The language or topic may not be."
        )
        lines += _differences(record, now, temperature) or [nothing]
    else:
        lines.append("It has no record of its training. Check the language, template, thinking and temperature.")
    lines.append(f"By position in the answer: {_by_position(low)}. The worst prompts:")
    for trial in sorted(low, key=lambda trial: tau([trial.rounds]))[:WORST_PROMPTS]:
        question = " ".join(trial.question.split())
        lines.append(f"  {tau([trial.rounds]):.2f}  {question:.100}")
    return [escape_controls(line) for line in lines]


def _up_to_first_repeat(drafter: Drafter, trial: Trial) -> Trial:
    """As training scores an answer that loops."""
    length = loop_start(drafter.target.tokenizer, trial.answer, drafter.target.stop_ids)
    rounds = [gained for start, gained in _with_starts(trial.rounds) if start < max(length, 1)]
    return trial._replace(rounds=rounds)


def _with_starts(rounds: list[int]) -> list[tuple[int, int]]:
    """Each round's position in the answer, and its gain."""
    return list(zip(accumulate(rounds, initial=0), rounds, strict=False))


def _tau(trials: list[Trial]) -> float:
    return tau([trial.rounds for trial in trials])


def _is_under(trials: list[Trial], expected: float) -> bool:
    is_enough_text = sum(len(trial.answer) for trial in trials) >= FEWEST_TOKENS
    return is_enough_text and _tau(trials) < expected


def _differences(then: dict[str, Any], now: dict[str, Any], temperature: float) -> list[str]:
    lines = []
    if then["template"] != now["template"]:
        lines.append("The target's chat template is not the one that it was trained with.")
    if abs(then["thinking"] - now["thinking"]) > OTHER_THINKING:
        lines.append(
            f"The target thinks in {now['thinking']:.0%} of answers, against {then['thinking']:.0%} in training."
        )
    if then["temperatures"] and temperature not in then["temperatures"]:
        trained_at = ", ".join(f"{value:g}" for value in then["temperatures"])
        lines.append(f"The temperature is {temperature:g}, against {trained_at} in training.")
    if temperature:
        lines.append("These answers are sampled, which lowers tau. The held-out ones were greedy.")
    for part in ("prompt", "answer"):
        trained = then[f"{part}_tokens"]
        measured = now[f"{part}_tokens"]
        if max(trained, measured) > OTHER_LENGTH * min(trained, measured):
            lines.append(f"A typical {part} has {measured:,} tokens, against {trained:,} in training.")
    return lines


def _by_position(trials: list[Trial]) -> str:
    """A round counts in the stretch where it begins. The prompt's pass, which drafts nothing, is left out."""
    gains = defaultdict(list)
    for trial in trials:
        for start, gained in _with_starts(trial.rounds)[1:]:
            stretch = max(position for position in POSITIONS if position <= start)
            gains[stretch].append(gained)
    return ", ".join(f"{mean(gains[stretch]):.2f} from token {stretch}" for stretch in sorted(gains))
