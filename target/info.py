"""What a checkpoint says about itself. Reading it takes no weights."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import cached_file, is_peft_available

from common.messages import Refusal, refusing_errors

LARGE = 60e6  # layers times the square of the width


class TargetInfo:
    def __init__(self, name: str, config: Any, generation_config: Any, tokenizer: Any, base: str = "") -> None:
        check_supported(name, config)
        self.name, self.config, self.tokenizer = name, config.get_text_config(), tokenizer
        if getattr(self.config, "is_heterogeneous", False):  # Gemma 4's sizes vary, and only a layer's can be read
            self.config = self.config.per_layer_config[0]
        self.whole_config, self.base = config, base or name  # with any vision tower, and under any adapter
        self.max_length = min(_reach(rope, self.config.max_position_embeddings) for rope in ropes_of(self.config))
        stated = _listed(getattr(self.config, "eos_token_id", None))
        stops = _listed(generation_config.eos_token_id) or stated
        if tokenizer is not None:  # only added tokens: a stale id in a config can be an ordinary word
            others = [*stated, tokenizer.eos_token_id, *_end_of_turn(tokenizer)]
            stops = stops + [token for token in others if token in tokenizer.added_tokens_decoder]
        self.stop_ids: list[int] = list(dict.fromkeys(stops))

    @property
    def is_recurrent(self) -> bool:
        """Whether some layers carry a state from token to token, in place of a KV cache."""
        return "linear_attention" in (getattr(self.config, "layer_types", None) or ())

    @property
    def is_large(self) -> bool:
        """Whether it has about a billion parameters or more."""
        return self.config.num_hidden_layers * self.config.hidden_size**2 >= LARGE


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])


def _reach(rope: dict, stated: int) -> int:
    """The context length. Some configs state it as it was before RoPE was stretched, and some as it is after."""
    factor = (rope.get("rope_type") in ("yarn", "linear") and rope.get("factor")) or 1
    return max(stated, int(factor * (rope.get("original_max_position_embeddings") or stated)))


def _end_of_turn(tokenizer: Any) -> list[int]:
    """The token that the chat template puts after an answer, if any."""
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Farewell"}]
    try:
        after = tokenizer.apply_chat_template(chat, tokenize=False).split("Farewell")[1]
    except (TemplateError, ValueError, TypeError, IndexError):  # no template, or none for such a chat
        return []
    return [token for token in tokenizer.encode(after, add_special_tokens=False) if tokenizer.decode(token).strip()][:1]


def read_info(name_or_dir: str | Path) -> TargetInfo:
    """Quick, so that a target that will not do is refused before its weights are downloaded."""
    folder = Path(name_or_dir).expanduser()
    name = str(folder.resolve() if folder.is_dir() else name_or_dir)
    with refusing_errors(f"cannot load target {name}: give the folder or hub name of a model or an adapter"):
        adapter = read_json(name, "adapter_config.json")
        if adapter and not is_peft_available():
            raise Refusal(f"target {name} has an adapter: pip install peft, or merge it into its model")
        base = adapter["base_model_name_or_path"] if adapter and not _text(name, "config.json") else name
        config = AutoConfig.from_pretrained(base, trust_remote_code=False)
        rules = read_json(base, "generation_config.json")
        rules = (
            GenerationConfig(**rules) if rules else GenerationConfig.from_model_config(read_json(base, "config.json"))
        )
        tokenizer = _read_tokenizer(list(dict.fromkeys([base, name])))
    return TargetInfo(name, config, rules, tokenizer, base)


def _read_tokenizer(names: list[str]) -> Any:
    """What a later folder holds wins. A multimodal checkpoint may keep the template for its processor alone."""
    tokenizer = template = None
    for name in names:
        own = None
        if _text(name, "tokenizer_config.json") or _text(name, "tokenizer.json"):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            own = tokenizer.chat_template
        kept = (read_json(name, file).get("chat_template") for file in ("chat_template.json", "processor_config.json"))
        template = own or _text(name, "chat_template.jinja") or next(filter(None, kept), template)
    if tokenizer is not None:
        tokenizer.chat_template = template
    return tokenizer


def _text(name: str, file: str) -> str:
    path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(path).read_text("utf-8") if path else ""


def read_json(name: str, file: str) -> Any:
    return json.loads(_text(name, file) or "{}")


# ---------------------------------------------------------------------------------------------------------------------
# What a config rules out: above all what goes wrong only in long texts. check.py tries the rest on the weights.

DELTANET = ("qwen3_5_text", "qwen3_5_moe_text")  # the families whose linear attention deltanet.py restates


def quantisation_of(config: Any) -> dict:
    scheme: Any = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", {}
    )
    return scheme.to_dict() if hasattr(scheme, "to_dict") else scheme or {}


def ropes_of(text: Any) -> list[dict]:
    rope = getattr(text, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]  # Gemma has one per layer type


def check_supported(name: str, config: Any) -> None:
    text = config.get_text_config()
    mappings = (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    classes: list[Any] = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    known = {"full_attention", "sliding_attention", *(["linear_attention"] if text.model_type in DELTANET else [])}
    unknown = set(getattr(text, "layer_types", None) or ()) - known
    scheme = quantisation_of(config).get("quant_method")
    if not classes or config.is_encoder_decoder:
        reason = f"{config.model_type} is not a causal language model. Use one that is"
    elif unknown:
        reason = f"the {min(unknown)} layers of {text.model_type} have no tree pass. Use another family"
    elif not (classes[0]._can_set_attn_implementation() and hasattr(text, "max_position_embeddings")):
        reason = f"{text.model_type} does not use transformers' attention interface. Use another family"
    elif any(rope.get("rope_type") in ("dynamic", "longrope") for rope in ropes_of(text)):
        reason = "its RoPE changes with the length of a pass. Use a target with fixed RoPE scaling"
    elif getattr(text, "attention_chunk_size", None) or getattr(text, "attn_temperature_tuning", None):
        reason = f"the attention of {text.model_type} changes along a long text. Use another family"
    elif getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        reason = "its attention is bidirectional. Use a causal language model"
    elif scheme and not any(known.startswith(scheme) for known in AUTO_QUANTIZER_MAPPING):
        reason = f"it is quantised with {scheme}, which transformers cannot read. Use another checkpoint of it"
    else:
        return
    raise Refusal(f"cannot use {name} as a target: {reason}")
