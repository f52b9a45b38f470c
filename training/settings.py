"""Which values train.py's settings may take, which of them a run has no use for, and which a resumed run may change."""

import math
from typing import Any

from checkpoint.config import DrafterConfig
from common.messages import Refusal, say
from configurator import FLAG, Settings, as_flags
from ddtree import MAX_BUDGET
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
    "pack_length", "muon_steps", "codebook_boost", "teacher_temperature", "log_interval", "num_key_value_heads",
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
# These say what a command does with a run, so a resumed run does not take them from its stored settings.
OF_THE_COMMAND = ("out_dir", "init_from", "overwrite", "prepare_only", "show_mask")
# The first release had none of these settings, and its runs behaved as these values do.
ADDED_SINCE = dict(
    fields=None, teacher_temperature=1.0, soft_selector=False, pack_length=None, keep_gib=0.0, muon_steps=5,
    codebook_boost=1.0,
)  # fmt: skip


def check_settings(settings: Settings) -> None:
    check_values(settings)
    unused = unused_settings(settings)
    if "epochs" in unused and settings.origin("epochs") == FLAG and settings.init_from != "resume":  # even the default
        raise Refusal(f"--epochs would have no effect, as {unused['epochs']}: leave it out, or set that to None")
    if settings.init_from in ("scratch", "resume"):  # otherwise train.py checks once it has the drafter's shape
        settings.refuse_unused(unused)


def check_values(settings: Settings) -> None:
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


def unused_settings(settings: Settings) -> dict[str, str]:
    """The settings that others switch off, each with the reason."""
    unused = {}
    if settings.init_from == "resume":
        unused["overwrite"] = "init_from is resume"
    if settings.show_mask:
        unused["prepare_only"] = "show_mask is on"
    if settings.data is None and settings.eval_data is None:
        unused["fields"] = "no data is given"
    if settings.server:
        unused["write_batch_size"] = "a server does the writing"
    else:
        unused |= dict.fromkeys(("server_model", "server_requests"), "no server is given")
    if not settings.sliding_layers:
        unused["sliding_window"] = "sliding_layers is 0"
    if not settings.selector_rank:
        of_the_selector = ("selector_top_k", "codebook_mlp", "codebook_boost", "soft_selector")
        unused |= dict.fromkeys(of_the_selector, "selector_rank is 0")
    if settings.dpace:
        unused["gamma"] = "dpace is on"
    if not settings.kl_weight and not (settings.selector_rank and settings.soft_selector):
        unused["teacher_temperature"] = "kl_weight is 0"
    if not settings.cap_weight:
        unused["cap_temperature"] = "cap_weight is 0"
    if not (settings.noise_start or settings.noise_end):
        unused["noise_kind"] = "noise_start and noise_end are 0"
    if settings.optimizer != "muon":
        unused["muon_steps"] = f"optimizer is {settings.optimizer}"
    for name in ("max_iters", "max_minutes"):
        if getattr(settings, name) is not None:
            unused["epochs"] = f"{name}={getattr(settings, name)} sets the length"
    return unused


def run_settings(settings: Settings, saved: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """A saved run's settings. One that was added to train.py since has the value that the run has had in effect."""
    drafter = DrafterConfig.from_json(config)
    return ADDED_SINCE | {name: getattr(drafter, name) for name in config_fields(settings)} | saved


def check_changes(settings: Settings, before: dict[str, Any]) -> None:
    """Refuse a change that could not take full effect within a run, and print the others."""
    resumes = settings.init_from == "resume"  # otherwise only the data is being prepared again
    fixed = [*DATA_SETTINGS, "seed"]
    if resumes:
        fixed += [*shape_names(settings), "optimizer", "pack_length"]
    for name in fixed:
        if not _same(getattr(settings, name), before[name]):
            advice = f"keep it at {before[name]}, or use --init_from={settings.out_dir} with another --out_dir"
            raise Refusal(f"{name} cannot change within a run: {advice}")
    if resumes:
        for name, stored in settings.changed_by_flags().items():
            if name not in OF_THE_COMMAND:
                say(f"The run goes on with {as_flags({name: getattr(settings, name)})}, in place of {stored}")


def _same(value: Any, saved: Any) -> bool:
    """JSON saves a tuple as a list."""
    return value == saved or (isinstance(value, tuple) and list(value) == saved)
