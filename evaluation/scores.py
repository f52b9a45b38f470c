"""Statistics over the rounds of many answers. `Rounds` holds the tokens gained in each pass of one answer."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

Rounds = Sequence[int]


def tau(answers: Sequence[Rounds]) -> float:
    """Tokens a target pass. The pass over the prompt counts, and gains one."""
    return sum(map(sum, answers)) / sum(map(len, answers))


def acceptance_by_depth(answers: Sequence[Rounds]) -> list[float]:
    """For depth 1, 2, ...: the share of trees in which a node that deep was accepted."""
    depths = np.array([gained - 1 for rounds in answers for gained in rounds[1:]])
    return [float((depths >= depth).mean()) for depth in range(1, depths.max(initial=0) + 1)]


def tau_interval(answers: Sequence[Rounds]) -> tuple[float, float]:
    return _interval(_resampled(answers))


def paired_difference(first: Sequence[Rounds], second: Sequence[Rounds]) -> tuple[float, float, float]:
    """The second's tau minus the first's on the same prompts, and its interval."""
    return tau(second) - tau(first), *_interval(_resampled(second) - _resampled(first))


def _resampled(answers: Sequence[Rounds]) -> np.ndarray:
    """Tau on many draws of the prompts, which are the same draws each time."""
    draws = np.random.default_rng(0).integers(len(answers), size=(2000, len(answers)))
    tokens, passes = np.array([(sum(rounds), len(rounds)) for rounds in answers]).T
    return tokens[draws].sum(1) / passes[draws].sum(1)


def _interval(values: np.ndarray) -> tuple[float, float]:
    """The middle 95%."""
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def loops(answer: Sequence[int]) -> bool:
    """Whether over a third of an answer's runs of 8 tokens repeat an earlier one. Such answers flatter lookup."""
    runs = [tuple(answer[i : i + 8]) for i in range(len(answer) - 7)]
    return len(set(runs)) < 2 / 3 * len(runs)


def score_tables(gains: dict[str, dict], tags: list[list[str]], answers: list[list[int]]) -> dict[str, list[dict]]:
    """bench.py's tables, from each drafter's rounds by method, and the groups that each prompt counts in."""
    groups = {name: [i for i, its in enumerate(tags) if name in its] for names in tags for name in names}
    groups = dict(sorted(groups.items())) | {"all prompts": list(range(len(tags)))}
    results = defaultdict(list)
    first = next(iter(gains))
    for name, by_method in gains.items():
        for group, members in groups.items():
            row = {"drafter": name, "prompts": group, "n": len(members)}
            chosen = {method: [each[i] for i in members] for method, each in by_method.items()}
            sound = [by_method["all"][i] for i in members if not loops(answers[i])]
            unlooped = {"n, no loops": len(sound), "all, no loops": tau(sound) if sound else None}
            results["tau"].append(row | {method: tau(each) for method, each in chosen.items()} | unlooped)
            if name != first:
                for method in ("chain", "conditioned", "all"):
                    change = paired_difference([gains[first][method][i] for i in members], chosen[method])
                    row[method] = "{:+.2f} [{:+.2f}, {:+.2f}]".format(*change)
                results["difference"].append(row)
        for method in [*by_method][:-1]:  # the last is the top-8 streak
            shares = {str(depth): share for depth, share in enumerate(acceptance_by_depth(by_method[method]), start=1)}
            results["depth"].append({"drafter": name, "method": method} | dict(list(shares.items())[:16]))
    return results


def table(rows: Sequence[dict[str, Any]]) -> str:
    """In Markdown, lined up."""

    def cell(value: Any) -> str:
        return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
