"""Tau and speed on the same prompts, beside transformers' `generate`, its prompt lookup and z-lab's `dflash`.

python bench.py                                            # the drafter in out/, on built-in prompts
python bench.py --data=prompts.jsonl --tree_budget=[8,16,32] --methods=plain,lookup,all
python bench.py --drafter=z-lab/Qwen3.6-27B-DFlash,out --target=Qwen/Qwen3.6-27B     # one against another
python bench.py --llama_cpp=../llama.cpp                   # beside a build of llama.cpp too
python bench.py --timed=False --data=chat.jsonl,maths.jsonl --tau_budget=[4,16,64]   # tau alone, which is quick
python bench.py --turns=5 --system="$(cat manual.txt)"     # also a conversation: each turn's time to its first token

First every decoder answers every prompt against the clock. Then each method of ddtree.py's table is replayed along
those answers, for tau. Two tables are printed, speed and tau. bench.json has the rest, down to each prompt's rounds.
If a drafter does badly, a few lines then say where, and what differs from its training.
"""

import json
from collections import defaultdict
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tqdm import tqdm

import configurator
from checkpoint.drafter import load_models
from checkpoint.folder import mark, refuse_to_replace
from checkpoint.locate import default_drafter
from common.files import write_private
from common.messages import Refusal, escape_controls, say
from configurator import Settings
from data.render import encode_prompt, parse_answer
from ddtree import METHODS, NO_BUDGET, check_budget, generate, needs_drafter
from evaluation.acceptance import TextAlone, Trial, beside_lookup, explain_low_tau, own_tree
from evaluation.peers import check_build, llama_cpp_contenders, python_contenders
from evaluation.prompts import Question, draw_prompts
from evaluation.replay import Recording, as_served, write_answers
from evaluation.report import describe_code, describe_machine, print_results
from evaluation.settings import check_template_takes, unused_cutoffs
from evaluation.tables import SERVED, Replays, prompt_rows, speed_tables, tau_tables
from evaluation.timing import Contender, Timing, compare_texts, time_rounds, warm_up
from model import Drafter
from target import Target
from target.sampling import check_sampling, read_prompt

# the models
drafter: str | None = None  # folders or hub names, with commas between; by default the one in out_dir
target: str | None = None  # by default the one that the first drafter was trained for
out_dir = "out"  # where train.py left its drafter, and where bench.json goes
device = "auto"  # auto, cpu, cuda or mps
dtype = "auto"  # auto, float32, bfloat16 or float16
kernel = True  # on a CPU, run the products and the tree pass in C (fast/kernel.c); False leaves them to PyTorch
graphs = True  # on CUDA, replay each round as CUDA graphs; turn this off to step through a layer
compile = False  # also compile one layer of each kind, once for each size of tree
# the prompts
data: str | None = None  # files of prompts or conversations, with commas between; by default 30 built-in prompts
fields: str | None = None  # which fields of a row hold the prompt and the answer, such as problem,solution
prompts = 20  # the most to draw from each file, or from the built-in ones
categories: str | None = None  # of the rows that name a category, keep these alone; with commas between
system: str | None = None  # the system prompt of the conversation that `turns` measures
turns = 1  # above 1, also ask that many of the prompts as one conversation
thinking = False  # let a reasoning model think first; unless this is given, a row may say so for itself
seed = 0  # for the draw, and for sampling
# the answers
max_new_tokens = 128  # the longest answer
temperature = 0.0  # 0 is greedy
top_k: int | None = None  # sample among this many best tokens; 0 for all. These three default to the checkpoint's
top_p: float | None = None  # and among the best that make up this much probability
min_p: float | None = None  # and among those that have this share of the best one's probability
stop_strings: str | list[str] | None = None  # end an answer with the token that completes one of these
# what to measure
methods: str | None = None  # those to time and replay, such as plain,lookup,all; by default all of ddtree.METHODS
tree_budget: int | str | list[int | str] = [7, 16, 32, "auto"]  # the budgets to time
tau_budget: int | list[int] = 16  # the budgets to replay, at which methods and drafters are compared
timed = True  # decode and time; tau alone needs only one answer a prompt
baselines = True  # time the peers too
llama_cpp: str | None = None  # a built checkout of llama.cpp, to time that as well


def as_list(value: Any) -> list:
    """A setting that takes one value or several, without repeats."""
    return list(dict.fromkeys(value)) if isinstance(value, list) else [value]


def sampling() -> dict[str, Any]:
    return dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, stop_strings=stop_strings)


def chosen_methods() -> list[str]:
    """In the table's order."""
    names = [name.strip() for name in methods.split(",")] if methods else list(METHODS)
    for name in names:
        needs_drafter(name)  # refuses an unknown name
    return [name for name in METHODS if name in names]


def check_settings() -> None:
    check_sampling(max_new_tokens, temperature, top_k, top_p, min_p)
    chosen_methods()  # refuses an unknown one before any model is loaded
    for budget in as_list(tree_budget):
        check_budget(budget, "tree_budget")
    for budget in as_list(tau_budget):
        check_budget(budget, "tau_budget")
    if min(prompts, max_new_tokens, turns) < 1:
        raise Refusal("there is nothing to measure: give prompts, max_new_tokens and turns above 0")
    if not as_list(tree_budget) or not as_list(tau_budget):
        raise Refusal("there is nothing to measure: give at least one tree_budget and one tau_budget")
    if llama_cpp:
        check_build(llama_cpp)


def unused_settings(settings: Settings) -> dict[str, str]:
    """The settings that others switch off, each with the reason."""
    unused = unused_cutoffs(settings)
    if data is None:
        unused |= dict.fromkeys(("fields", "categories"), "data is not given")
    if turns == 1:
        unused["system"] = "turns is 1"
    if not timed:
        unused["llama_cpp"] = "timed is False"
    if not timed and baselines:
        unused["baselines"] = "timed is False"
    if not timed and turns == 1:
        unused["tree_budget"] = "timed is False, and replays take tau_budget"
    if not timed and turns == 1 and compile:
        unused["compile"] = "timed is False, and it changes only the speed"
    if set(chosen_methods()) <= NO_BUDGET:
        unused |= dict.fromkeys(("tree_budget", "tau_budget"), "none of the methods takes a budget")
    return unused


# ---------------------------------------------------------------------------------------------------------------------
# Speed


def time_answer(target: Target, drafter: Drafter | None, ids: list[int], limit: int, **options: Any) -> Timing:
    if target.graphs:  # so that no CUDA graph is recorded against the clock
        from fast.rehearsal import rehearse

        rehearse(target, drafter, ids, limit, **options, **sampling())
    return time_rounds(generate(target, drafter, ids, limit, **options, **sampling()))


def our_contenders(target: Target, drafters: dict[str, Drafter]) -> list[Contender]:
    """Each method, with each drafter if it needs one, and at each budget if it takes one."""

    def run(drafter: Drafter | None, method: str, budget: int | str, ids: list[int], limit: int, seed: int) -> Timing:
        target.prefill(ids[-1:])  # or the target would reuse the prompt's pass of the last contender
        return time_answer(target, drafter, ids, limit, method=method, tree_budget=budget, seed=seed)

    contenders = []
    for method in chosen_methods():
        its_drafters: dict = drafters if needs_drafter(method) else {None: None}
        for name, drafter in its_drafters.items():
            budgets = [None] if method in NO_BUDGET else as_list(tree_budget)
            for budget in budgets:
                its_run = partial(run, drafter, method, 0 if budget is None else budget)
                contenders.append(Contender(method, its_run, name, budget))
    return contenders


def measure_speed(
    target: Target, drafters: dict[str, Drafter], prompt_ids: list[list[int]], groups: list[list[str]]
) -> tuple[dict[str, list], list[list[int]]]:
    """The speed tables, and the answers. Decoders alternate prompt by prompt, so a busy spell slows them all alike."""
    ours = our_contenders(target, drafters)
    first_folder = next(iter(drafters))
    peers = python_contenders(target, first_folder, **sampling()) if baselines else []
    timings: dict[Contender, list[Timing]] = defaultdict(list)

    with TemporaryDirectory(dir=out_dir) as scratch:
        programs = []
        if llama_cpp:
            chain_drafter = drafters[first_folder] if "chain" in chosen_methods() else None
            programs = llama_cpp_contenders(llama_cpp, target, chain_drafter, Path(scratch), sampling())
        warm_up(peers + ours, prompt_ids, max_new_tokens)
        for index, ids in enumerate(tqdm(prompt_ids, "timing", leave=False)):
            for contender in peers + ours:
                timings[contender].append(contender.run(ids, max_new_tokens, seed + index))
            answer_length = timings[ours[0]][index].tokens
            for contender in programs:  # llama-bench writes random tokens, so it is told how many
                timings[contender].append(contender.run(ids, answer_length, seed + index))

    comparable = ours if temperature else peers + ours  # a peer samples with an rng of its own
    compare_texts(target, prompt_ids, {contender: timings[contender] for contender in comparable})
    return speed_tables(timings, groups), [timing.text for timing in timings[ours[0]]]


def measure_turns(target: Target, drafter: Drafter, questions: list[Question]) -> list[dict[str, Any]]:
    """One conversation, in which a turn pays only for its new tokens."""
    method = "all" if "all" in chosen_methods() else chosen_methods()[-1]
    budget = as_list(tree_budget)[-1]
    answer = partial(time_answer, target, drafter, limit=max_new_tokens, method=method, tree_budget=budget, seed=seed)
    answer(target.tokenizer.encode("A warm-up"))
    user_texts = [text for question in questions for text in question.user_texts()]
    messages = [] if system is None else [{"role": "system", "content": system}]
    rows = []
    for turn, text in enumerate(islice(cycle(user_texts), turns), start=1):
        messages.append({"role": "user", "content": text})
        ids = encode_prompt(target.tokenizer, messages, thinking=thinking, max_length=target.max_length)
        timing = answer(ids)
        messages.append(parse_answer(target.tokenizer, ids, timing.text, target.stop_ids))
        rows.append({"turn": turn, "prompt tokens": len(ids), "first token, ms": 1000 * timing.prefill_seconds})
    return rows


# ---------------------------------------------------------------------------------------------------------------------
# Tau


def replay(drafter: Drafter, prompt_ids: list[list[int]], answers: list[list[int]]) -> tuple[Replays, list[list[int]]]:
    """The rounds that each method would take to write each answer, at each budget. And those of `own_tree`."""
    budgets = as_list(tau_budget)
    served = as_served(drafter)
    replays: Replays = {budget: defaultdict(list) for budget in budgets}
    own_method, own_budget = own_tree(drafter)
    own_rounds = []
    for index, ids in enumerate(tqdm(prompt_ids, "replaying", leave=False)):
        recording = Recording(drafter, ids, answers[index], max_new_tokens)
        for method in chosen_methods():
            for budget in budgets:
                if budget == budgets[0] or method not in NO_BUDGET:  # else the rounds stand
                    rounds = recording.rounds(drafter, method, budget, temperature, seed + index)
                replays[budget][method].append(rounds)

        served_rounds = recording.rounds(served, "chain", tree_budget=0)
        for budget in budgets:
            replays[budget][SERVED].append(served_rounds)
        if own_method in chosen_methods() and own_budget in budgets:
            own_rounds.append(replays[own_budget][own_method][index])
        else:
            own_rounds.append(recording.rounds(drafter, own_method, own_budget, temperature, seed + index))
    return replays, own_rounds


def remarks_on(drafter: Drafter, replays: Replays, trials: list[Trial]) -> list[str]:
    """Where the drafter adds nothing to lookup, and why its tau may be low."""
    remarks = []
    if "all" in chosen_methods():
        budget = max(replays)
        alone = []
        for index, trial in enumerate(trials):
            text = TextAlone(trial.prompt, trial.answer, max_new_tokens)
            alone.append(text.rounds(drafter, "lookup", budget, temperature, seed + index))
        remarks += beside_lookup([trial.group for trial in trials], replays[budget]["all"], alone)
    if any(map(needs_drafter, chosen_methods())):
        remarks += explain_low_tau(drafter, trials, temperature)
    return remarks


def main(settings: Settings) -> None:
    check_settings()
    settings.refuse_unused(unused_settings(settings))
    refuse_to_replace(Path(out_dir), "bench.json")
    results = describe_code()  # now, as the checkout may be edited during the run

    # The prompts, and the models
    drawn = draw_prompts(data, prompts, categories, seed, fields)
    questions = [question for question, _ in drawn]
    groups = [its_groups for _, its_groups in drawn]
    folders = (settings.drafter or default_drafter(out_dir)).split(",")
    target, loaded = load_models(folders, settings.target, device, dtype, compile, graphs, kernel)
    drafters = dict(zip(folders, loaded, strict=True))
    check_template_takes(settings, target.tokenizer)
    prompt_ids = []
    for question in questions:
        thinks = thinking if settings.given("thinking") else question.conversation.get("thinking", thinking)
        prompt_ids.append(read_prompt(target, question.encode(target.tokenizer, thinks, target.max_length)))
    results |= {"machine": describe_machine(target), "settings": settings.stored()}
    mark(Path(out_dir))

    # The answers, against the clock or not
    if timed:
        tables, answers = measure_speed(target, drafters, prompt_ids, groups)
        results |= tables
    else:
        answers = write_answers(target, prompt_ids, max_new_tokens, seed=seed, **sampling())
    if turns > 1:
        results["turns"] = measure_turns(target, loaded[-1], questions)

    # Tau, along those answers
    replays = {}
    own_rounds = {}
    for name, drafter in drafters.items():
        replays[name], own_rounds[name] = replay(drafter, prompt_ids, answers)
    results |= tau_tables(replays, groups, answers)
    results["prompts"] = prompt_rows(prompt_ids, groups, answers)

    write_private(Path(out_dir, "bench.json"), json.dumps(results, indent=1))
    print_results(results)

    # What is amiss, if anything. It quotes prompts, so it is not stored.
    files = [its_groups[0] for its_groups in groups]
    last_words = [question.last_words() for question in questions]
    for name, drafter in drafters.items():
        trials = list(map(Trial, files, last_words, prompt_ids, answers, own_rounds[name]))
        remarks = remarks_on(drafter, replays[name], trials)
        if remarks:
            say("\n  ".join([f"{escape_controls(name)}:", *remarks]))


if __name__ == "__main__":
    configurator.run(main, globals())
