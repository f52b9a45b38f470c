"""Figures from bench.py's JSON and from training logs. Needs the plots extra.

python -m tools.plots                                       # out/bench.json, and out/log.jsonl if there is one
python -m tools.plots --results=out/bench.json --folder=figures
python -m tools.plots --logs=out,out-muon                   # these runs' training curves

    speed.png     tokens a second against the budget, for each group of prompts
    tau.png       tau against the budget, with its 95% interval
    depth.png     how often a node at each depth is accepted
    training.png  losses and tau against the step

A method has one colour throughout, and each drafter has its own marker and dashes.
"""

import json
from pathlib import Path
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import configurator
from checkpoint.folder import has_run, holds, is_ours
from common.messages import Refusal, refusing, refusing_errors
from configurator import Settings
from ddtree import METHODS, needs_drafter
from evaluation.tables import ALL_PROMPTS, Row, grouped

results = "out/bench.json"  # what bench.py wrote
logs: str | None = None  # runs' folders or log.jsonl files, with commas between; by default the run beside `results`
folder = "out"  # for the pictures

SOFTWARE = "nanodflash, with Matplotlib"  # in each picture, so that no other is replaced
PAIRED_COLOURS = [colormaps["tab20"](index) for index in range(20)]  # dark, light, dark, light ...
COLOURS = PAIRED_COLOURS[0::2] + PAIRED_COLOURS[1::2]
MARKERS = "os^Dv<>P"
DASHES = ("-", "--", "-.", ":")
CURVES = {  # keys of log.jsonl
    "loss": "training loss",
    "held_out_loss": "held-out cross-entropy",
    "tau_chain": "tau of the chain",
    "tau_tree": "tau of the tree",
}


class Bench:
    """A bench.json, and how its methods and drafters are named and drawn."""

    def __init__(self, path: Path) -> None:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        self.speed: list[Row] = stored.get("speed", [])
        self.tau: list[Row] = stored["tau"]
        self.depth: list[Row] = stored["depth"]
        if "rounds" not in stored:
            self._upgrade(stored["settings"]["tau_budget"])
        self.drafters = list(dict.fromkeys(row["drafter"] for row in self.tau))
        self.replayed = list(dict.fromkeys(row["method"] for row in self.depth))
        self.names = list(dict.fromkeys([*METHODS, *self.replayed, *(row["method"] for row in self.speed)]))

    def _upgrade(self, tau_budget: int) -> None:
        """Version 0.1 replayed one budget, timed all the prompts as one group, and called the method "all" "tree"."""
        for row in self.tau + self.depth:
            row["budget"] = tau_budget
        for row in self.speed:
            row["prompts"] = ALL_PROMPTS
            if row["method"] == "tree":
                row["method"] = "all"

    def style(self, method: str, drafter: str | None) -> dict[str, Any]:
        """Keyword arguments for a line."""
        if method in METHODS and not needs_drafter(method):  # its replays are the same beside every drafter
            drafter = None
        number = self.drafters.index(drafter) if drafter else 0
        return dict(
            label=f"{method}: {drafter}" if drafter and len(self.drafters) > 1 else method,
            color=COLOURS[self.names.index(method) % len(COLOURS)],
            linestyle=DASHES[number % len(DASHES)],
            marker=MARKERS[number % len(MARKERS)],
            markersize=4,
        )


def draw_speed(bench: Bench) -> Figure:
    by_group = grouped(bench.speed, "prompts")
    if len(by_group) == 2:  # with a single file, "all prompts" would repeat its panel
        by_group.popitem()
    budgets: list = sorted({row["budget"] for row in bench.speed if isinstance(row["budget"], int)})
    if any(row["budget"] == "auto" for row in bench.speed):
        budgets.append("auto")

    figure, panels = new_figure(len(by_group), sharey=True)
    for axes, ((group,), group_rows) in zip(panels, by_group.items(), strict=True):
        for (method, drafter), rows in grouped(group_rows, "method", "drafter").items():
            style = bench.style(method, drafter)
            speeds = {row["budget"]: row["tokens/s"] for row in rows}
            if None in speeds:  # it takes no budget
                style["marker"] = ""
                if method not in METHODS:  # a peer
                    style["linestyle"] = ":"
                axes.axhline(speeds[None], **style)
                continue
            fixed = [budget for budget in budgets if budget in speeds and budget != "auto"]
            axes.plot([budgets.index(budget) for budget in fixed], [speeds[budget] for budget in fixed], **style)
            if "auto" in speeds:  # a point apart from the line
                axes.plot(budgets.index("auto"), speeds["auto"], **style)
        set_budget_axis(axes, budgets)
        axes.set(title=group, ylabel="tokens/s, with the prompt's pass")
    panels[0].set_ylim(0, 1.08 * max(row["tokens/s"] for row in bench.speed))
    return figure


def draw_tau(bench: Bench) -> Figure:
    overall = [row for row in bench.tau if row["prompts"] == ALL_PROMPTS]
    overall.sort(key=lambda row: row["budget"])
    budgets = sorted({row["budget"] for row in overall})
    figure, [axes] = new_figure(1)
    lines = {}  # by label, so that a method with no drafter is drawn once
    for method in bench.replayed:
        for (drafter,), rows in grouped(overall, "drafter").items():
            style = bench.style(method, drafter)
            lines[style["label"]] = (method, rows, style)

    for number, (method, rows, style) in enumerate(lines.values()):
        shift = 0.3 * ((number + 0.5) / len(lines) - 0.5)  # side by side, or one interval would hide another
        places = [budgets.index(row["budget"]) + shift for row in rows]
        axes.plot(places, [row[method] for row in rows], **style)
        intervals = [row.get(f"{method} interval") for row in rows]
        if all(intervals):
            lows, highs = zip(*intervals, strict=True)
            axes.vlines(places, lows, highs, color=style["color"], alpha=0.5, linewidth=1)
    set_budget_axis(axes, budgets)
    axes.set(title=f"{ALL_PROMPTS} (n = {overall[0]['n']})", ylabel="tau (tokens a target pass)")
    return figure


def draw_depth(bench: Bench) -> Figure:
    budget = max(row["budget"] for row in bench.depth)
    figure, [axes] = new_figure(1)
    for row in bench.depth:
        shares = {int(key): share for key, share in row.items() if key.isdigit()}
        if shares and row["budget"] == budget:
            axes.plot(list(shares), list(shares.values()), **bench.style(row["method"], row["drafter"]))
    axes.set(title=f"at {budget} nodes", xlabel="depth", ylabel="share of rounds that accept a node", ylim=(0, None))
    return figure


def draw_training(runs: dict[str, list[Row]]) -> Figure:
    keys = [key for key in CURVES if any(key in record for log in runs.values() for record in log)]
    figure, panels = new_figure(len(keys))
    for axes, key in zip(panels, keys, strict=True):
        for number, (name, log) in enumerate(runs.items()):
            records = [record for record in log if key in record]
            steps = [record["step"] for record in records]
            colour = COLOURS[number % len(COLOURS)]
            axes.plot(steps, [record[key] for record in records], "o-", markersize=3, color=colour, label=name)
            if key == "tau_tree" and records and all("tau_interval" in record for record in records):
                lows, highs = zip(*(record["tau_interval"] for record in records), strict=True)
                axes.fill_between(steps, lows, highs, color=colour, alpha=0.15, linewidth=0)
        axes.set(xlabel="step", ylabel=CURVES[key])
    return figure


def new_figure(count: int, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    """With this many panels, two to a row."""
    columns = min(count, 2)
    rows = (count + 1) // 2
    figure = Figure((1 + 4.5 * columns, 3.8 * rows), layout="constrained")
    panels: list[Axes] = []
    for number in range(1, count + 1):
        axes = figure.add_subplot(rows, columns, number, sharey=panels[0] if sharey and panels else None)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.2)
        panels.append(axes)
    return figure, panels


def set_budget_axis(axes: Axes, budgets: list) -> None:
    """Evenly spaced, since budgets usually double, and "auto" is no number."""
    axes.set_xticks(range(len(budgets)), [str(budget) for budget in budgets])
    axes.set(xlabel="budget (nodes)", xlim=(-0.3, max(len(budgets), 1) - 0.7))


def save(figure: Figure, name: str) -> None:
    """With one legend beside all the panels. The picture grows to fit it."""
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    if lines:
        place: dict[str, Any] = dict(loc="center left", bbox_to_anchor=(1, 0.5))
        figure.legend(list(lines.values()), list(lines), frameon=False, handlelength=3, **place)
    path = Path(folder, f"{name}.png")
    in_out_dir = has_run(path.parent) and is_ours(path.parent)
    if path.exists() and not (in_out_dir or holds(path, SOFTWARE.encode())):
        raise Refusal(f"{path} is not a picture of nanodflash's, and would be replaced: give another --folder")
    figure.savefig(path, dpi=110, bbox_inches="tight", metadata={"Software": SOFTWARE})
    if in_out_dir:
        path.chmod(0o600)
    print(path)


def read_log(name: str) -> list[Row]:
    """A run's losses and evaluations, from its folder or its log.jsonl."""
    path = Path(name).expanduser()
    if path.is_dir():
        path = path / "log.jsonl"
    with refusing_errors(f"{path} is not a log of train.py: give runs' folders in logs"):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        records = [json.loads(line) for line in lines if line.strip()]
    all_have_steps = all(isinstance(record, dict) and "step" in record for record in records)
    if not (all_have_steps and any("tau_tree" in record for record in records)):
        raise Refusal(f"{path} has no evaluations of train.py: give runs' folders in logs")
    return records


def main(settings: Settings) -> None:
    results_file = Path(results)
    run_names = logs.split(",") if logs else []
    if not logs and results_file.with_name("log.jsonl").exists():
        run_names = [str(results_file.parent)]
    runs = {name: read_log(name) for name in run_names}

    bench = None
    if settings.given("results") or results_file.exists() or not runs:
        with refusing_errors(f"{results} cannot be read: give the bench.json that bench.py wrote"):
            bench = Bench(results_file)

    with refusing("give a folder that you can write to"), rc_context({"text.parse_math": False}):  # names may hold $
        Path(folder).mkdir(parents=True, exist_ok=True)
        if bench:
            if bench.speed:
                save(draw_speed(bench), "speed")
            save(draw_tau(bench), "tau")
            save(draw_depth(bench), "depth")
        if runs:
            save(draw_training(runs), "training")


if __name__ == "__main__":
    configurator.run(main, globals())
