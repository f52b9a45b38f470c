"""Train a drafter under each variant of a recipe, and compare each variant's tau with the first one's.

    python -m tools.ablation                                        # the variants below, for equal times
    python -m tools.ablation --seeds=[2] --only="KL alone,D-PACE"
    python -m tools.ablation config/cpu.py --data=chats.jsonl --max_iters=2000 --eval_prompts=100 \\
        --variants="{'as it is': {}, 'KL 0.15': {'kl_weight': 0.15}}"   # your own, for equal steps

Each run is one of train.py, whose settings this takes too, and its last step is scored. Minutes are by the clock, so
give it cores of its own, or give max_iters. Results are kept in out_dir under a hash of the settings, the data and the
code. A second start trains only what is missing or stale, and several processes can each take a seed.
"""

import hashlib
import json
import shutil
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

import configurator
from common.messages import Refusal, say
from configurator import Settings
from data.pack import Corpus
from evaluation.scores import table
from target import Target
from train import train
from training.evaluate import given_prompts
from training.prepare import prepare_data
from training.ranks import Ranks
from training.settings import DATA_SETTINGS, check_settings
from training.setup import check_inputs, keep_states, load_target

out_dir = "out-ablation"  # for the data, the drafters, the results and the table
minutes = 2.5  # of steps in a run, unless max_iters is given without it
seeds: list[int] = [0, 1]  # one run of each variant for each
variants: dict | None = None  # by name, the settings that each changes; by default VARIANTS, on a small recipe
only: str | None = None  # the variants to run, with commas between

TAPS = [1, 8, 14, 20, 27]
SMALL = dict(
    device="cpu", conversations=1000, max_new_tokens=160, write_batch_size=128, layers=2, intermediate_size=512,
    block_size=6, target_layer_ids=TAPS, shortlist=2048, row_length=512, max_anchors=128, chunk_anchors=48,
    recompute=False, rows_per_step=1, optimizer="muon", learning_rate=4e-3, eval_prompts=20, eval_tokens=96,
)  # fmt: skip
PREDECESSOR = dict(gamma=4.0, noise_kind="gaussian", noise_start=0.05, noise_end=0.01)  # of config/ddtree.py's recipe
DDTREE_CHANGES: dict[str, dict[str, Any]] = {  # what config/ddtree.py changes in that, scaled down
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
    **DDTREE_CHANGES,
    "all seven": {key: value for change in DDTREE_CHANGES.values() for key, value in change.items()},
    "no deepest layer": dict(target_layer_ids=TAPS[:-1]),
    "KL alone": dict(kl_weight=1.0),
    "D-PACE": dict(dpace=True),
    "AdamW for Muon": dict(optimizer="adamw", learning_rate=2e-3),
    "DFlash 2": dict(selector_rank=32, selector_top_k=64),
    "no shortlist": dict(shortlist=0),
}
# All variants have the same target, data and prompts, or their results could not be paired.
SHARED = (*DATA_SETTINGS, "target", "device", "dtype", "data", "eval_data", "eval_prompts", "eval_tokens", "seed")
METHODS = {"chain": "chain", "tree": "conditioned"}  # the table's names, and the methods that they stand for

Result = dict[str, Any]  # a run's last line of log.jsonl, with its variant, seed, hash and rounds


def variant_settings(settings: Settings, name: str, changes: Any) -> Settings:
    if not isinstance(changes, dict):
        raise Refusal(f"the variant {name} is {changes!r}: give a dict of settings")
    for key in changes:
        if not hasattr(settings, key):
            raise Refusal(f"the variant {name} sets {key}, which is no setting: --help lists them all")
        if key in SHARED:
            raise Refusal(f"the variant {name} sets {key}, which all variants share: give it as a flag")
    changed = settings.but(**changes)
    check_settings(changed)
    return changed


def code_hash() -> str:
    """Of the code that trains and scores. What the recipes hold is in the settings."""
    root = Path(configurator.__file__).parent
    folders = ("checkpoint", "common", "data", "evaluation", "extensions", "target", "training")
    files = [root / "model.py", root / "ddtree.py", root / "train.py"]
    files += sorted(file for folder in folders for file in (root / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def run_hash(settings: Settings, inputs: list[Any]) -> str:
    """Of all that decides a run's result."""
    ignored = ("out_dir", "minutes", "seeds", "variants", "only")
    deciding = {name: value for name, value in settings.stored().items() if name not in ignored}
    start = [file.read_bytes() for file in sorted(Path(settings.init_from).glob("*.safetensors"))]
    return hashlib.sha256(json.dumps([deciding, inputs], sort_keys=True).encode() + b"".join(start)).hexdigest()[:16]


def train_and_score(target: Target, corpus: Corpus, settings: Settings, ranks: Ranks) -> Result:
    """Leaves the drafter and its log in `settings.out_dir`."""
    Path(settings.out_dir).mkdir(parents=True, exist_ok=True)
    run = train(target, corpus, settings, ranks)
    shutil.rmtree(run.out / "state")
    rounds = {name: run.evaluate.rounds(run.drafter, method, settings.tree_budget) for name, method in METHODS.items()}
    counts = {name: [(sum(answer), len(answer)) for answer in answers] for name, answers in rounds.items()}
    return run.progress.log[-1] | {"steps": run.progress.step, "tokens_and_passes": counts}


def paired_change(first: list[Result], second: list[Result], method: str) -> str:
    """The second variant's tau minus the first's, with a 95% interval from resampling the seeds and the prompts."""
    seeds_of_both = sorted({run["seed"] for run in first} & {run["seed"] for run in second})
    if not seeds_of_both:
        return ""
    by_seed = [{run["seed"]: run["tokens_and_passes"][method] for run in runs} for runs in (first, second)]
    counts = np.array([[runs[seed] for seed in seeds_of_both] for runs in by_seed])  # [2, seeds, prompts, 2]

    def change(sample: np.ndarray) -> float:
        tokens, passes = sample.sum(axis=2).T  # each [seeds, 2]
        before, after = (tokens / passes).mean(axis=0)
        return after - before

    rng = np.random.default_rng(0)
    resampled = []
    for _ in range(2000):
        some_seeds = rng.choice(counts, counts.shape[1], axis=1)
        resampled.append(change(rng.choice(some_seeds, counts.shape[2], axis=2)))
    low, high = np.percentile(resampled, [2.5, 97.5])
    return f"{change(counts):+.3f} [{low:+.3f}, {high:+.3f}]"


def summary(results: dict[str, list[Result]]) -> str:
    """Tau is the mean over the seeds, ± half their range."""
    baseline = next(iter(results.values()))
    rows = []
    for name, runs in results.items():
        row = {"variant": name, "seeds": len(runs), "steps": round(mean(run["steps"] for run in runs))}
        for method in METHODS:
            taus = [run[f"tau_{method}"] for run in runs]
            row[f"tau, {method}"] = f"{mean(taus):.3f} ± {(max(taus) - min(taus)) / 2:.3f}"
            row[f"change, {method}"] = "" if runs is baseline else paired_change(baseline, runs, method)
        rows.append(row)
    return table(rows)


def main(settings: Settings) -> None:
    if settings.max_iters is None or settings.given("minutes"):
        settings.max_minutes = minutes
    else:
        settings.max_minutes = None  # a recipe's own would make the steps unequal
    settings.update({"export": "last", "eval_interval": settings.eval_interval or 10**9})
    recipes = {name: variant_settings(settings, name, changes) for name, changes in (variants or VARIANTS).items()}
    names = only.split(",") if only else list(recipes)
    for name in names:
        if name not in recipes:
            raise Refusal(f"there is no variant {name}: use some of {'; '.join(recipes)}")
    if not seeds or settings.init_from == "resume":
        raise Refusal("give at least one of seeds, and no --init_from=resume: finished runs are kept without it")

    code = code_hash()
    check_settings(settings)
    check_inputs(settings, None)
    ranks = Ranks(settings.device)
    target = load_target(settings, ranks.device)
    if settings.max_minutes is None:  # kept states would give the later runs more steps
        keep_states(target, settings, ranks)
    corpus = prepare_data(target, settings, ranks, Path(out_dir))
    inputs = [code, target.identity, corpus.checksum, settings.eval_data and given_prompts(target, settings)]
    log = Path(out_dir, "results.jsonl")
    log.touch()

    def current_results(name: str) -> list[Result]:
        """The variant's, one a seed, without those of other settings, data or code."""
        key = run_hash(recipes[name], inputs)
        results = [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines()]
        return list({result["seed"]: result for result in results if result.get("hash") == key}.values())

    for seed in seeds:
        for name in names:
            if any(result["seed"] == seed for result in current_results(name)):
                say(f"{name}, seed {seed}: already trained with these settings, data and code")
                continue
            key = run_hash(recipes[name], inputs)
            folder = Path(out_dir, "runs", f"{key}-{seed}")
            say(f"{name}, seed {seed}: training in {folder}")
            result = train_and_score(target, corpus, recipes[name].but(seed=seed, out_dir=str(folder)), ranks)
            result |= {"variant": name, "seed": seed, "minutes": settings.max_minutes, "hash": key}
            with log.open("a", encoding="utf-8") as file:
                file.write(json.dumps(result) + "\n")

    results = {name: current_results(name) for name in recipes}
    text = summary({name: runs for name, runs in results.items() if runs})
    Path(out_dir, "table.md").write_text(text, encoding="utf-8")
    print(text)


def base_recipe(settings: Settings) -> dict[str, Any]:
    """Your own variants start from train.py's defaults, unfitted."""
    return {} if settings.variants else SMALL | PREDECESSOR


if __name__ == "__main__":
    configurator.run(main, globals(), also="train.py", base=base_recipe)
