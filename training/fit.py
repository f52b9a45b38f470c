"""The settings that train.py leaves at FIT: chosen for the device, the target and the data.

They come in groups that were tuned together. A group is fitted only if none of its settings is given, whether by a
flag, by a config file or by a value in train.py. Otherwise, and with --fit=False, its FIT settings have the values
below, which are those of the DFlash paper wherever the paper has one.
"""

import json
import math
import runpy
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.messages import say
from configurator import Settings, Unset
from data.pack import Corpus
from data.read import SETTINGS
from target import Target

SHAPE = dict(
    block_size=None, layers=5, sliding_layers=0, sliding_window=2048, target_layer_ids=None, intermediate_size=None,
    selector_rank=0, selector_top_k=16, codebook_mlp=256, shortlist=None,
)  # fmt: skip
LOSS = dict(gamma=7.0, dpace=False, kl_weight=0.0, teacher_temperature=1.0, soft_selector=False, cap_weight=0.0)
OPTIMIZER = dict(optimizer="adamw", muon_steps=5, learning_rate=6e-4, codebook_boost=1.0, warmup=0.04, weight_decay=0.0)
STEP = dict(rows_per_step=32, pack_length=None, max_anchors=512, keep_gib=0.0)
WRITING = dict(conversations=2000, max_new_tokens=512)
EVALUATION = dict(eval_prompts=32, eval_tokens=128)
LENGTH = dict(epochs=6.0)

FIT: Any = Unset({**SHAPE, **LOSS, **OPTIMIZER, **STEP, **WRITING, **EVALUATION, **LENGTH})

RECIPES = {"cuda": "config/dflash2.py", "other": "config/cpu.py"}  # by the kind of device
STEPS = 2000  # a run with fewer steps would do better with smaller ones, and a laptop has time for about this many


def is_edited(settings: Settings, name: str) -> bool:
    """Whether train.py has a value for a setting that it could leave open, with FIT or None."""
    left_open = FIT if name in FIT.fallbacks else None
    return settings.default(name) is not left_open


def is_given(settings: Settings, name: str) -> bool:
    return settings.given(name) or is_edited(settings, name)


def fit_to_device(settings: Settings, target: Target) -> None:
    """Take whole groups from the recipe for this kind of device."""
    on_gpu = target.device.type == "cuda"
    groups: list[Iterable[str]] = []
    if not on_gpu:
        groups += [STEP, EVALUATION]
    if not on_gpu and not settings.data:
        groups += [WRITING]
    takes_convolutions = target.config.hidden_size % 16 == 0  # the recipes are for DFlash 2
    if settings.init_from == "scratch" and takes_convolutions and _may_fit(settings, SHAPE):
        groups += [SHAPE, LOSS, OPTIMIZER]  # a recipe's loss and optimiser were tuned for its shape

    file = RECIPES["cuda" if on_gpu else "other"]
    recipe = runpy.run_path(str(Path(__file__).parents[1] / file))
    names = [name for group in groups if _may_fit(settings, group) for name in group]
    _apply(settings, {name: recipe[name] for name in names if name in recipe}, f"From {file}, for this device")


def fit_to_written(settings: Settings) -> None:
    """Go on with the conversations in out_dir, which a server or another kind of device may have written."""
    folder = Path(settings.out_dir, "conversations")
    if settings.data or not _may_fit(settings, ["max_new_tokens"]):
        return
    with suppress(OSError, ValueError, KeyError, TypeError):  # there are none, or the writer will report the damage
        written_with = json.loads((folder / SETTINGS).read_bytes())
        _apply(settings, {"max_new_tokens": int(written_with["max_new_tokens"])}, f"As in {folder}")


def fit_to_data(settings: Settings, target: Target, corpus: Corpus, ranks: int) -> None:
    """Aim at STEPS steps: fewer epochs where there is no GPU, and fewer rows a step where there is little data."""
    rows = len(corpus.rows(settings.seed, 0, settings.pack_length))
    fitted = {"epochs": settings.epochs}
    if target.device.type != "cuda" and _may_fit(settings, ["epochs", "max_iters", "max_minutes"]):
        affordable = max(1.0, STEPS * ranks / rows)
        fitted["epochs"] = round(min(settings.epochs, affordable), 1)
    if _may_fit(settings, ["rows_per_step", "max_iters"]):
        rows_per_rank = math.ceil(fitted["epochs"] * rows / ranks) // STEPS
        fitted["rows_per_step"] = max(ranks, min(settings.rows_per_step, rows_per_rank * ranks))
    _apply(settings, fitted, "For this much data")


def as_flags(values: dict[str, Any]) -> str:
    return " ".join(f"--{name}={value}" for name, value in values.items())


def _may_fit(settings: Settings, group: Iterable[str]) -> bool:
    return settings.fit and not any(is_given(settings, name) for name in group)


def _apply(settings: Settings, fitted: dict[str, Any], source: str) -> None:
    changes = {name: value for name, value in fitted.items() if value != getattr(settings, name)}
    if changes:
        settings.update(changes)
        say(f"{source}: {as_flags(changes)}")
