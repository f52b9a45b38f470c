"""The tables of bench.json, as lists of rows that hold names and numbers.

A number under "key" has its 95% interval under "key interval", unless its group has only one prompt.
"""

from collections import defaultdict
from dataclasses import asdict
from statistics import mean
from typing import Any, TypeVar

from ddtree import needs_drafter
from evaluation.peers import F16, Q8_0
from evaluation.scores import Work, acceptance_by_depth, loops, paired_difference, paired_ratio, rate, tau, tau_interval
from evaluation.timing import Contender, Timing

Row = dict[str, Any]
ByMethod = dict[str, list[list[int]]]  # for each method, each prompt's rounds
Replays = dict[int, ByMethod]  # one drafter's, by budget
Key = TypeVar("Key")
Result = TypeVar("Result")

ALL_PROMPTS = "all prompts"
SERVED = "vLLM, SGLang"  # replayed beside the methods: the chain as those engines run it
BASELINES = ("plain", "lookup", "generate", F16, Q8_0)  # what speeds are divided by
MAX_DEPTH = 16  # in the table of acceptance by depth


def prompt_rows(prompts: list[list[int]], groups: list[list[str]], answers: list[list[int]]) -> list[Row]:
    """In the order that every list of rounds or of times has."""
    return [
        {"groups": its_groups, "prompt tokens": len(prompt), "answer tokens": len(answer), "loops": loops(answer)}
        for prompt, its_groups, answer in zip(prompts, groups, answers, strict=True)
    ]


def grouped(rows: list[Row], *keys: str) -> dict[tuple, list[Row]]:
    """The rows, by their values under these keys."""
    parts = defaultdict(list)
    for row in rows:
        parts[tuple(row[key] for key in keys)].append(row)
    return parts


def _members(groups: list[list[str]]) -> dict[str, list[int]]:
    """From each prompt's groups to each group's prompts."""
    members = defaultdict(list)
    for index, its_groups in enumerate(groups):
        for group in its_groups:
            members[group].append(index)
    return dict(sorted(members.items())) | {ALL_PROMPTS: list(range(len(groups)))}


def _on_prompts(results: dict[Key, list[Result]], indices: list[int]) -> dict[Key, list[Result]]:
    return {key: [by_prompt[index] for index in indices] for key, by_prompt in results.items()}


def _estimate(key: str, value: float, low: float, high: float, prompts: int) -> Row:
    return {key: value, f"{key} interval": [low, high] if prompts > 1 else None}


# ---------------------------------------------------------------------------------------------------------------------
# Speed


def speed_tables(timings: dict[Contender, list[Timing]], groups: list[list[str]]) -> dict[str, list[Row]]:
    """By file, and not by category. The table "speed" counts the prompt's pass, and "decoding" has it apart."""
    baselines = _fastest_baselines(timings)
    tables = defaultdict(list)
    for group, indices in _members([its_groups[:1] for its_groups in groups]).items():
        in_group = _on_prompts(timings, indices)
        whole = {contender: _whole_work(answers) for contender, answers in in_group.items()}
        decoding = {contender: _decoding_work(answers) for contender, answers in in_group.items()}
        for contender, answers in in_group.items():
            labels = {"prompts": group, "n": len(indices)} | _labels(contender)
            rounds = [answer.rounds for answer in answers if answer.rounds]
            its_tau = {"tau": tau(rounds) if rounds else None}
            prefill = {"prompt's pass, ms": 1000 * mean(answer.prefill_seconds for answer in answers)}
            tables["speed"].append(labels | its_tau | _speeds(contender, whole, baselines) | _exactness(answers))
            tables["decoding"].append(labels | prefill | _speeds(contender, decoding, baselines))

    for contender, answers in timings.items():
        stored = [{key: value for key, value in asdict(answer).items() if key != "text"} for answer in answers]
        tables["timings"].append(_labels(contender) | {"answers": stored})
    return tables


def _labels(contender: Contender) -> Row:
    return {"method": contender.method, "drafter": contender.drafter, "budget": contender.budget}


def _whole_work(answers: list[Timing]) -> Work:
    return [(answer.tokens, answer.prefill_seconds + answer.decoding_seconds) for answer in answers]


def _decoding_work(answers: list[Timing]) -> Work:
    return [(answer.tokens - answer.prefill_tokens, answer.decoding_seconds) for answer in answers]


def _fastest_baselines(timings: dict[Contender, list[Timing]]) -> list[Contender]:
    """Those that were timed. Lookup runs at several budgets, and the one to beat is its best on all the prompts."""
    baselines = []
    for name in BASELINES:
        contenders = [contender for contender in timings if contender.method == name]
        if contenders:
            baselines.append(max(contenders, key=lambda contender: rate(_whole_work(timings[contender]))))
    return baselines


def _speeds(contender: Contender, work: dict[Contender, Work], baselines: list[Contender]) -> Row:
    """Tokens a second, and its ratio to each baseline's on the prompts that took both of them some work."""
    if not any(map(_is_measured, work[contender])):
        return {"tokens/s": None}
    row: Row = {"tokens/s": rate(work[contender])}
    for baseline in baselines:
        pairs = zip(work[baseline], work[contender], strict=True)
        measured = [pair for pair in pairs if all(map(_is_measured, pair))]
        if measured:
            baseline_work, own_work = zip(*measured, strict=True)
            row |= _estimate(f"x {baseline.method}", *paired_ratio(baseline_work, own_work), len(measured))
    return row


def _is_measured(tokens_and_seconds: tuple[int, float]) -> bool:
    """An answer of one token has no decoding."""
    tokens, seconds = tokens_and_seconds
    return tokens > 0 and seconds > 0


def _exactness(answers: list[Timing]) -> Row:
    """How many texts are the reference's, and the widest of the ties that the others flipped."""
    if answers[0].same_text is None:
        return {}
    gaps = [answer.logit_gap for answer in answers if answer.logit_gap is not None]
    return {"same text": sum(bool(answer.same_text) for answer in answers), "logit gap": max(gaps, default=None)}


# ---------------------------------------------------------------------------------------------------------------------
# Tau


def tau_tables(replays: dict[str, Replays], groups: list[list[str]], answers: list[list[int]]) -> dict[str, list[Row]]:
    """From each drafter's replays. "difference" is from the first drafter, and "method difference" from one method."""
    members = _members(groups)
    looping = [loops(answer) for answer in answers]
    tables = defaultdict(list)
    for drafter, by_budget in replays.items():
        for budget, by_method in by_budget.items():
            labels = {"drafter": drafter, "budget": budget}
            for group, indices in members.items():
                in_group = _on_prompts(by_method, indices)
                row = labels | {"prompts": group, "n": len(indices)}
                unlooped = _on_prompts(by_method, [index for index in indices if not looping[index]])
                tables["tau"].append(row | _taus(in_group) | _tau_without_loops(unlooped))
                tables["method difference"] += [row | differences for differences in _method_differences(in_group)]
            for method, rounds in by_method.items():
                tables["depth"].append(labels | {"method": method} | _shares_by_depth(rounds))
                tables["rounds"].append(labels | {"method": method, "rounds": rounds})
    first, *others = replays
    for second in others:
        differences = _drafter_differences(replays[first], replays[second], members)
        tables["difference"] += [{"drafter": second, "minus": first} | row for row in differences]
    return tables


def _drafter_differences(first: Replays, second: Replays, members: dict[str, list[int]]) -> list[Row]:
    """The second drafter's tau minus the first's: a row for each budget and group, with a column for each method."""
    rows = []
    for budget in first:
        for group, indices in members.items():
            row: Row = {"budget": budget, "prompts": group, "n": len(indices)}
            of_first = _on_prompts(first[budget], indices)
            of_second = _on_prompts(second[budget], indices)
            for method in of_first:
                if method == SERVED or needs_drafter(method):
                    row |= _estimate(method, *paired_difference(of_first[method], of_second[method]), len(indices))
            rows.append(row)
    return rows


def _taus(by_method: ByMethod) -> Row:
    row: Row = {}
    for method, rounds in by_method.items():
        row |= _estimate(method, tau(rounds), *tau_interval(rounds), len(rounds))
    return row


def _tau_without_loops(unlooped: ByMethod) -> Row:
    """The default method's, on the answers that do not repeat themselves."""
    if "all" not in unlooped:
        return {}
    rounds = unlooped["all"]
    return {"n, no loops": len(rounds), "all, no loops": tau(rounds) if rounds else None}


def _method_differences(by_method: ByMethod) -> list[Row]:
    """Each method's tau minus the baseline's. That is lookup, or without it the first method that guesses at all."""
    guessing = [method for method in by_method if method != "plain"]
    baseline = "lookup" if "lookup" in guessing else guessing[0]
    rows = []
    for method in guessing:
        if method != baseline:
            difference = paired_difference(by_method[baseline], by_method[method])
            rows.append({"method": method} | _estimate(f"minus {baseline}", *difference, len(by_method[method])))
    return rows


def _shares_by_depth(rounds: list[list[int]]) -> Row:
    shares = acceptance_by_depth(rounds)[:MAX_DEPTH]
    return {str(depth): share for depth, share in enumerate(shares, start=1)}
