"""Statistics over many answers, and tables of them. Intervals are 95% bootstrap intervals over the prompts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from common.messages import escape_controls

Rounds = Sequence[int]  # the tokens gained in each pass of one answer
Work = Sequence[tuple[int, float]]  # for each prompt, the tokens written and what they cost: seconds, or target passes

RESAMPLES = 2000


def tau(answers: Sequence[Rounds]) -> float:
    """Tokens a target pass. The pass over the prompt counts, and gains one."""
    return rate(_work(answers))


def tau_interval(answers: Sequence[Rounds]) -> tuple[float, float]:
    return _middle_95(_resampled_rates(_work(answers)))


def paired_difference(first: Sequence[Rounds], second: Sequence[Rounds]) -> tuple[float, float, float]:
    """The second's tau minus the first's on the same prompts, and its interval."""
    low, high = _middle_95(_resampled_rates(_work(second)) - _resampled_rates(_work(first)))
    return tau(second) - tau(first), low, high


def rate(work: Work) -> float:
    """All the tokens over all their cost, so a long answer counts for more than a short one."""
    return sum(tokens for tokens, _ in work) / sum(cost for _, cost in work)


def paired_ratio(first: Work, second: Work) -> tuple[float, float, float]:
    """The second's rate over the first's on the same prompts, and its interval."""
    low, high = _middle_95(_resampled_rates(second) / _resampled_rates(first))
    return rate(second) / rate(first), low, high


def _work(answers: Sequence[Rounds]) -> Work:
    return [(sum(rounds), len(rounds)) for rounds in answers]


def _resampled_rates(work: Work) -> np.ndarray:
    """The rate on many draws of the prompts. Every call makes the same draws, which is what pairs two results."""
    draws = np.random.default_rng(0).integers(len(work), size=(RESAMPLES, len(work)))
    tokens, costs = np.array(work).T
    return tokens[draws].sum(1) / costs[draws].sum(1)


def _middle_95(values: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def acceptance_by_depth(answers: Sequence[Rounds]) -> list[float]:
    """For depth 1, 2, ...: the share of trees in which a node that deep was accepted."""
    depths = np.array([gained - 1 for rounds in answers for gained in rounds[1:]], dtype=int)  # pass 0 has no tree
    return [float((depths >= depth).mean()) for depth in range(1, depths.max(initial=0) + 1)]


def loops(answer: Sequence[int]) -> bool:
    """Whether over a third of an answer's runs of 8 tokens repeat an earlier one. Such answers flatter lookup."""
    runs = [tuple(answer[i : i + 8]) for i in range(len(answer) - 7)]
    return len(set(runs)) < 2 / 3 * len(runs)


def table(rows: Sequence[dict[str, Any]]) -> str:
    """In Markdown, lined up. The columns are the rows' keys."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [[_cell(column) for column in columns], ["---"] * len(columns)]
    lines += [[_cell(row.get(column)) for column in columns] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    text = ""
    for cells in lines:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
        text += f"| {' | '.join(padded)} |\n"
    return text


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.2f}"
    return escape_controls(str(value)).replace("|", "\\|").replace("\n", " ")  # a category's name is the user's text
