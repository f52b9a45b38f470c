"""Which models can be a target, as far as their config tells. check.py tries the rest on the weights.

The config is asked first because that is quick, and because some faults show only in a long text.
"""

import re
from pathlib import Path
from typing import cast

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from common.messages import Refusal

DELTANET_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")  # deltanet.py has a tree pass for their linear attention


def check_not_gguf(name_or_dir: str | Path) -> None:
    """Refuse a GGUF file, a folder whose only weights are such files, and a hub name such as owner/model-GGUF:Q8_0."""
    path = Path(name_or_dir).expanduser()
    if path.is_dir():
        suffixes = {file.suffix.lower() for file in path.glob("*")}
        is_gguf = ".gguf" in suffixes and not suffixes & {".safetensors", ".bin"}
    elif path.is_file():
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"  # Ollama's files have no suffix
    else:
        is_gguf = bool(re.search(r"[-_.]gguf(:\w+)?$", path.name.lower()))
    if is_gguf:
        raise Refusal(f"{name_or_dir} is in llama.cpp's GGUF format: give the safetensors checkpoint it was made from")


def check_supported(name: str, config: PreTrainedConfig) -> None:
    text_config = config.get_text_config()
    family = text_config.model_type
    model_class = _model_class(config)
    unknown_layers = _layer_types_without_tree_pass(text_config)
    quant_method = quantisation_of(config).get("quant_method")

    if model_class is None or config.is_encoder_decoder:
        reason = f"{config.model_type} is not a causal language model. Use one that is"
    elif unknown_layers:
        reason = f"the {min(unknown_layers)} layers of {family} have no tree pass. Use another family"
    elif not model_class._can_set_attn_implementation() or not hasattr(text_config, "max_position_embeddings"):
        reason = f"{family} does not use transformers' attention interface. Use another family"
    elif any(getattr(text_config, key, None) for key in ("attention_chunk_size", "attn_temperature_tuning")):
        reason = f"the attention of {family} changes along a long text. Use another family"
    elif getattr(text_config, "use_bidirectional_attention", None) in (True, "all"):
        reason = "its attention is bidirectional. Use a causal language model"
    elif not quant_method and "group_size" in (getattr(config, "quantization", None) or ()):
        reason = "it is quantised with MLX, which transformers cannot read. Use the checkpoint that it was made from"
    elif quant_method and not any(known.startswith(quant_method) for known in AUTO_QUANTIZER_MAPPING):
        reason = f"it is quantised with {quant_method}, which transformers cannot read. Use another checkpoint of it"
    else:
        return
    raise Refusal(f"cannot use {name} as a target: {reason}")


def quantisation_of(config: PreTrainedConfig) -> dict:
    """The quantisation config as a dict, which is empty if the model is not quantised."""
    for holder in (config, config.get_text_config()):
        settings = getattr(holder, "quantization_config", None)
        if settings:
            return settings if isinstance(settings, dict) else settings.to_dict()
    return {}


def ropes_of(text_config: PreTrainedConfig) -> list[dict]:
    """The RoPE parameters: one dict, or one for each layer type as in Gemma."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    per_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return per_layer_type or [parameters]


def _model_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in mapping:
            return cast(type[PreTrainedModel], mapping[type(config)])
    return None


def _layer_types_without_tree_pass(text_config: PreTrainedConfig) -> set[str]:
    supported = {"full_attention", "sliding_attention"}
    if text_config.model_type in DELTANET_FAMILIES:
        supported.add("linear_attention")
    return set(getattr(text_config, "layer_types", None) or ()) - supported
