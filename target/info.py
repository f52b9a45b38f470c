"""What a checkpoint says about itself: its sizes, tokenizer, stop tokens and context length. No weights are read."""

import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file, is_peft_available

from common.messages import Refusal, refusing_errors
from target.stops import eos_ids, find_stop_ids
from target.supported import check_not_gguf, check_supported, ropes_of

LARGE = 60e6  # layers times the square of the width, in a model of about a billion parameters

T = TypeVar("T")


class overridable_property(Generic[T]):
    """A property that is computed at every read until a value is assigned to it. `del` undoes the assignment."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self.getter = getter

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return self.getter(instance)  # with no __set__, Python prefers the instance's own attribute


class TargetInfo:
    """Its properties read the configs each time, so an edit to a config takes effect."""

    def __init__(
        self, name: str, config: PreTrainedConfig, generation_config: GenerationConfig, tokenizer: Any, base: str = ""
    ) -> None:
        check_supported(name, config)
        self.name = name
        self.base = base or name  # if `name` is an adapter, the model under it
        self.tokenizer = tokenizer  # None if the checkpoint has none
        # A stand-in that holds the configs. Target puts the loaded model in its place.
        self._model: Any = SimpleNamespace(config=config, generation_config=generation_config)
        self._eos_ids_at_load = eos_ids(generation_config)
        self._stop_ids_at_load = find_stop_ids(self.config, generation_config, tokenizer)

    @property
    def whole_config(self) -> Any:
        """The config of the whole model, with any vision tower."""
        return self._model.config

    @property
    def generation_config(self) -> GenerationConfig:
        return self._model.generation_config

    @overridable_property
    def config(self) -> Any:
        """The config of the language model."""
        text_config = self.whole_config.get_text_config()
        if getattr(text_config, "is_heterogeneous", False):  # Gemma 4's sizes vary, and only a layer's can be read
            return text_config.per_layer_config[0]
        return text_config

    @overridable_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a text. Once the generation config's `eos_token_id` is edited, it alone counts."""
        current = eos_ids(self.generation_config)
        return self._stop_ids_at_load if current == self._eos_ids_at_load else current

    @overridable_property
    def max_length(self) -> int:
        """The context length, in tokens."""
        config = self.config
        return min(_context_length(rope, config.max_position_embeddings) for rope in ropes_of(config))

    @property
    def is_recurrent(self) -> bool:
        """Whether some layers carry a state from token to token, in place of a KV cache."""
        return "linear_attention" in (getattr(self.config, "layer_types", None) or ())

    @property
    def is_large(self) -> bool:
        """Whether the model has about a billion parameters or more."""
        return self.config.num_hidden_layers * self.config.hidden_size**2 >= LARGE


def _context_length(rope: dict, stated_length: int) -> int:
    """`stated_length` is max_position_embeddings. Where RoPE is stretched, it may be the length before or after that.

    longrope and dynamic RoPE switch to other frequencies for a whole pass, as soon as one of its tokens lies past a
    threshold. A tree's deepest node would then change the logits of all the others, so the context ends there.
    """
    original_length = rope.get("original_max_position_embeddings") or stated_length
    if rope.get("rope_type") == "longrope":
        return min(original_length, stated_length)
    if rope.get("rope_type") == "dynamic":
        return stated_length
    factor = 1
    if rope.get("rope_type") in ("yarn", "linear"):
        factor = rope.get("factor") or 1
    return max(stated_length, int(factor * original_length))


def read_info(name_or_dir: str | Path) -> TargetInfo:
    """Read a model's or an adapter's small files, so that a bad target is refused before its weights are downloaded."""
    folder = Path(name_or_dir).expanduser()
    name = str(folder.resolve() if folder.is_dir() else name_or_dir)
    with refusing_errors(f"cannot load target {name}: give the folder or hub name of a model or an adapter"):
        check_not_gguf(name)
        base = _base_model(name)
        config = AutoConfig.from_pretrained(base, trust_remote_code=False)
        generation_config = _read_generation_config(base)
        tokenizer = _read_tokenizer([name] if base == name else [base, name])
    return TargetInfo(name, config, generation_config, tokenizer, base)


def _base_model(name: str) -> str:
    """Where the model's own weights are: in `name`, unless that holds only an adapter."""
    adapter_config = read_json(name, "adapter_config.json")
    if not adapter_config:
        return name
    if not is_peft_available():
        raise Refusal(f"target {name} has an adapter: pip install peft, or merge it into its model")
    if _read_text(name, "config.json"):
        return name
    return adapter_config["base_model_name_or_path"]


def _read_generation_config(name: str) -> GenerationConfig:
    settings = read_json(name, "generation_config.json")
    if settings:
        return GenerationConfig(**settings)
    return GenerationConfig.from_model_config(read_json(name, "config.json"))  # where old checkpoints keep them


def _read_tokenizer(names: list[str]) -> PreTrainedTokenizerBase | None:
    """The last tokenizer and the last chat template that these checkpoints hold: an adapter's beat its base's."""
    tokenizer = None
    template = None
    for name in names:
        tokenizer_template = None
        if _read_text(name, "tokenizer_config.json") or _read_text(name, "tokenizer.json"):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            tokenizer_template = tokenizer.chat_template
        template = tokenizer_template or _read_separate_template(name) or template
    if tokenizer is not None:
        tokenizer.chat_template = template
    return tokenizer


def _read_separate_template(name: str) -> str | None:
    """A chat template that no tokenizer has loaded. A multimodal checkpoint may keep it for its processor alone."""
    return (
        _read_text(name, "chat_template.jinja")
        or read_json(name, "chat_template.json").get("chat_template")
        or read_json(name, "processor_config.json").get("chat_template")
    )


def _read_text(name: str, file: str) -> str:
    """A file of a checkpoint in a folder or on the hub. Empty if there is no such file."""
    path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(path).read_text("utf-8") if path else ""


def read_json(name: str, file: str) -> Any:
    return json.loads(_read_text(name, file) or "{}")
