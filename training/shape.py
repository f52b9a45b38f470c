"""From train.py's settings to a drafter: a new one, a resumed one, or one that starts from init_from.

A setting that has the name of a field of DrafterConfig fills that field. So a fork that adds a field names it in those
two places, and nowhere else.
"""

from dataclasses import fields, replace
from typing import Any

import torch

from checkpoint.config import FULL, SLIDING, DrafterConfig
from checkpoint.drafter import new_drafter
from checkpoint.files import read_config, read_weights
from common.messages import Refusal, say
from configurator import Settings, as_flags
from model import Drafter
from target import Target

LAYER_SETTINGS = ("layers", "sliding_layers")  # these two make DrafterConfig.layer_types
# In fine-tuning these are the drafter's own unless they are given. A fork's new field is not among them.
INHERITED = (
    *LAYER_SETTINGS, "block_size", "sliding_window", "target_layer_ids", "mask_token_id", "intermediate_size",
    "selector_rank", "selector_top_k", "codebook_mlp", "shortlist", "is_causal", "num_key_value_heads",
)  # fmt: skip


def config_fields(settings: Settings) -> list[str]:
    """The settings that fill the field of the same name. `target` is not one: the loaded target names itself."""
    return [field.name for field in fields(DrafterConfig) if hasattr(settings, field.name) and field.name != "target"]


def shape_names(settings: Settings) -> list[str]:
    """All the settings that decide the drafter's config."""
    return [*LAYER_SETTINGS, *config_fields(settings)]


def drafter_config(target: Target, settings: Settings, saved: dict[str, Any] | None = None) -> DrafterConfig:
    """`saved` is the config.json of a run that resumes."""
    if saved:
        return replace(DrafterConfig.from_json(saved), target=target.name, target_identity=target.identity)
    if settings.init_from != "scratch":
        return _fine_tuning_config(target, settings)
    choices = {name: getattr(settings, name) for name in config_fields(settings)}
    choices["target_layer_ids"] = _tapped_layers(target, settings.target_layer_ids)
    choices["layer_types"] = _layer_types(settings.layers, settings.sliding_layers)
    if not settings.sliding_layers:
        choices["sliding_window"] = None
    return DrafterConfig.for_target(target, **choices)


def build_drafter(target: Target, settings: Settings, saved: dict[str, Any] | None, quiet: bool) -> Drafter:
    """In fp32, for the optimiser to take its master weights from. A resumed run loads its weights with its state."""
    torch.manual_seed(settings.seed % 2**64)
    drafter = new_drafter(drafter_config(target, settings, saved), target)
    if drafter.config.selector_rank:
        drafter.soft_selector = settings.soft_selector
    if not saved and settings.init_from != "scratch":
        weights = read_weights(settings.init_from, like=drafter.state_dict(), allow_missing=True)
        fresh = drafter.load_state_dict(weights, strict=False).missing_keys
        if fresh and not quiet:
            say(f"These are not in {settings.init_from}, and start fresh: {', '.join(fresh)}")
    return drafter.to(target.device)


def _layer_types(layers: int, sliding_layers: int) -> list[str]:
    if sliding_layers > layers:
        raise Refusal(f"sliding_layers is {sliding_layers}: give at most layers, which is {layers}")
    return [SLIDING] * sliding_layers + [FULL] * (layers - sliding_layers)


def _tapped_layers(target: Target, layer_ids: list[int] | None) -> list[int] | None:
    """Negative ids count from the end. A shallow target gives the layers that it has."""
    if layer_ids and max(layer_ids) < 0:
        return sorted({max(0, target.config.num_hidden_layers + layer_id) for layer_id in layer_ids})
    return layer_ids


# ---------------------------------------------------------------------------------------------------------------------
# Fine-tuning. The drafter keeps its own shape, but for the settings that are given. These may add tensors, and may not
# drop or resize any.


def adopt_shape(target: Target, settings: Settings) -> None:
    """Make the settings describe the drafter that is fine-tuned, since the run records them."""
    actual = _shape_of(_fine_tuning_config(target, settings), settings)
    asked = _asked_for(target, settings)
    settings.update({name: value for name, value in actual.items() if name not in asked and value is not None})


def _fine_tuning_config(target: Target, settings: Settings) -> DrafterConfig:
    start = read_config(settings.init_from).retargeted(target).with_embedding_scale(target)
    asked = _asked_for(target, settings)
    config = _reshaped(start, asked, settings)
    config.check_mask_token(target)
    lost = _lost_tensors(start, config, target)
    if lost:
        own = _shape_of(start, settings)
        changed = [name for name in asked if asked[name] != own[name]]
        raise Refusal(
            f"{as_flags({name: asked[name] for name in changed})} would drop or resize {lost[0]} of "
            f"{settings.init_from}: keep its shape with {as_flags({name: own[name] for name in changed})}, "
            "or train from scratch"
        )
    return config


def _asked_for(target: Target, settings: Settings) -> dict[str, Any]:
    """The shape settings that are given, and a fork's own where train.py has another default than the field."""
    defaults = {field.name: field.default for field in fields(DrafterConfig)}
    asked = {}
    for name in shape_names(settings):
        value = getattr(settings, name)
        is_a_forks = name not in INHERITED and value != defaults[name]
        if value is not None and (settings.given(name) or is_a_forks):
            asked[name] = _tapped_layers(target, value) if name == "target_layer_ids" else value
    return asked


def _shape_of(config: DrafterConfig, settings: Settings) -> dict[str, Any]:
    """A config, in the words of train.py's settings."""
    shape = {name: getattr(config, name) for name in config_fields(settings)}
    return shape | {"layers": len(config.layer_types), "sliding_layers": config.layer_types.count(SLIDING)}


def _reshaped(start: DrafterConfig, asked: dict[str, Any], settings: Settings) -> DrafterConfig:
    own = _shape_of(start, settings)
    changes = {name: value for name, value in asked.items() if name not in LAYER_SETTINGS}
    layers = asked.get("layers", own["layers"])
    sliding_layers = asked.get("sliding_layers", min(layers, own["sliding_layers"]))
    if (layers, sliding_layers) != (own["layers"], own["sliding_layers"]):
        changes["layer_types"] = _layer_types(layers, sliding_layers)
        if own["sliding_layers"] == own["layers"] and start.is_causal:  # which only spelt out the default
            changes.setdefault("is_causal", None)
    if sliding_layers and start.sliding_window is None:
        changes["sliding_window"] = settings.sliding_window
    return replace(start, **changes)


def _lost_tensors(start: DrafterConfig, changed: DrafterConfig, target: Target) -> list[str]:
    with torch.device("meta"):
        before = new_drafter(start, target).state_dict()
        after = new_drafter(changed, target).state_dict()
    return [name for name, tensor in before.items() if name not in after or after[name].shape != tensor.shape]
