"""The drafter's shape, and how config.json spells it."""

import math
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from typing import Any

from checkpoint.engines import FULL, SLIDING, served_top_k, translate
from common.messages import Refusal, say
from model import Config
from target import Target
from target.info import TargetInfo

FORMAT = 1
UNSTATED = 0.0  # the input_embedding_scale of another trainer's config.json that has none: the target decides
DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
SCALE_KEYS = ("input_embedding_scale", "output_multiplier", "final_logit_softcapping")


@dataclass(kw_only=True)
class DrafterConfig(Config):
    """model.py's, and the rest of what config.json says. A setting of train.py fills the field of its name.

    A new drafter leaves input_embedding_scale at 1, since SGLang ignores it, and so does vLLM for DFlash 1.
    """

    num_target_layers: int
    # DFlash 2, which a selector_rank above 0 turns on
    selector_rank: int = 0
    selector_top_k: int = 16
    conv_kernel_size: int = 2
    conv_group_size: int = 16
    # ours, which other readers ignore
    shortlist: int = 0  # draft from this many first token ids and the tokens of the text; 0 for all
    codebook_mlp: int = 0  # the width of the MLPs that add to the selector's tables in training; 0 once it is saved
    target: str | None = None  # the model that it was trained for: where it was, and what it is
    target_identity: str | None = None
    trained_on: dict | None = field(default=None, compare=False)  # see evaluation/acceptance.py; no part of the shape

    def __post_init__(self) -> None:
        if self.is_causal is None and set(self.layer_types) == {SLIDING}:  # the same thing, but llama.cpp must be told
            self.is_causal = True

        taps = self.target_layer_ids
        last = self.num_target_layers - 2  # the output of the target's last layer is already normed
        _require(self.block_size >= 2, "block_size must be 2 or more")
        _require(
            bool(taps) and taps == sorted(set(taps)) and taps[0] >= 0 and taps[-1] <= last,
            f"target_layer_ids must ascend within 0 to {last}",
        )
        _require(0 <= self.mask_token_id < self.vocab_size, f"mask_token_id must be below {self.vocab_size}")
        _require(
            bool(self.layer_types) and set(self.layer_types) <= {SLIDING, FULL},
            f"layer_types must be {SLIDING} or {FULL}",
        )
        if SLIDING in self.layer_types:
            _require((self.sliding_window or 0) > 0, "sliding layers need a sliding_window")
        heads, key_heads = self.num_attention_heads, self.num_key_value_heads
        _require(
            0 < key_heads <= heads and heads % key_heads == 0, "num_key_value_heads must divide num_attention_heads"
        )
        if self.selector_rank:
            _require(self.hidden_size % self.conv_group_size == 0, "conv_group_size must divide hidden_size")
        if self.shortlist > 0:
            _require(self.selector_top_k <= self.shortlist, "selector_top_k must not exceed the shortlist")

    @classmethod
    def for_target(cls, target: Target, **choices: Any) -> "DrafterConfig":
        """Sizes that suit the target, for all that `choices` leaves out or gives as None."""
        text = target.config
        head_dim = min(128, getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)
        heads = choices.get("num_attention_heads") or min(32, text.hidden_size // head_dim)
        rope = getattr(text, "rope_parameters", None) or {}
        derived: dict[str, Any] = dict(
            _fields_from_target(target, taps=5),
            block_size=16,
            layer_types=[FULL] * 5,
            num_attention_heads=heads,
            num_key_value_heads=_key_heads(heads),
            head_dim=head_dim,
            intermediate_size=getattr(text, "intermediate_size", None) or 3 * text.hidden_size,
            rope_theta=rope.get("rope_theta", 1e6),
            final_logit_softcapping=target.logit_bound,
        )
        config = cls(**derived | {key: value for key, value in choices.items() if value is not None})
        config.check_mask_token(target)
        return config

    def check_mask_token(self, target: Target) -> None:
        if self.mask_token_id in _reserved_tokens(target):
            raise Refusal(f"mask_token_id {self.mask_token_id} is a padding or stop token: leave it as None")

    def check_native(self, action: str) -> None:
        """Refuses the action for a drafter in another layout than z-lab's: see imported.py."""

    def retargeted(self, target: Target) -> "DrafterConfig":
        """For fine-tuning on another target of the same width. Keeps the taps and the mask token where they fit."""
        self.check_native("fine-tune")
        borrowed = _fields_from_target(target, taps=len(self.target_layer_ids))
        del borrowed["hidden_size"]
        if borrowed["num_target_layers"] == self.num_target_layers:
            del borrowed["target_layer_ids"]
        if borrowed["vocab_size"] == self.vocab_size and self.mask_token_id not in _reserved_tokens(target):
            del borrowed["mask_token_id"]
        return replace(self, **borrowed, trained_on=None)

    def with_embedding_scale(self, target: TargetInfo) -> "DrafterConfig":
        """Settle a scale that config.json leaves unstated.

        Published drafters for Gemma 4 take the embeddings as that target scales them. All others take the raw rows.
        """
        if self.input_embedding_scale != UNSTATED:
            return self
        family = target.config.model_type
        if family.startswith("gemma4"):
            return replace(self, input_embedding_scale=math.sqrt(self.hidden_size))
        if family.startswith("gemma"):  # z-lab's PyTorch and MLX code disagree here
            say(
                "The drafter does not state its dflash_config.input_embedding_scale, so it gets the raw embeddings. "
                f"If it was trained on scaled ones, set that key to {math.sqrt(self.hidden_size):.6g}"
            )
        return replace(self, input_embedding_scale=1.0)

    def as_saved(self) -> "DrafterConfig":
        """With the codebooks' MLPs folded into their tables."""
        return replace(self, codebook_mlp=0)

    def as_served(self) -> "DrafterConfig":
        """As vLLM and SGLang read config.json: with no shortlist, and with a selector of a size that they take."""
        if not self.selector_rank:
            return replace(self, shortlist=0)
        return replace(self, shortlist=0, selector_top_k=served_top_k(self.selector_top_k, self.hidden_size))

    def check_fits(self, target: TargetInfo) -> None:
        needed = (self.hidden_size, self.num_target_layers, self.vocab_size)
        given = (target.config.hidden_size, target.config.num_hidden_layers, target.config.vocab_size)
        if needed != given:
            raise Refusal(
                f"the drafter is for another target, of width, depth and vocabulary {needed}, but {target.name} has "
                f"{given}: use {self.target or 'the target that it was trained for'}, or train a drafter for this one"
            )

    def note_if_trained_for_another(self, target: Target) -> None:
        if self.target_identity:
            is_same = self.target_identity == target.identity
        else:
            is_same = self.target in (None, target.name)
        if not is_same:
            other = "with other weights than it has now" if self.target == target.name else f"not for {target.name}"
            own = self.target or "another target"
            say(f"The drafter was trained for {own}, {other}: the text is exact, but tau may be lower")

    def describe(self, parameters: int) -> str:
        return (
            f"The drafter has {parameters / 1e6:,.1f}M parameters: {len(self.layer_types)} layers "
            f"({self.layer_types.count(SLIDING)} sliding), width {self.hidden_size}, MLP {self.intermediate_size}, "
            f"{self.num_attention_heads} heads and {self.num_key_value_heads} key heads of {self.head_dim}, "
            f"block {self.block_size}, target layers {self.target_layer_ids}, mask token {self.mask_token_id}"
        )

    def to_json(self) -> dict[str, Any]:
        """config.json in z-lab's layout. A field that is not named here goes at the top level."""
        top = asdict(self)

        def take(*names: str) -> dict[str, Any]:
            return {name: top.pop(name) for name in names}

        nested = take("target_layer_ids", "mask_token_id") | {"block_size": self.block_size}
        nested |= {key: value for key, value in take(*SCALE_KEYS).items() if value not in (None, 1.0, UNSTATED)}
        ours = {"format": FORMAT} | _without_none(take("target", "target_identity", "shortlist", "trained_on"))
        ours |= {key: value for key, value in take("codebook_mlp").items() if value}
        dflash2 = take(*DFLASH2_KEYS)
        if self.selector_rank:
            nested |= dflash2 | {"selector_top_k": served_top_k(self.selector_top_k, self.hidden_size)}
            if nested["selector_top_k"] != self.selector_top_k:
                ours["selector_top_k"] = self.selector_top_k
        return {
            "architectures": ["DFlash2DraftModel" if self.selector_rank else "DFlashDraftModel"],
            "model_type": "qwen3",  # the drafter's own kind of layer, whatever the target's family
            "num_hidden_layers": len(self.layer_types),
            "use_sliding_window": SLIDING in self.layer_types,  # without it, Qwen3Config drops the window
            "hidden_act": "silu",
            "tie_word_embeddings": False,
            **_without_none(top),
            "dflash_config": nested,
            "nanodflash": ours,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DrafterConfig":
        ours = stored.get("nanodflash", {})
        if ours.get("format", FORMAT) > FORMAT:
            raise Refusal("a newer nanodflash saved it: upgrade")
        names = {field.name for field in fields(cls)}
        flat = translate(stored, known=names) | ours
        flat.setdefault("target_layer_ids", spread_layers(flat.get("num_target_layers", 0), len(flat["layer_types"])))
        if not ours:
            flat.setdefault("input_embedding_scale", UNSTATED)
        required = [field.name for field in fields(cls) if field.default is field.default_factory is MISSING]
        missing = [name for name in required if name not in flat]
        if missing:
            raise Refusal(f"it is not a DFlash drafter, as its config.json lacks {', '.join(missing)}: give one")
        return cls(**{name: value for name, value in flat.items() if name in names})


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise Refusal(f"nanodflash cannot run this drafter: {rule}")


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def spread_layers(depth: int, taps: int) -> list[int]:
    """Evenly from layer 1 to layer depth - 3, as in the paper. A very shallow target gives what it has."""
    if depth < taps + 3:
        return list(range(depth - 1))[:taps]
    if taps == 1:
        return [depth // 2]
    return [round(1 + i * (depth - 4) / (taps - 1)) for i in range(taps)]


def _key_heads(heads: int) -> int:
    """A divisor of `heads`, up to a third of them. The one that a server can split over most of 8 GPUs wins."""
    divisors = [n for n in range(1, max(1, heads // 3) + 1) if heads % n == 0]
    return max(divisors, key=lambda n: (math.gcd(n, 8), n))


def _fields_from_target(target: Target, taps: int) -> dict[str, Any]:
    return dict(
        target=target.name,
        target_identity=target.identity,
        hidden_size=target.config.hidden_size,
        vocab_size=target.config.vocab_size,
        num_target_layers=target.config.num_hidden_layers,
        target_layer_ids=spread_layers(target.config.num_hidden_layers, taps),
        mask_token_id=_spare_token(target),
        max_position_embeddings=target.max_length,
    )


def _reserved_tokens(target: Target) -> set[int | None]:
    """The stop and padding tokens."""
    sources = (target.tokenizer, target.config, target.generation_config)
    return {*target.stop_ids, *(getattr(source, "pad_token_id", None) for source in sources)}


def _spare_token(target: Target) -> int:
    """A mask token: an embedding row past the tokenizer's end, else an unused special token, else a rare one."""
    size = target.config.vocab_size
    reserved = _reserved_tokens(target)
    tokenizer = target.tokenizer
    candidates = list(range(size - 1, -1, -1))
    if tokenizer is not None:
        used = f"{tokenizer.chat_template} {tokenizer.special_tokens_map}"
        unused = [token for name, token in tokenizer.get_added_vocab().items() if name not in used]
        candidates = [len(tokenizer), *sorted(unused, reverse=True), *candidates]
    return next(token for token in candidates if token < size and token not in reserved)
