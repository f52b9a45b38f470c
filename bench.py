"""Tau and speed on the same prompts, beside transformers' `generate`, its prompt lookup and z-lab's `dflash`.

python bench.py                                            # the drafter in out/, on built-in prompts
python bench.py --data=prompts.jsonl --tree_budget=[8,16,32]
python bench.py --drafter=z-lab/Qwen3.6-27B-DFlash,out --target=Qwen/Qwen3.6-27B     # one against another
python bench.py --llama_cpp=../llama.cpp                   # beside a build of llama.cpp too
python bench.py --timed=False --data=chat.jsonl,maths.jsonl --prompts=100            # tau alone, which is quick
python bench.py --turns=5 --system="$(cat manual.txt)"     # also a conversation: each turn's time to its first token

Decoders take turns prompt by prompt, after a warm-up. Times include the prompt's pass.
"""

import json
import platform
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

import configurator
from checkpoint.locate import default_drafter
from common.messages import Refusal, refusing
from configurator import Settings
from data.render import encode_prompt
from ddtree import check_budget, generate
from evaluation.peers import F16, check_build, llama_cpp_timers, peers
from evaluation.prompts import draw_prompts
from evaluation.replay import Recording, write_answers
from evaluation.scores import score_tables, table, tau
from model import Drafter, load_models
from target import Target, stream_text
from target.sampling import check_sampling, read_prompt

# the models
drafter: str | None = None  # folders or hub names, with commas between; by default the one in out_dir
target: str | None = None  # by default the one that the first drafter was trained for
out_dir = "out"  # where train.py left its drafter, and where bench.json goes
device = "auto"  # auto, cpu, cuda or mps
dtype = "auto"  # auto, float32, bfloat16 or float16
compile = False  # run each round as a few CUDA graphs
# the prompts
data: str | None = None  # files of prompts or conversations, with commas between; by default a few built-in prompts
prompts = 20  # how many to draw from each file
categories: str | None = None  # of the rows that name a category, keep these alone; with commas between
system: str | None = None  # the system prompt of the conversation that `turns` measures
turns = 1  # above 1, also ask that many of the prompts as one conversation
thinking = False  # let a reasoning model think first
seed = 0  # for the draw, and for sampling
# the runs
max_new_tokens = 128  # the longest answer
temperature = 0.0  # 0 is greedy
top_k = 0  # sample among this many best tokens; 0 for all
top_p = 1.0  # and among the best that make up this much probability
min_p: float | None = None  # and among those that have this share of the best one's probability
stop_strings: str | list[str] | None = None  # end an answer with the token that completes one of these
tree_budget: int | str | list[int | str] = [7, 16, 32, "auto"]  # the budgets to time
tau_budget = 16  # the budget at which methods and drafters are compared
timed = True  # decode and time; tau alone needs only one answer a prompt
baselines = True  # time the peers too
llama_cpp: str | None = None  # a built checkout of llama.cpp, to time that as well

METHODS = ("chain", "ddtree", "conditioned", "lookup", "all")


class Prompt(NamedTuple):
    ids: list[int]
    groups: list[str]  # the rows of the table that it counts in


class Contender(NamedTuple):
    method: str
    decode: Callable[[list[int], int], Iterable[list[int]]]  # a prompt and a seed -> rounds
    ours: bool = True  # a peer gives its answer whole, and samples with dice of its own
    drafter: str | None = None
    budget: int | str | None = None


def sampling() -> dict[str, Any]:
    return dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, stop_strings=stop_strings)


def contenders(target: Target, drafters: dict[str, Drafter], budgets: list) -> list[Contender]:
    def ours(drafter: Drafter | None, method: str, budget: Any, ids: list[int], key: int) -> Iterable[list[int]]:
        return generate(target, drafter, ids, max_new_tokens, tree_budget=budget, method=method, seed=key, **sampling())

    def as_one_round(peer: Callable, ids: list[int], _: int) -> Iterable[list[int]]:
        yield peer(ids)

    theirs = peers(target, next(iter(drafters)), max_new_tokens, **sampling()) if baselines else {}
    found = [Contender(name, partial(as_one_round, peer), False) for name, peer in theirs.items()]
    found.append(Contender("plain", partial(ours, None, "plain", 0)))
    found.append(Contender("lookup", partial(ours, None, "lookup", budgets[-1]), budget=budgets[-1]))
    for name, drafter in drafters.items():
        found.append(Contender("chain", partial(ours, drafter, "chain", 0), drafter=name))
        found.append(Contender("ddtree", partial(ours, drafter, "ddtree", budgets[0]), True, name, budgets[0]))
        found += [Contender("tree", partial(ours, drafter, "all", budget), True, name, budget) for budget in budgets]
    return found


def time_contenders(target: Target, field: list[Contender], asked: list[Prompt], timers: dict) -> tuple[list, list]:
    """A row of results for each, and the plain answers. `timers` are other programs, which time themselves."""
    seconds, rounds, reported = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, prompt in enumerate(tqdm([asked[0], *asked], "timing", leave=False), start=-1):
        for contender in field:
            target.prefill(prompt.ids[-1:])  # or it would skip the prompt, which the last contender has just run
            lazy, start = contender.decode(prompt.ids, seed + index), time.perf_counter()  # compiled, and not yet run
            answer = list(lazy if index >= 0 else islice(lazy, 8))  # the first turn is the warm-up
            if index >= 0:
                seconds[contender].append(time.perf_counter() - start)
                rounds[contender].append(answer)
        for name, timer in timers.items() if index >= 0 else ():
            reported[name].append(timer(prompt.ids, sum(map(len, answer))))

    texts: dict[Contender, list] = {each: [sum(answer, []) for answer in rounds[each]] for each in field}
    speeds = {each: sum(map(len, texts[each])) / sum(seconds[each]) for each in field}
    theirs, plain = field[0], next(each for each in field if each.ours)  # transformers' generate, and ours
    truth = texts[plain if temperature else theirs]
    others = {name: sum(n for n, _ in runs) / sum(spent for _, spent in runs) for name, runs in reported.items()}
    yardsticks = {"generate": baselines and speeds[theirs], "plain": speeds[plain], F16: others.get(F16)}

    def ratios(speed: float) -> dict[str, float]:
        return {f"x {name}": speed / yardstick for name, yardstick in yardsticks.items() if yardstick}

    results = []
    for each in field:
        row: dict[str, Any] = {"method": each.method, "drafter": each.drafter, "budget": each.budget}
        gains = [[len(tokens) for tokens in answer] for answer in rounds[each]]
        row |= {"tau": tau(gains) if each.ours else None, "tokens/s": speeds[each]} | ratios(speeds[each])
        if each.ours or not temperature:
            row["same text"] = compare(target, asked, texts[each], truth)
        results.append(row)
    for name, speed in others.items():
        results.append({"method": name, "drafter": None, "budget": None, "tokens/s": speed} | ratios(speed))
    return results, texts[plain]


def time_turns(target: Target, contender: Contender, questions: Iterable[str]) -> list[dict[str, Any]]:
    """One conversation, in which a turn pays only for its new tokens."""
    messages, results = [] if system is None else [{"role": "system", "content": system}], []
    list(contender.decode(target.tokenizer.encode("A warm-up"), seed))
    for turn, question in enumerate(questions, start=1):
        messages.append({"role": "user", "content": question})
        ids = encode_prompt(target.tokenizer, messages, thinking=thinking)
        rounds, start = iter(contender.decode(ids, seed)), time.perf_counter()
        first, wait = next(rounds), time.perf_counter() - start
        messages.append({"role": "assistant", "content": "".join(stream_text(target, [first, *rounds]))})
        results.append({"turn": turn, "prompt tokens": len(ids), "first token, ms": 1000 * wait})
    return results


def compare(target: Target, asked: list[Prompt], texts: list[list[int]], truth: list[list[int]]) -> str:
    """How many texts are the target's. Rounding can flip a near-tie, so for the others, how near the tie was."""
    gaps = []
    for prompt, text, true in zip(asked, texts, truth, strict=True):
        if text != true:
            at = next((i for i, pair in enumerate(zip(text, true, strict=False)) if pair[0] != pair[1]), None)
            logits = target.prefill(prompt.ids + true[:at])[0][0]
            gaps.append(float("inf") if at is None else abs(float(logits[true[at]] - logits[text[at]])))
    same = f"{len(texts) - len(gaps)}/{len(texts)}"
    return f"{same}, logit gap up to {max(gaps):.2g}" if gaps else same


def replay(drafter: Drafter, asked: list[Prompt], answers: list[list[int]]) -> dict[str, list[list[int]]]:
    """Each method's rounds on each answer, and the top-8 streaks, which are scored like rounds."""
    gains = defaultdict(list)
    for index, (prompt, answer) in enumerate(zip(tqdm(asked, "replaying", leave=False), answers, strict=True)):
        recording = Recording(drafter, prompt.ids, answer, max_new_tokens)
        for method in METHODS:
            gains[method].append(recording.rounds(drafter, method, tau_budget, temperature, seed + index))
        gains["top-8 streak"].append(recording.streaks(drafter) or [1])
    return gains


def main(settings: Settings) -> None:
    budgets = tree_budget if isinstance(tree_budget, list) else [tree_budget]
    check_sampling(max_new_tokens, temperature, top_k, top_p, min_p)
    for name, budget in [("tau_budget", tau_budget), *(("tree_budget", each) for each in budgets)]:
        check_budget(budget, name)
    if min(prompts, max_new_tokens, turns, len(budgets)) < 1:
        raise Refusal("there is nothing to measure: give prompts, max_new_tokens and turns above 0, and a tree_budget")
    if llama_cpp:
        check_build(llama_cpp)
    conversations = draw_prompts(data, prompts, categories, seed)
    folders = (settings.drafter or default_drafter(out_dir)).split(",")
    target, loaded = load_models(folders, settings.target, device, dtype, compile)
    target.load_weights()
    drafters, asked = dict(zip(folders, loaded, strict=True)), []
    for question, groups in conversations:
        asked.append(Prompt(read_prompt(target, question.encode(target.tokenizer, thinking)), groups))
    with refusing("give an out_dir that you can write to"):
        Path(out_dir).mkdir(parents=True, exist_ok=True)

    results: dict[str, Any] = {}
    field = contenders(target, drafters, budgets) if timed or turns > 1 else []
    if timed:
        with TemporaryDirectory(dir=out_dir) as scratch:
            timers = llama_cpp_timers(llama_cpp, loaded[0], Path(scratch), temperature) if llama_cpp else {}
            results["speed"], answers = time_contenders(target, field, asked, timers)
    else:
        answers = write_answers(target, [prompt.ids for prompt in asked], max_new_tokens, seed=seed, **sampling())
    if turns > 1:
        said = [turn for row, _ in conversations for turn in row.messages if turn["role"] == "user"]
        results["turns"] = time_turns(target, field[-1], (turn["content"] for turn in islice(cycle(said), turns)))
    gains = {name: replay(drafter, asked, answers) for name, drafter in drafters.items()}
    results |= score_tables(gains, [prompt.groups for prompt in asked], answers)

    chip = torch.cuda.get_device_name(target.device) if target.device.type == "cuda" else platform.machine()
    machine = f"{target.name}, {target.dtype}, {target.device.type} ({chip}), {torch.get_num_threads()} threads"
    stored = results | {"machine": machine, "settings": settings.stored()}
    Path(out_dir, "bench.json").write_text(json.dumps(stored, indent=1), encoding="utf-8")
    titles = {
        "speed": f"Speed: {machine}",
        "turns": "A conversation",
        "tau": f"Tau at {tau_budget} nodes",
        "difference": f"Tau minus that of {folders[0]}, with its 95% interval",
        "depth": "Share of rounds that accept a node at each depth",
    }
    for section, rows in results.items():
        shown = [{key: value for key, value in row.items() if key != "drafter" or len(folders) > 1} for row in rows]
        print(f"{titles[section]}\n\n{table(shown)}")


if __name__ == "__main__":
    configurator.run(main, globals())
