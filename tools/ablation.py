"""Train a drafter under each variant of a recipe, and compare each variant's tau with the first one's.

    python -m tools.ablation config/ablation.py                         # its variants, for equal times
    python -m tools.ablation config/ablation.py --seeds=[2] --only="KL alone,D-PACE"
    python -m tools.ablation config/cpu.py --data=chats.jsonl --max_minutes=None --max_iters=2000 \\
        --variants="{'as it is': {}, 'KL 0.15': {'kl_weight': 0.15}}"   # your own, for equal steps

Each run is one of train.py, whose settings this takes too, and its last step is scored. Minutes are by the clock, so
give it cores of its own, or give max_iters. Results are kept in out_dir under a hash of the settings, the data and the
code. A second start trains only what is missing or stale, and several processes can each take a seed. A run's drafter
and log are in out_dir/runs, under its variant's name, for bench.py and tools.plots.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path
from statistics import mean
from typing import Any

import configurator
from checkpoint.folder import PRIVATE_FOLDERS, claimed, kept_private
from common.files import write_private
from common.messages import Refusal, say
from configurator import Settings
from data.pack import Corpus
from evaluation.scores import paired_difference, table
from target import Target
from train import train
from training.evaluate import given_prompts, tree_method
from training.prepare import prepare_data
from training.ranks import Ranks
from training.settings import DATA_SETTINGS, check_values, unused_settings
from training.setup import check_inputs, keep_states, load_target
from training.shape import adopt_shape

out_dir = "out-ablation"  # for the data, the drafters, the results and the table
seeds: list[int] = [0, 1]  # one run of each variant for each
variants: dict | None = None  # by name, the settings that each changes; the first is the baseline
only: str | None = None  # the variants to run, with commas between
minutes: float | None = None  # of steps in each run; short for max_minutes
export = "last"  # the step to keep of each run; the last is the one that is scored
eval_interval: int | None = 10**9  # steps between evaluations; by default there is one at each end

# All variants have the same target, data and prompts, or their results could not be paired.
SHARED = (*DATA_SETTINGS, "target", "device", "dtype", "data", "eval_data", "eval_prompts", "eval_tokens", "seed")

Result = dict[str, Any]  # a run's last line of log.jsonl, with its variant, seed, hash, folder and rounds


def variant_settings(settings: Settings, name: str, changes: Any) -> Settings:
    if not isinstance(changes, dict):
        raise Refusal(f"the variant {name} is {changes!r}: give a dict of settings")
    for key in changes:
        if not hasattr(settings, key):
            raise Refusal(f"the variant {name} sets {key}, which is no setting: --help lists them all")
        if key in SHARED:
            raise Refusal(f"the variant {name} sets {key}, which all variants share: give it as a flag")
    changed = settings.but(**changes)
    check_values(changed)
    return changed


def refuse_unused(settings: Settings, recipes: dict[str, Settings]) -> None:
    """A variant's change must take effect in that variant, and a flag in at least one."""
    unused = {name: unused_settings(recipe) for name, recipe in recipes.items()}
    for name, changes in settings.variants.items():
        for key in changes.keys() & unused[name].keys():
            if changes[key] != getattr(settings, key):
                raise Refusal(f"the variant {name} sets {key} to no effect, as {unused[name][key]}: change that too")
        unused[name] |= dict.fromkeys(changes, "each variant sets or ignores it")
    first, *others = unused.values()
    settings.refuse_unused({key: reason for key, reason in first.items() if all(key in each for each in others)})
    settings.refuse_unused(dict.fromkeys(("prepare_only", "show_mask", "overwrite"), "it is train.py's alone"))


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


def new_run_folder(variant: str, seed: int) -> Path:
    """Such as runs/KL_alone-seed0. An outdated run keeps its folder, and the next gets runs/KL_alone-seed0-2."""
    name = re.sub(r"[^\w.+=-]", "_", f"{variant!s:.60}-seed{seed}")
    folder = Path(out_dir, "runs", name)
    number = 1
    while folder.exists():
        number += 1
        folder = folder.with_name(f"{name}-{number}")
    folder.mkdir(parents=True)
    return folder


def train_and_score(target: Target, corpus: Corpus, settings: Settings, ranks: Ranks) -> Result:
    """Leaves the drafter and its log in `settings.out_dir`."""
    drafter, evaluator, progress, _ = train(target, corpus, settings, ranks)
    shutil.rmtree(Path(settings.out_dir, "state"))
    rounds = {
        "chain": evaluator.rounds(drafter, "chain", settings.tree_budget),
        "tree": evaluator.rounds(drafter, tree_method(drafter), settings.tree_budget),
    }
    return progress.log[-1] | {"steps": progress.step, "rounds": rounds}


def paired_change(first: list[Result], second: list[Result], method: str) -> str:
    """The second variant's tau minus the first's, on the seeds that both have, with a 95% interval over the prompts."""
    seeds_of_both = {run["seed"] for run in first} & {run["seed"] for run in second}
    if not seeds_of_both:
        return ""

    def pooled(runs: list[Result]) -> list[list[int]]:
        """For each prompt, the rounds of all the seeds."""
        by_seed = [run["rounds"][method] for run in runs if run["seed"] in seeds_of_both]
        return [sum(of_a_prompt, []) for of_a_prompt in zip(*by_seed, strict=True)]

    change, low, high = paired_difference(pooled(first), pooled(second))
    return f"{change:+.3f} [{low:+.3f}, {high:+.3f}]"


def summary(results: dict[str, list[Result]]) -> str:
    """Tau is the mean over the seeds, ± half their range."""
    baseline = next(iter(results.values()))
    rows = []
    for name, runs in results.items():
        row = {"variant": name, "seeds": len(runs), "steps": round(mean(run["steps"] for run in runs))}
        for method in ("chain", "tree"):
            taus = [run[f"tau_{method}"] for run in runs]
            row[f"tau, {method}"] = f"{mean(taus):.3f} ± {(max(taus) - min(taus)) / 2:.3f}"
            row[f"change, {method}"] = "" if runs is baseline else paired_change(baseline, runs, method)
        rows.append(row)
    return table(rows)


def main(settings: Settings) -> None:
    if not variants:
        raise Refusal("there is nothing to compare: give --variants, or a file that has some, as config/ablation.py")
    if minutes is not None:
        settings = settings.but(max_minutes=minutes)
    if settings.max_iters is not None and settings.max_minutes is not None:
        raise Refusal("variants get equal steps or equal times, not both: set max_iters or max_minutes to None")
    check_values(settings)
    recipes = {name: variant_settings(settings, name, changes) for name, changes in variants.items()}
    names = only.split(",") if only else list(recipes)
    for name in names:
        if name not in recipes:
            raise Refusal(f"there is no variant {name}: use some of {'; '.join(recipes)}")
    if not seeds or settings.init_from == "resume":
        raise Refusal("give at least one of seeds, and no --init_from=resume: finished runs are kept without it")
    out = Path(out_dir)
    if (out / "state" / "progress.json").exists():
        raise Refusal(f"{out} holds a run of train.py, whose tokens would be replaced: give another --out_dir")
    with claimed(out), kept_private(out, (*PRIVATE_FOLDERS, "runs")):
        compare(settings, recipes, names)


def compare(settings: Settings, recipes: dict[str, Settings], names: list[str]) -> None:
    """Train the named variants where they are missing, and print the table of all."""
    code = code_hash()
    check_inputs(settings, None)
    ranks = Ranks(settings.device)
    target = load_target(settings, ranks.device)
    if settings.init_from != "scratch":
        for recipe in recipes.values():
            adopt_shape(target, recipe)
    refuse_unused(settings, recipes)
    if settings.max_minutes is None:
        keep_states(target, settings, ranks)
    else:
        settings.refuse_unused({"keep_gib": "kept states would give the later runs more steps in max_minutes"})
    corpus = prepare_data(target, settings, ranks, Path(out_dir))
    inputs = [code, target.identity, corpus.checksum, settings.eval_data and given_prompts(target, settings)]
    log = Path(out_dir, "results.jsonl")
    log.touch(0o600)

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
            folder = new_run_folder(name, seed)
            say(f"{name}, seed {seed}: training in {folder}")
            result = train_and_score(target, corpus, recipes[name].but(seed=seed, out_dir=str(folder)), ranks)
            result |= {"variant": name, "seed": seed, "minutes": settings.max_minutes, "hash": key}
            result["folder"] = folder.name
            with log.open("a", encoding="utf-8") as file:
                file.write(json.dumps(result) + "\n")

    results = {name: current_results(name) for name in recipes}
    text = summary({name: runs for name, runs in results.items() if runs})
    write_private(Path(out_dir, "table.md"), text)
    print(text)


if __name__ == "__main__":
    configurator.run(main, globals(), also="train.py")
