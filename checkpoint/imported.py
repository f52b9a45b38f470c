"""Drafters in the layouts of speculators and DeepSpec, which have z-lab's layers and tensor names.

They are read for decoding. z-lab's layout cannot spell what they add, so they are never trained or saved here.
"""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from checkpoint.config import DFLASH2_KEYS, DrafterConfig
from checkpoint.engines import FULL, SLIDING
from common.messages import Refusal, say
from target.info import TargetInfo

MARKOV_TOP_K = 256  # the tokens of a slot that a tree ranks again by DSpark's Markov head
SUCCESSORS = "candidate_selector.markov_w2.weight"
UNUSED_TENSORS = ("embed_tokens.", "verifier_lm_head.", "verifier_norm.", "confidence_head.", "t2d")

# What speculators takes for a key that is absent, in each of its kinds of drafter that we run.
SPECULATORS_DFLASH = dict(
    block_size=8, draft_vocab_size=32000, sample_from_anchor=False, sliding_window_non_causal=False
)
SPECULATORS = {
    "dflash": SPECULATORS_DFLASH,
    "dflash2": SPECULATORS_DFLASH | dict(sliding_window_non_causal=True, selector_rank=256),
    "dspark": SPECULATORS_DFLASH | dict(sample_from_anchor=True, markov_rank=256),
}
# Its keys that go on to DrafterConfig as they are, to be honoured or refused there.
PASSED_ON = {
    "block_size", "mask_token_id", "target_hidden_size", "draft_vocab_size", "sample_from_anchor", "markov_rank",
    "markov_head_type", "quantization_config", *DFLASH2_KEYS,
}  # fmt: skip
# And those that change no guess. The confidence head only tells a busy server where to cut a chain short.
INERT = {
    "architectures", "auto_map", "dtype", "torch_dtype", "tie_word_embeddings", "transformers_version",
    "speculators_model_type", "speculators_version", "max_anchors", "enable_confidence_head",
    "confidence_head_with_markov",
}  # fmt: skip


@dataclass(kw_only=True)
class ImportedConfig(DrafterConfig):
    """Here too, block_size is one more than the number of guesses."""

    layout: str  # "speculators" or "DeepSpec"
    sample_from_anchor: bool = False  # the anchor's own row guesses the next token, so the block runs a row fewer
    draft_vocab_size: int | None = None  # the rows of a head of its own; None if it borrows the target's
    markov_rank: int = 0  # above 0 for DSpark, whose Markov head stands in the selector's place

    def __post_init__(self) -> None:
        if self.draft_vocab_size == self.vocab_size:
            self.draft_vocab_size = None
        if self.markov_rank:
            self.selector_rank = self.markov_rank
            self.selector_top_k = min(MARKOV_TOP_K, self.draft_vocab_size or self.vocab_size)
        if self.is_dflash2 and (self.sample_from_anchor or self.draft_vocab_size):
            raise Refusal("nanodflash does not run DFlash 2 with sample_from_anchor or draft_vocab_size: use another")
        super().__post_init__()

    @property
    def is_dflash2(self) -> bool:
        return bool(self.selector_rank and not self.markov_rank)

    def check_fits(self, target: TargetInfo) -> None:
        """speculators does not record the target's depth, so num_target_layers is the least that has the taps."""
        depth = self.num_target_layers
        if self.layout == "speculators":
            if depth == target.config.num_hidden_layers + 1:
                raise Refusal(
                    f"its aux_hidden_state_layer_ids tap the last layer of {target.name}: use another drafter"
                )
            depth = max(depth, target.config.num_hidden_layers)
        DrafterConfig.check_fits(replace(self, num_target_layers=depth), target)

    def check_native(self, action: str) -> NoReturn:
        raise Refusal(
            f"nanodflash cannot {action} a drafter in the layout of {self.layout}, only decode with it: "
            "use one that train.py wrote, or another in z-lab's layout"
        )

    def our_weights(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Less the frozen copies of the target's tensors and the confidence head, and by extensions/'s names."""
        weights = {
            name.replace("markov_head.", "candidate_selector."): tensor
            for name, tensor in stored.items()
            if not name.startswith(UNUSED_TENSORS)
        }
        offsets = weights.pop("d2t", None)  # from the number of a row of its head to that row's token
        if not self.draft_vocab_size:
            weights.pop("lm_head.weight", None)
            return weights

        rows = torch.arange(self.draft_vocab_size)
        tokens = offsets.long() + rows if offsets is not None and offsets.shape == rows.shape else None
        if tokens is None or tokens.min() < 0 or tokens.max() >= self.vocab_size:
            raise Refusal("the drafter has no d2t that maps its draft_vocab_size rows to tokens: copy it again")
        weights["head_tokens"] = tokens
        successors = weights.get(SUCCESSORS)
        if successors is not None and len(successors) == len(tokens):  # the tree looks them up by token
            by_token = successors.new_zeros(self.vocab_size, successors.shape[1])
            weights[SUCCESSORS] = by_token.index_copy(0, tokens, successors)
        return weights


def config_from_json(stored: dict[str, Any]) -> DrafterConfig:
    """In whichever layout. One that is neither of these two is read as z-lab's, which refuses other kinds by name."""
    if stored.get("speculators_model_type") in SPECULATORS and "transformer_layer_config" in stored:
        flat = _from_speculators(stored)
    elif stored.get("architectures") == ["Qwen3DSparkModel"]:
        flat = _from_deepspec(stored)
    else:
        return DrafterConfig.from_json(stored)

    if flat["sample_from_anchor"] and "block_size" in flat:  # they count the rows that run
        flat["block_size"] += 1
    flat.setdefault("head_dim", flat.get("hidden_size", 0) // (flat.get("num_attention_heads") or 1))
    flat.setdefault("input_embedding_scale", 1.0)  # the raw rows, whatever the target's family
    flat["architectures"] = None
    return ImportedConfig.from_json(flat)


def _from_speculators(stored: dict[str, Any]) -> dict[str, Any]:
    top: dict[str, Any] = SPECULATORS[stored["speculators_model_type"]] | stored
    layers = top.pop("transformer_layer_config")  # they are Qwen3's, even where its model_type says llama
    verifier = (top.pop("speculators_config", None) or {}).get("verifier") or {}
    is_bidirectional = top.pop("sliding_window_non_causal")
    states = top.pop("aux_hidden_state_layer_ids", None)  # places in hidden_states, where 0 is the embedding
    if not states or states != sorted(set(states)) or states[0] < 1:
        raise Refusal(f"nanodflash needs its aux_hidden_state_layer_ids to ascend from 1 or more, not {states}")
    for key in sorted(top.keys() - PASSED_ON - INERT):
        say(f"nanodflash ignores the drafter's {key}, which it does not know: tau may be lower")
    return {
        **layers,
        **{key: top[key] for key in top.keys() & PASSED_ON},
        "layout": "speculators",
        "target": verifier.get("name_or_path"),
        "target_layer_ids": [state - 1 for state in states],
        "num_target_layers": states[-1] + 1,
        "layer_types": layers.get("layer_types") or [FULL] * layers.get("num_hidden_layers", 0),
        "is_causal": False if is_bidirectional else None,
    }


def _from_deepspec(stored: dict[str, Any]) -> dict[str, Any]:
    if SLIDING in (stored.get("layer_types") or ()):  # its trainer writes none, and would not mask them
        raise Refusal(f"nanodflash does not run DeepSpec's layer_types with {SLIDING}: use a drafter without that")
    return {"sample_from_anchor": True} | stored | {"layout": "DeepSpec"}
