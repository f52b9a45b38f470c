"""What bench.py says of a run: the code and the machine that it ran on, and its tables as text."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from common.messages import escape_controls
from evaluation.scores import table
from evaluation.tables import ALL_PROMPTS, BASELINES, SERVED, Row, grouped
from target import Target

ROOT = Path(__file__).parents[1]


def describe_code(root: Path = ROOT) -> dict[str, Any]:
    """A checkout's commit and whether it has been edited since, or an installed copy's version."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", "-C", root, *arguments], stderr=subprocess.DEVNULL).decode().strip()

    code: dict[str, Any] = {"commit": None, "edited": None, "version": None}
    if not (root / ".git").exists():  # git would find the repository that holds the virtual environment
        with suppress(metadata.PackageNotFoundError):  # a downloaded archive has neither
            code["version"] = metadata.version("nanodflash")
        return code
    with suppress(OSError, subprocess.CalledProcessError):  # no git, or no commit yet
        code["commit"] = git("rev-parse", "HEAD")
        changed_files = git("status", "--porcelain", "--untracked-files=no")
        new_sources = git("ls-files", "--others", "--exclude-standard", "*.py")
        code["edited"] = bool(changed_files or new_sources)
    return code


def describe_machine(target: Target) -> str:
    chip = torch.cuda.get_device_name(target.device) if target.device.type == "cuda" else platform.machine()
    return f"{target.name}, {target.dtype}, {target.device.type} ({chip}), {torch.get_num_threads()} threads"


def print_results(results: dict[str, Any]) -> None:
    """A table of speed and a table of tau. The rest stays in bench.json."""
    has_one_drafter = len({row["drafter"] for row in results["tau"]}) == 1

    def show(title: str, rows: list[Row]) -> None:
        if has_one_drafter:
            rows = [{key: value for key, value in row.items() if key != "drafter"} for row in rows]
        print(f"{title}\n\n{table(rows)}")

    print(f"{escape_controls(results['machine'])}. In brackets: 95% intervals over the prompts.\n")
    if "speed" in results:
        show("Speed, in tokens a second, with the prompt's pass", _speed_rows(results["speed"]))
    if "turns" in results:
        show("A conversation", results["turns"])
    show("Tau, in tokens a pass of the target", _tau_rows(results))


def _speed_rows(speed: list[Row]) -> list[Row]:
    """A row for each decoder, with the groups of prompts side by side. The ratios are on all the prompts."""
    timed = {row["method"] for row in speed}
    ratios = [f"x {baseline}" for baseline in BASELINES if baseline in timed][:2]
    rows = []
    for (method, drafter, budget), by_group in grouped(speed, "method", "drafter", "budget").items():
        row = {"method": method, "drafter": drafter, "budget": budget}
        row |= {f"{each['prompts']} ({each['n']})": each["tokens/s"] for each in _without_repeats(by_group)}
        overall = by_group[-1]
        row |= {ratio: _with_interval(overall, ratio) for ratio in ratios}
        if "same text" in overall:
            row["same text"] = f"{overall['same text']} of {overall['n']}"
        if overall.get("logit gap") is not None:
            row["logit gap"] = f"{overall['logit gap']:.2g}"
        rows.append(row)
    return rows


def _tau_rows(results: dict[str, Any]) -> list[Row]:
    """A row for each group of prompts, with the methods side by side. The differences are the last method's."""
    methods = list(dict.fromkeys(row["method"] for row in results["rounds"] if row["method"] != SERVED))
    last = methods[-1]
    columns = ["drafter", "budget", "prompts", "n", SERVED, *(method for method in methods if method != "plain")]
    labels = ("drafter", "budget", "prompts")
    from_method = grouped(results.get("method difference", []), *labels, "method")
    from_drafter = grouped(results.get("difference", []), *labels)
    rows = []
    for by_group in grouped(results["tau"], "drafter", "budget").values():
        for taus in _without_repeats(by_group):
            row = {column: taus[column] for column in columns}
            place = tuple(taus[label] for label in labels)
            for difference in from_method[(*place, last)]:
                key = next(key for key in difference if key.startswith("minus "))
                row[f"{last} {key}"] = _with_interval(difference, key)
            for difference in from_drafter[place]:
                row[f"{last} minus the first drafter's"] = _with_interval(difference, last)
            rows.append(row)
    return rows


def _without_repeats(by_group: list[Row]) -> list[Row]:
    """With one file, the row of all the prompts would repeat that file's."""
    is_one_file = by_group[0]["n"] == by_group[-1]["n"]
    return [row for row in by_group if not (is_one_file and row["prompts"] == ALL_PROMPTS)]


def _with_interval(row: Row, key: str) -> str | float | None:
    interval = row.get(f"{key} interval")
    if interval:
        return f"{row[key]:.2f} [{interval[0]:.2f}, {interval[1]:.2f}]"
    return row.get(key)
