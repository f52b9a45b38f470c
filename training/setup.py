"""From train.py's settings to a target, its data and a drafter."""

from dataclasses import replace
from typing import Any

import torch

from checkpoint.config import FULL, SLIDING, DrafterConfig
from checkpoint.files import read_config
from common.devices import cpu_has
from common.messages import Refusal, say
from model import Drafter
from target import Target
from target.info import TargetInfo, read_info
from target.kept import KeptStates
from training.prepare import must_write
from training.state import Progress


def training_dtype(name: str, device: torch.device) -> str:
    """On a CPU that has it natively, `auto` is bf16, which trains three times as fast as fp32."""
    return "bfloat16" if name == "auto" and device.type == "cpu" and cpu_has("avx512_bf16") else name


def load_target(settings: Any, device: torch.device, resumed: Progress | None = None) -> Target:
    target = Target.from_pretrained(settings.target, device, training_dtype(settings.dtype, device))
    target.load_weights()
    say(f"{target.name} runs on {target.device}, in {str(target.dtype).removeprefix('torch.')}")
    if resumed:
        check_same_target(target, resumed)
    return target


def drafter_config(target: Target, settings: Any, resumed: Progress | None = None) -> DrafterConfig:
    if resumed:
        return replace(DrafterConfig.from_json(resumed.config), target=target.name, target_identity=target.identity)
    if settings.init_from != "scratch":
        given = {name: value for name in ("block_size", "shortlist") if (value := getattr(settings, name)) is not None}
        return replace(read_config(settings.init_from).retargeted(target), **given)
    if (taps := settings.target_layer_ids) and max(taps) < 0:  # a shallow target gives what it has
        taps = sorted({max(0, target.config.num_hidden_layers + tap) for tap in taps})
    names = "block_size mask_token_id intermediate_size selector_rank selector_top_k shortlist"
    return DrafterConfig.for_target(
        target,
        target_layer_ids=taps,
        layer_types=[SLIDING] * settings.sliding_layers + [FULL] * (settings.layers - settings.sliding_layers),
        sliding_window=settings.sliding_window if settings.sliding_layers else None,
        **{name: getattr(settings, name) for name in names.split()},
    )


def build_drafter(target: Target, settings: Any, resumed: Progress | None = None) -> Drafter:
    """In fp32, for the optimiser to take its masters from. A resumed one's weights come with the optimiser's state."""
    torch.manual_seed(settings.seed % 2**64)
    config = drafter_config(target, settings, resumed)
    if resumed or settings.init_from == "scratch":
        return Drafter(config, target).to(target.device)
    return Drafter.from_pretrained(settings.init_from, target, config, torch.float32).train()


def keep_states(target: Target, settings: Any, resumed: Progress | None) -> None:
    if settings.keep_gib:
        target.kept = KeptStates(drafter_config(target, settings, resumed).target_layer_ids, settings.keep_gib)


def check_inputs(settings: Any, resumed: Progress | None) -> TargetInfo:
    """Whatever can be refused before the target's weights are loaded."""
    if settings.init_from not in ("scratch", "resume"):
        read_config(settings.init_from)
    # `conversations` caps the data only if it was given along with that: a recipe's own is for when there is none.
    capped = settings.data and settings.given_along_with("conversations", "data")
    settings.data_limit = resumed.settings.get("data_limit") if resumed else settings.conversations if capped else None
    if not resumed:
        must_write(settings)
    info = read_info(settings.target)
    if info.tokenizer is None:
        raise Refusal(f"{info.name} has no tokenizer to read conversations with: add its files to that folder")
    return info


def check_same_target(target: Target, resumed: Progress) -> None:
    """By what it is, not by where it lies. Early releases recorded only its shape."""
    config = DrafterConfig.from_json(resumed.config)
    config.check_fits(target)
    if config.target_identity not in (None, target.identity):
        advice = "give that target, or fine-tune for this one with --init_from=OUT_DIR and another --out_dir"
        raise Refusal(f"{target.name} has other weights than {config.target} had when the run began: {advice}")
