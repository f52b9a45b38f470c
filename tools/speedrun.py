"""The speedrun: how good a drafter can a recipe make in a fixed time, the writing of its data included?

python -m tools.speedrun config/cpu.py --minutes=3.6 --conversations=64

This takes train.py's settings. Training gets the time that loading and writing leave. The score is the drafter's tau
without lookup, at 16 nodes, on the target's greedy answers of up to 128 tokens. The clock stops before the scoring.
"""

import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import configurator
from common.messages import Refusal
from configurator import Settings
from data import read_conversations
from evaluation.prompts import questions_of
from evaluation.scores import table, tau, tau_interval
from model import Drafter
from train import train
from training.evaluate import Evaluator
from training.prepare import prepare_data
from training.ranks import Ranks
from training.settings import check_settings
from training.setup import check_inputs, keep_states, load_target

minutes = 5.0  # from loading the target to the last step
prompts = str(Path(__file__).with_name("tuning.jsonl"))  # to score on; these are model-written, and for tuning
save: str | None = None  # a folder for the drafter

NODES = 16  # in the tree that is scored
TOKENS = 128  # in the longest answer


def score(drafter: Drafter, conversations: list[dict], ranks: Ranks) -> list[dict]:
    """The table's rows: one for each category of prompt, and one for all."""
    asked = defaultdict(list)
    for conversation in conversations:
        for question in questions_of(conversation):
            asked[conversation.get("category", "other")].append(question.encode(drafter.target.tokenizer))
    rounds = {
        name: Evaluator(drafter, ids, ranks, TOKENS).rounds(drafter, "conditioned", NODES)
        for name, ids in asked.items()
    }
    rounds["score"] = sum(rounds.values(), [])
    return [
        {"prompts": name, "n": len(each), "tau": tau(each), "95%": "[{:.2f}, {:.2f}]".format(*tau_interval(each))}
        for name, each in rounds.items()
    ]


def main(settings: Settings) -> None:
    start = time.perf_counter()
    conversations = list(read_conversations(prompts))
    check_settings(settings)
    if settings.init_from != "scratch":
        raise Refusal("a speedrun starts from nothing: leave out init_from")
    check_inputs(settings, None)
    with Ranks(settings.device) as ranks, TemporaryDirectory() as folder:  # so that no data is there already
        if ranks.size > 1:
            raise Refusal("the speedrun takes one process: run it with python, not torchrun")
        target = load_target(settings, ranks.device)
        settings = settings.but(out_dir=folder, eval_interval=2**40, eval_data=None, eval_prompts=1, eval_tokens=2)
        keep_states(target, settings, ranks)
        corpus = prepare_data(target, settings, ranks, Path(folder))
        writing = (time.perf_counter() - start) / 60
        if not writing < minutes:
            raise Refusal(f"the data took {writing:.1f} minutes of {minutes}: raise minutes, or lower conversations")
        timed = settings.but(max_minutes=minutes - writing, max_iters=None, export="last")
        progress = train(target, corpus, timed, ranks).progress
        drafter = Drafter.from_pretrained(folder, target)
        if save:
            drafter.save_pretrained(save)
        print(f"{writing:.1f} minutes for the data, and {progress.seconds / 60:.1f} for {progress.step:,} steps\n")
        print(table(score(drafter, conversations, ranks)))


if __name__ == "__main__":
    configurator.run(main, globals(), also="train.py")
