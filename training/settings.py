"""Which values train.py's settings may take, and which a resumed run may change."""

import math
from typing import Any

from checkpoint.config import DrafterConfig
from common.messages import Refusal, say
from configurator import FLAG, Settings
from ddtree import MAX_BUDGET
from training.fit import FIT, as_flags, is_edited
from training.shape import config_fields, shape_names

CHOICES = dict(
    optimizer=("adamw", "muon"),
    noise_kind=("uniform", "gaussian"),
    dtype=("auto", "float32", "bfloat16"),
    export=("best", "last"),
)
POSITIVE = (
    "conversations", "max_new_tokens", "write_batch_size", "server_requests", "layers", "intermediate_size",
    "selector_top_k", "max_anchors", "gamma", "cap_temperature", "row_length", "rows_per_step", "chunk_anchors",
    "learning_rate", "grad_clip", "epochs", "max_minutes", "eval_interval", "eval_prompts", "eval_tokens",
    "pack_length", "muon_steps", "codebook_boost", "teacher_temperature",
)  # fmt: skip
NOT_NEGATIVE = (
    "temperature", "thinking", "block_size", "sliding_layers", "sliding_window", "selector_rank", "shortlist",
    "kl_weight", "cap_weight", "noise_start", "noise_end", "warmup", "weight_decay", "max_iters", "tree_budget",
    "keep_gib", "codebook_mlp",
)  # fmt: skip
# Sizes have limits, so that a slip fails at once. Where none is listed, it is 2**40.
MAXIMUM = dict(
    thinking=1, kl_weight=1, warmup=1, tree_budget=MAX_BUDGET, layers=128, block_size=1024, selector_rank=4096,
    write_batch_size=4096, server_requests=4096, rows_per_step=2**16, row_length=2**20, intermediate_size=2**20,
    epochs=10**6, max_minutes=10**6, conversations=10**8, gamma=math.inf, grad_clip=math.inf, muon_steps=128,
    codebook_mlp=2**16,
)  # fmt: skip
# These make the corpus.
DATA_SETTINGS = ("fields", "regenerate", "conversations", "max_new_tokens", "temperature", "thinking", "row_length")


def check_settings(settings: Settings) -> None:
    for name, choices in CHOICES.items():
        if getattr(settings, name) not in choices:
            raise Refusal(f"{name} is {getattr(settings, name)}: use one of {', '.join(choices)}")
    limits = dict(MAXIMUM)
    if settings.init_from in ("scratch", "resume"):  # otherwise the drafter may have layers of its own
        limits["sliding_layers"] = settings.layers
    for name in (*POSITIVE, *NOT_NEGATIVE):
        given = getattr(settings, name)
        for value in given if isinstance(given, list) else [given]:
            if value is not None:
                _check_range(name, value, limits.get(name, 2**40))
    if settings.temperature == []:
        raise Refusal("temperature is an empty list: give a value, or several")


def _check_range(name: str, value: float, limit: float) -> None:
    if name in POSITIVE and not 0 < value <= limit:
        raise Refusal(f"{name} is {value}: give more than 0, and at most {limit:,}")
    if not 0 <= value <= limit:
        raise Refusal(f"{name} is {value}: give 0 or more, and at most {limit:,}")


def run_settings(settings: Settings, saved: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """A saved run's settings. One that was added to train.py since has the value that the run has had in effect."""
    drafter = DrafterConfig.from_json(config)
    added_since = FIT.fallbacks | {"fields": None} | {name: getattr(drafter, name) for name in config_fields(settings)}
    return added_since | saved


def check_unchanged(settings: Settings, before: dict[str, Any]) -> None:
    """Refuse a change that could not take full effect within a run."""
    if settings.init_from == "resume":
        files = {settings.origin(name) for name in _changed_but_fixed(settings, before)}
        for file in sorted(file for file in files if file and file != FLAG):
            settings.undo_file(file)
            say(f"{file} is not the recipe that this run began with, so the run keeps its own. Flags still apply")
        _note_edited_defaults(settings)
    for name in _changed_but_fixed(settings, before):
        advice = f"keep it at {before[name]}, or use --init_from={settings.out_dir} with another --out_dir"
        raise Refusal(f"{name} cannot change within a run: {advice}")


def _changed_but_fixed(settings: Settings, before: dict[str, Any]) -> list[str]:
    fixed = [*DATA_SETTINGS, "seed"]
    if settings.init_from == "resume":  # otherwise only the data is being prepared again
        fixed += [*shape_names(settings), "optimizer", "pack_length"]
    if settings.max_iters is not None or settings.max_minutes is not None:  # these set the length, and epochs cannot
        fixed.append("epochs")
    return [name for name in fixed if not _same(getattr(settings, name), before[name])]


def _same(value: Any, saved: Any) -> bool:
    """JSON saves a tuple as a list."""
    return value == saved or (isinstance(value, tuple) and list(value) == saved)


def _note_edited_defaults(settings: Settings) -> None:
    """train.py may have been edited for the next run, so a resumed run keeps its own settings."""
    names = [name for name in FIT.fallbacks if is_edited(settings, name) and not settings.given(name)]
    own = {name: getattr(settings, name) for name in names if getattr(settings, name) != settings.default(name)}
    if own:
        say(f"The run keeps its {as_flags(own)}, though train.py has other defaults. Flags still apply")
