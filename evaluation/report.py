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
from evaluation.tables import ALL_PROMPTS, Row, grouped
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
    """bench.json's tables. The intervals of tau, and the differences between methods in each group, stay in there."""
    has_one_drafter = len({row["drafter"] for row in results["tau"]}) == 1

    def show(title: str, rows: list[Row], without: tuple[str, ...] = ()) -> None:
        hidden = {*without, "drafter"} if has_one_drafter else set(without)
        if rows:
            shown = [_as_cells({key: row[key] for key in row if key not in hidden}) for row in rows]
            print(f"{escape_controls(title)}\n\n{table(shown)}")

    print(f"{escape_controls(results['machine'])}. In brackets: 95% intervals over the prompts.\n")
    speed_titles = {"speed": "Speed with the prompt's pass", "decoding": "Speed of decoding alone"}
    for section, title in speed_titles.items():
        for (group, count), rows in grouped(results.get(section, []), "prompts", "n").items():
            repeats_all_prompts = group != ALL_PROMPTS and count == len(results["prompts"])
            if not repeats_all_prompts:
                show(f"{title}: {group} (n = {count})", rows, without=("prompts", "n"))
    show("A conversation", results.get("turns", []))

    intervals = tuple(key for key in results["tau"][0] if key.endswith(" interval"))
    show("Tau, at a budget of nodes", results["tau"], without=intervals)
    overall = [row for row in results["method difference"] if row["prompts"] == ALL_PROMPTS]
    show("One method's tau minus another's, on all prompts", overall, without=("prompts", "n"))
    show("One drafter's tau minus another's", results.get("difference", []))
    show("Share of rounds that accept a node at each depth", [row for row in results["depth"] if "1" in row])


def _as_cells(row: Row) -> Row:
    """A number and its interval share a cell."""
    cells = {}
    for key, value in row.items():
        interval = row.get(f"{key} interval")
        if interval:
            cells[key] = f"{value:.2f} [{interval[0]:.2f}, {interval[1]:.2f}]"
        elif key == "logit gap":  # too small for two decimals, and shown only where a text differs
            if value is not None:
                cells[key] = f"{value:.2g}"
        elif not key.endswith(" interval"):
            cells[key] = value
    return cells
