"""Which values train.py's settings may take, and which a resumed run may change."""

import importlib.util
import math
import runpy
from pathlib import Path
from typing import Any

from common.messages import Refusal, say
from data.pack import Corpus
from ddtree import MAX_BUDGET
from target import Target

CHOICES = dict(optimizer=("adamw", "muon"), noise_kind=("uniform", "gaussian"), dtype=("auto", "float32", "bfloat16"))
POSITIVE = """conversations max_new_tokens write_batch_size server_requests layers intermediate_size selector_top_k
    max_anchors gamma cap_temperature row_length rows_per_step chunk_anchors learning_rate grad_clip epochs max_minutes
    eval_interval eval_prompts eval_tokens pack_length muon_steps codebook_boost"""
NOT_NEGATIVE = """temperature thinking block_size sliding_layers sliding_window selector_rank shortlist kl_weight
    cap_weight noise_start noise_end warmup weight_decay max_iters tree_budget keep_gib"""
MOST = dict(
    thinking=1, kl_weight=1, warmup=1, tree_budget=MAX_BUDGET, layers=128, block_size=1024, selector_rank=4096,
    write_batch_size=4096, server_requests=4096, rows_per_step=2**16, row_length=2**20, intermediate_size=2**20,
    epochs=10**6, max_minutes=10**6, conversations=10**8, gamma=math.inf, grad_clip=math.inf, muon_steps=128,
)  # fmt: skip

# For the life of a run: the drafter's shape, the optimiser, and all that made the rows and their order.
FIXED = """block_size layers sliding_layers sliding_window target_layer_ids mask_token_id intermediate_size
    selector_rank selector_top_k shortlist optimizer seed row_length regenerate conversations max_new_tokens
    temperature thinking pack_length fields"""


def check_settings(settings: Any) -> None:
    for name, choices in CHOICES.items():
        if getattr(settings, name) not in choices:
            raise Refusal(f"{name} is {getattr(settings, name)}: use one of {', '.join(choices)}")
    for name in (*POSITIVE.split(), *NOT_NEGATIVE.split()):
        value, most = getattr(settings, name), (MOST | {"sliding_layers": settings.layers}).get(name, 2**40)
        positive = name in POSITIVE.split()
        if value is not None and not (0 <= value <= most and (value > 0 or not positive)):
            raise Refusal(f"{name} is {value}: give {'more than 0' if positive else '0 or more'}, and at most {most:,}")
    if settings.wandb_project and not importlib.util.find_spec("wandb"):
        raise Refusal("wandb_project is set, but wandb is not installed: pip install wandb")


def check_unchanged(settings: Any, before: dict[str, Any]) -> None:
    """A setting that changes within a run must take full effect."""

    def changed() -> list[str]:
        by_epochs = settings.max_iters is None and settings.max_minutes is None  # or those set the length
        fixed = FIXED.split() + ([] if by_epochs else ["epochs"])
        return [name for name in fixed if getattr(settings, name) != before.get(name)]

    for file in settings.forget_files_that_set(changed()) if settings.init_from == "resume" else ():
        say(f"{file} is not the recipe that this run began with, so the run keeps its own. Flags still apply")
    for name in changed():
        advice = f"keep it at {before.get(name)}, or use --init_from={settings.out_dir} with another --out_dir"
        raise Refusal(f"{name} cannot change within a run: {advice}")


# ---------------------------------------------------------------------------------------------------------------------
# Settings that were not given, fitted to the device, the target and the data.
#
# They come in groups that only make sense together. Give one of a group, and the others keep train.py's defaults.

SHAPE = """layers sliding_layers sliding_window block_size intermediate_size selector_rank selector_top_k shortlist
    target_layer_ids"""
LOSS = "gamma dpace kl_weight soft_selector cap_weight"
OPTIMISER = "optimizer muon_steps learning_rate codebook_boost warmup weight_decay"
STEP = "rows_per_step pack_length max_anchors keep_gib"
WRITING = "conversations max_new_tokens"
EVALUATION = "eval_prompts eval_tokens"
LENGTH = "epochs max_iters max_minutes"

STEPS = 2000  # a run with fewer would rather have smaller ones, and a laptop has time for about this many


def fit_to_device(settings: Any, target: Target) -> None:
    """Take groups from the recipe for this kind of device. A drafter that is fine-tuned has had its recipe."""
    on_gpu = target.device.type == "cuda"
    name = "config/dflash2.py" if on_gpu else "config/cpu.py"
    recipe = runpy.run_path(str(Path(__file__).parents[1] / name))
    groups = [] if on_gpu else [STEP, EVALUATION, *([] if settings.data else [WRITING])]
    if settings.init_from == "scratch" and _is_open(settings, SHAPE) and target.config.hidden_size % 16 == 0:
        groups += [SHAPE, LOSS, OPTIMISER]  # the last two were tuned for that shape, whose convolutions need the 16
    fitted = {
        key: recipe[key] for group in groups if _is_open(settings, group) for key in group.split() if key in recipe
    }
    _apply(settings, fitted, f"From {name}, for this device")


def fit_to_data(settings: Any, target: Target, corpus: Corpus, ranks: int) -> None:
    rows, fitted = len(corpus.rows(settings.seed, 0, settings.pack_length)), {}
    if target.device.type != "cuda" and _is_open(settings, LENGTH):
        fitted["epochs"] = round(min(settings.epochs, max(1.0, STEPS * ranks / rows)), 1)
    if _is_open(settings, "rows_per_step max_iters"):
        each = math.ceil(fitted.get("epochs", settings.epochs) * rows / ranks) // STEPS
        fitted["rows_per_step"] = max(ranks, min(settings.rows_per_step, each * ranks))
    _apply(settings, fitted, "For this much data")


def _is_open(settings: Any, group: str) -> bool:
    return settings.fit and not settings.given(*group.split())


def _apply(settings: Any, fitted: dict[str, Any], source: str) -> None:
    if changes := {name: value for name, value in fitted.items() if value != getattr(settings, name)}:
        vars(settings).update(changes)
        say(f"{source}: {' '.join(f'--{name}={value}' for name, value in changes.items())}")
