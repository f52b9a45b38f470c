"""A Llama or Qwen3 target and its tokenizer, in the files that MNN's runtime reads."""

import json
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from target import Target
from target.card import Card
from target.messages import Refusal
from tools.mnn_convert import CachedAttention, write_module

ADVICE = "export it with MNN's llmexport.py --dflash_path, as in docs/mnn.md, and give that folder as --folder"


class TargetGraph(nn.Module):
    """transformers' own layers around MNN's attention."""

    def __init__(self, target: Target, layer_ids: list[int]) -> None:
        super().__init__()
        self.body, self.head, self.layer_ids = target.body, target.head, layer_ids

    def forward(self, embeddings: Tensor, mask: Tensor, positions: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """Logits from position `first` on, and the tapped states [1, S, K*H]."""
        x = embeddings.reshape(1, -1, self.body.config.hidden_size)
        rotary = self.body.rotary_emb
        # the converter's JSON keeps six decimals, so the frequencies go through it a million times larger
        angles = (positions[..., None].float() * 1e-6) * (rotary.inv_freq.repeat(2) * 1e6)
        rope = angles.cos() * rotary.attention_scaling, angles.sin() * rotary.attention_scaling
        outputs = []
        for layer in self.body.layers:
            x = x + self._attend(layer.self_attn, layer.input_layernorm(x), rope, mask)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
            outputs.append(x)
        logits = self.head(self.body.norm(x[:, first.long() :]))
        return logits, torch.cat([outputs[i] for i in self.layer_ids], dim=-1)

    def _attend(self, attention: Any, x: Tensor, rope: tuple[Tensor, Tensor], mask: Tensor) -> Tensor:
        queries, keys, values = (
            projection(x).reshape(1, -1, projection.out_features // attention.head_dim, attention.head_dim)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if hasattr(attention, "q_norm"):  # Qwen3
            queries, keys = attention.q_norm(queries), attention.k_norm(keys)
        queries, keys = apply_rotary_pos_emb(queries, keys, *rope, unsqueeze_dim=2)
        return attention.o_proj(CachedAttention.apply(queries, keys, values, mask))


def check_target(card: Card, whole: bool) -> None:
    """Before the weights load: MNN must be able to verify with it, and we to write it if the export is `whole`."""
    name, config = card.name, card.config
    if "linear_attention" in (getattr(config, "layer_types", None) or []):
        raise Refusal(f"MNN cannot take a rejected draft out of the recurrent layers of {name}: use sample.py")
    if not whole:
        return
    if config.model_type not in ("llama", "qwen3"):
        raise Refusal(f"only Llama and Qwen3 targets are written here, and this is {config.model_type}: {ADVICE}")
    if getattr(config, "sliding_window", None):
        raise Refusal(f"{name} has sliding windows: {ADVICE}")


def write_target(folder: Path, target: Target, layer_ids: list[int], bits: int) -> dict[str, Any]:
    """Returns the target's entries for config.json."""
    config = target.config
    if target.tokenizer is None:
        raise Refusal(f"{target.name} has no tokenizer, and MNN needs one: add its files to that folder")
    (folder / "tokenizer.mtok").write_bytes(pack_tokenizer(target.tokenizer, target.stop_ids))
    target.embedding.weight.bfloat16().view(torch.int16).numpy().tofile(folder / "embeddings_bf16.bin")
    sizes = {"hidden_size": config.hidden_size, "layer_nums": config.num_hidden_layers, "attention_mask": "float"}
    (folder / "llm_config.json").write_text(json.dumps(sizes, indent=2) + "\n")

    inputs = {
        "input_ids": torch.zeros(3, 1, config.hidden_size),  # embeddings, in spite of the name
        "attention_mask": torch.zeros(1, 1, 3, 3),
        "position_ids": torch.arange(3, dtype=torch.int32)[None],
        "logits_index": torch.tensor([-1], dtype=torch.int32),
    }
    varying = {"input_ids": [0], "attention_mask": [2, 3], "position_ids": [1]}
    write_module(folder / "llm.mnn", TargetGraph(target, layer_ids), inputs, ["logits", "hidden_states"], varying, bits)
    return {
        "llm_model": "llm.mnn",
        "llm_weight": "llm.mnn.weight",
        "tokenizer_file": "tokenizer.mtok",
        "backend_type": "cpu",
        "sampler_type": "greedy",  # MNN verifies greedily, whatever picked the first token
        "precision": "high",
        "memory": "high",  # "low" quantises activations, and then the text can differ from plain decoding
        "jinja": {"context": {"enable_thinking": False}},  # as MNN has it with a drafter, so also without one
    }


def pack_tokenizer(tokenizer: Any, stop_ids: list[int]) -> bytes:
    """A byte-level BPE tokenizer as an .mtok file: three lines of text, then little-endian records, each tagged."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    kinds = [(spec[part] or {}).get("type") for part in ("normalizer", "model", "decoder")]
    if kinds not in ([None, "BPE", "ByteLevel"], ["NFC", "BPE", "ByteLevel"]):
        raise Refusal(f"the target's tokenizer is not plain byte-level BPE: {ADVICE}")
    prefix = [] if tokenizer.chat_template else tokenizer.encode("")  # a template writes the start token itself
    header = f"430 4\n0 {len(stop_ids)} {len(prefix)}\n{' '.join(map(str, stop_ids + prefix))}\n"
    records = [header.encode(), b"\0", _pack_splitter(spec["pre_tokenizer"] or {})]  # 0: no normaliser

    ids, merges, added = tokenizer.get_vocab(), spec["model"]["merges"], spec["added_tokens"]
    silent = {token["id"] for token in added} & {*stop_ids}  # MNN would print a stop token that was drafted
    spellings = {index: text for text, index in ids.items() if index not in silent}
    vocabulary = sorted((spellings.get(index, ""), index) for index in range(max(ids.values()) + 1))
    records.append(struct.pack("<BIBBI", 0, len(vocabulary), False, False, len(merges)))  # 0: BPE
    records += [_pack_text(text) + struct.pack("<I", index) for text, index in vocabulary]
    pairs = sorted((ids[left], ids[right], rank) for rank, (left, right) in enumerate(merges))
    records += [struct.pack("<III", *pair) for pair in pairs]

    records.append(struct.pack("<BI", 0, len(added)))  # 0: the byte-level decoder
    for token in added:
        records.append(struct.pack("<IBBB", token["id"], token["special"], token["lstrip"], token["rstrip"]))
        records.append(_pack_text(token["content"]))
    records.append(_pack_text(tokenizer.get_chat_template() if tokenizer.chat_template else "", length="<I"))
    records += [_pack_text(tokenizer.eos_token or ""), b"\0", _pack_text(tokenizer.bos_token or "")]  # 0: no flags
    return b"".join(records)


def _pack_splitter(splitter: dict[str, Any]) -> bytes:
    match splitter:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return bytes([1, splitter["use_regex"]])
        case {"type": "Digits", "individual_digits": True}:
            return bytes([2, True])
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return bytes([4]) + _pack_text(pattern) + bytes([0, 0])
        case {"type": "Sequence", "pretokenizers": steps}:
            return struct.pack("<BI", 6, len(steps)) + b"".join(map(_pack_splitter, steps))
    raise Refusal(f"the target's tokenizer splits text in an unsupported way ({splitter}): {ADVICE}")


def _pack_text(text: str, length: str = "<H") -> bytes:
    return struct.pack(length, len(text.encode())) + text.encode()
