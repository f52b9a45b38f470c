"""Train a small drafter for SmolLM2 under each variant of the recipe, for equal times, and write the table.

python -m tools.ablation
python -m tools.ablation --seeds=[2] --only="KL alone,D-PACE"

Each run is one of train.py, whose settings this takes too. Its minutes are by the clock, so give it cores of its own.
Results are kept in out_dir: a second start runs only what is missing, and several processes can each take a seed.
"""

import json
from collections import defaultdict
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import configurator
from common.messages import Refusal
from configurator import Settings
from evaluation.scores import table
from train import train
from training.prepare import prepare_data
from training.ranks import Ranks
from training.settings import check_settings
from training.setup import check_inputs, load_target

out_dir = "out-ablation"  # for the data, the results and the table
minutes = 2.5  # of steps in a run
seeds: list[int] = [0, 1]  # one run of each variant for each
only: str | None = None  # the variants to run, with commas between

TAPS = [1, 8, 14, 20, 27]
SMALL = dict(
    device="cpu", conversations=1000, max_new_tokens=160, write_batch_size=128, layers=2, intermediate_size=512,
    block_size=6, target_layer_ids=TAPS, shortlist=2048, row_length=512, max_anchors=128, chunk_anchors=48,
    recompute=False, rows_per_step=1, optimizer="muon", learning_rate=4e-3, eval_prompts=20, eval_tokens=96,
    eval_interval=10**9,
)  # fmt: skip
PREDECESSOR = dict(gamma=4.0, noise_kind="gaussian", noise_start=0.05, noise_end=0.01)
ORDERED: dict[str, dict[str, Any]] = {  # what config/ddtree.py changes, scaled down
    "sliding layer, window 64": dict(sliding_layers=1, sliding_window=64),
    "gamma 10": dict(gamma=10.0),
    "uniform noise": dict(noise_kind="uniform"),
    "KL blend 0.15": dict(kl_weight=0.15),
    "CAP 0.1": dict(cap_weight=0.1),
    "twice the anchors": dict(max_anchors=256),
    "block 9": dict(block_size=9),
}
VARIANTS: dict[str, dict[str, Any]] = {
    "predecessor": {},
    **ORDERED,
    "all seven": {key: value for change in ORDERED.values() for key, value in change.items()},
    "no deepest layer": dict(target_layer_ids=TAPS[:-1]),
    "KL alone": dict(kl_weight=1.0),
    "D-PACE": dict(dpace=True),
    "AdamW for Muon": dict(optimizer="adamw", learning_rate=2e-3),
    "DFlash 2": dict(selector_rank=32, selector_top_k=64),
    "no shortlist": dict(shortlist=0),
}


def summary(results: list[dict[str, Any]]) -> str:
    by_variant = defaultdict(list)
    for result in results:
        by_variant[result["variant"]].append(result)
    rows = []
    for name in filter(by_variant.__contains__, VARIANTS):
        runs = by_variant[name]
        row = {"variant": name, "seeds": len(runs), "steps": round(mean(each["steps"] for each in runs))}
        for key in ("tau_chain", "tau_tree"):
            taus = [each[key] for each in runs]
            row[key.replace("_", ", ")] = f"{mean(taus):.3f} ± {(max(taus) - min(taus)) / 2:.3f}"
        rows.append(row)
    return table(rows)


def main(settings: Settings) -> None:
    names = only.split(",") if only else list(VARIANTS)
    if unknown := set(names) - set(VARIANTS):
        raise Refusal(f"there is no variant {min(unknown)}: use some of {'; '.join(VARIANTS)}")
    settings.max_minutes = minutes
    check_settings(settings)
    check_inputs(settings, None)
    ranks, log = Ranks(settings.device), Path(out_dir, "results.jsonl")
    target = load_target(settings, ranks.device)
    corpus = prepare_data(target, settings, ranks, Path(out_dir))
    log.touch()

    def results() -> list[dict[str, Any]]:
        return [result for line in log.read_text().splitlines() if (result := json.loads(line))["minutes"] == minutes]

    for seed in seeds:
        for name in names:
            if not any((result["variant"], result["seed"]) == (name, seed) for result in results()):
                with TemporaryDirectory() as folder:
                    at = train(
                        target, corpus, settings.but(**VARIANTS[name], seed=seed, out_dir=folder), ranks
                    ).progress
                with log.open("a") as file:
                    print(
                        json.dumps(at.log[-1] | dict(variant=name, seed=seed, minutes=minutes, steps=at.step)),
                        file=file,
                    )
    Path(out_dir, "table.md").write_text(summary(results()), encoding="utf-8")
    print(summary(results()))


if __name__ == "__main__":
    configurator.run(main, globals(), also="train.py", base=lambda _: SMALL | PREDECESSOR)
