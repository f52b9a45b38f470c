"""Other programs' dialects of the drafter's config.json: what trainers write, and what serving engines need.

A key that is read wrongly leaves the text right and halves tau. So each one is honoured, or refused by name.
"""

from collections.abc import Iterator
from typing import Any

from common.messages import Refusal, say

SLIDING, FULL = "sliding_attention", "full_attention"

# Keys that ask for a computation that model.py does not have, each with the values at which it asks for nothing.
NEUTRAL: dict[str, tuple] = {
    # activations, biases and norms
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("silu", "swish"),
    "mlp_bias": (False,),
    "use_gemma_norm": (False,),
    "fc_norm": (False,),
    "logit_scale": (1,),
    # RoPE
    "rope_type": ("default", "yarn", "linear", "llama3"),
    "partial_rotary_factor": (1,),
    "is_neox_style": (True,),
    "rope_is_neox_style": (True,),
    "rope_interleave": (False,),
    "full_attention": (),  # RoPE by type of layer
    "sliding_attention": (),
    # attention
    "attention_value_scale": (1,),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "attention_k_eq_v": (False,),
    "attn_logit_softcapping": (0,),
    # other kinds of drafter
    "sample_from_anchor": (False,),
    "shift_label": (False,),
    "markov_rank": (0,),
    "markov_head_type": ("vanilla",),
    "dspark_bonus_anchor": (False,),
    "num_experts": (0,),
    "use_aux_hidden_state": (True,),
    "projector_type": ("dflash", "dflash2"),
    "speculators_model_type": (),  # imported.py has taken the kinds that we run
    "quantization_config": (),
}
TRANSLATED = {"causal", "causal_head", "use_swa", "swa_window_size"}  # other spellings of fields that we have
# The targets whose layers llama.cpp can tap, of those that we run.
LLAMA_CPP_TAPS = ("llama", "mistral", "mixtral", "qwen3", "gemma4", "gpt_oss", "granite")


def translate(stored: dict[str, Any], known: set[str]) -> dict[str, Any]:
    """The config as one flat dict in our own spelling. `known` are the fields of DrafterConfig."""
    nested = stored.get("dflash_config") or {}
    rope = {**(stored.get("rope_parameters") or {}), **(stored.get("rope_scaling") or {})}
    rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type", "default")
    flat = {key: value for part in (stored, rope, nested) for key, value in part.items() if value is not None}
    flat.setdefault("head_dim", 128)

    is_drafter = nested or "speculators_model_type" in flat or "num_target_layers" in flat
    if is_drafter:  # otherwise the keys that it lacks make a clearer refusal
        _check_keys(flat, nested, known)

    depth = flat.get("num_hidden_layers", 0)
    first_sliding = flat.get("max_window_layers", 28) if flat.get("use_sliding_window") else depth  # as in Qwen3Config
    flat.setdefault("layer_types", [SLIDING if i >= first_sliding else FULL for i in range(depth)])
    if "causal" in flat:
        flat.setdefault("is_causal", bool(flat["causal"]))
    if flat.get("causal_head"):  # JetSpec's spelling
        flat.setdefault("is_causal", True)
    if flat.get("use_swa") and SLIDING not in flat["layer_types"]:  # all layers slide, and stay bidirectional
        flat["layer_types"] = [SLIDING] * depth
        flat.setdefault("is_causal", False)
    flat["sliding_window"] = flat.get("swa_window_size", flat.get("sliding_window"))

    rope.pop("rope_theta", None)
    if rope["rope_type"] in ("yarn", "llama3"):  # fine-tuning takes the new target's max_position_embeddings
        rope.setdefault("original_max_position_embeddings", flat.get("max_position_embeddings", 32768))
    flat["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    return flat


def _check_keys(flat: dict[str, Any], nested: dict[str, Any], known: set[str]) -> None:
    """Refuse a key that asks for what model.py does not have, and name any unknown one in dflash_config."""
    neutral = NEUTRAL | {
        "no_rope_layers": ([1] * flat.get("num_hidden_layers", 0), []),
        "target_hidden_size": (flat.get("hidden_size"),),
        "draft_vocab_size": (flat.get("vocab_size"),),
        "query_pre_attn_scalar": (flat["head_dim"],),
        "architectures": tuple([name] for name in flat.get("architectures", ()) if "DFlash" in name),
    }
    if SLIDING in flat.get("layer_types", ()) and not flat.get("use_swa"):
        neutral["use_sliding_window"] = (True,)  # readers disagree on sliding layers that have no window
    for key, values in neutral.items():
        if key in flat and key not in known and flat[key] not in values:  # a fork may have added it as a field
            raise Refusal(f"nanodflash does not run its {key}={flat[key]!r:.60}: use a drafter without that")
    for key in sorted(nested.keys() - known - neutral.keys() - TRANSLATED):
        say(f"nanodflash ignores the drafter's dflash_config.{key}, which it does not know: tau may be lower")


def served_top_k(top_k: int, width: int) -> int:
    """The nearest selector that all engines take: SGLang needs a power of two, and llama.cpp k * (k + 1) <= width."""
    powers_of_two = [2**power for power in range(top_k.bit_length())]
    return max(k for k in powers_of_two if k * (k + 1) <= width)


def engine_notes(stored: dict[str, Any], family: str) -> Iterator[str]:
    """Where llama.cpp will not run a drafter as it was trained."""
    if not family.startswith(LLAMA_CPP_TAPS):
        yield f"llama.cpp cannot run this drafter: it does not tap the layers of a {family} target"
    elif len(set(stored["layer_types"])) > 1 and "is_causal" not in stored:
        yield (
            "llama.cpp will run this drafter under another mask, so its tau may be lower there: its sliding layers "
            "are causal and its full layers are not, and llama.cpp has one flag for all. To serve there, train with "
            "--is_causal=False"
        )
