"""Two plots from bench.py's JSON: speed against budget, and acceptance by depth. Needs the plots extra.

python -m tools.plots --results=out/bench.json --folder=out
"""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import configurator
from common.messages import refusing
from configurator import Settings

results = "out/bench.json"  # what bench.py wrote
folder = "out"  # for speed.png and depth.png


def speed(axes: Any, rows: list[dict[str, Any]]) -> None:
    trees = [row for row in rows if row["method"] == "tree" and row["budget"] != "auto"]
    trees.sort(key=lambda row: row["budget"])
    budgets = [row["budget"] for row in trees]
    axes.plot(budgets, [row["tokens/s"] for row in trees], "o-", color="black", label="tree")
    for colour, row in enumerate(sorted((row for row in rows if row not in trees), key=lambda row: -row["tokens/s"])):
        name = "tree, auto" if row["method"] == "tree" else row["method"]
        axes.axhline(row["tokens/s"], linestyle="--", color=f"C{colour}", label=name)
    axes.set(xlabel="budget (nodes)", ylabel="tokens/s", xticks=budgets, ylim=(0, None))


def depth(axes: Any, rows: list[dict[str, Any]]) -> None:
    for row in rows:
        shares = {int(key): share for key, share in row.items() if key.isdigit()}
        axes.plot(shares.keys(), shares.values(), "o-", markersize=4, label=row["method"])
    axes.set(xlabel="depth", ylabel="share of rounds that accept a node there", ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)


def main(settings: Settings) -> None:
    with refusing("give the bench.json that bench.py wrote, and a folder that you can write to"):
        stored = json.loads(Path(results).read_text(encoding="utf-8-sig"))
        Path(folder).mkdir(parents=True, exist_ok=True)
    shown = (None, stored["depth"][0]["drafter"])  # the first drafter, and the decoders that have none
    for draw in (speed, depth):
        if rows := [row for row in stored.get(draw.__name__, []) if row["drafter"] in shown]:
            figure = Figure((7, 3.6), layout="constrained")
            draw(figure.subplots(), rows)
            figure.legend(loc="outside right center", frameon=False)
            figure.savefig(Path(folder, f"{draw.__name__}.png"), dpi=110)


if __name__ == "__main__":
    configurator.run(main, globals())
