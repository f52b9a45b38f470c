"""Statistics over the rounds of many answers. `Rounds` holds the tokens gained in each pass of one answer."""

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


def paired_difference(first: Sequence[Rounds], second: Sequence[Rounds]) -> tuple[float, float, float]:
    """The second's tau minus the first's on the same prompts, and its 95% interval, by resampling the prompts."""
    draws = np.random.default_rng(0).integers(len(first), size=(2000, len(first)))
    taus = []
    for answers in (first, second):
        tokens, passes = np.array([(sum(rounds), len(rounds)) for rounds in answers]).T
        taus.append(tokens[draws].sum(1) / passes[draws].sum(1))
    low, high = np.percentile(taus[1] - taus[0], [2.5, 97.5])
    return tau(second) - tau(first), float(low), float(high)


def loops(answer: Sequence[int]) -> bool:
    """Whether over a third of an answer's runs of 8 tokens repeat an earlier one. Such answers flatter lookup."""
    runs = [tuple(answer[i : i + 8]) for i in range(len(answer) - 7)]
    return len(set(runs)) < 2 / 3 * len(runs)


def table(rows: Sequence[dict[str, Any]]) -> str:
    """In Markdown, lined up."""

    def cell(value: Any) -> str:
        return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
