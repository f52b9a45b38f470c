"""Write a folder that MNN's DFlash runtime loads. docs/mnn.md has the details.

python -m tools.export_mnn --drafter=out --folder=out/mnn         # a Llama or Qwen3 target is written too
python -m tools.export_mnn --drafter=out --folder=model --bits=8  # into a folder that MNN's llmexport.py made
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

import configurator
from configurator import Settings
from data.checkpoint import DrafterConfig, read_config
from model import Drafter, block_mask
from target import Target
from target.messages import Refusal
from tools.mnn_convert import check_installed, write_module
from tools.mnn_target import ADVICE, check_target, write_target
from training.load import default_drafter, target_of

# the models
drafter: str | None = None  # a folder or a hub name; by default the one in out_dir
target: str | None = None  # by default the one that the drafter was trained for
out_dir = "out"  # where train.py left its drafter
# the export
folder = "out/mnn"  # a new folder, an earlier export, or one that MNN's exporter made
bits = 32  # for the drafter's layers: 32, 16, 8 or 4; fc always keeps 32
head_bits: int | None = None  # gives the drafter's head a module and a precision of its own; by default it is fused
target_bits = 32  # for the target, if it is written
shortlist: int | None = None  # cut the drafter's head to this many first token ids, 0 for all; by default its own

HIDDEN = -3e4  # the score of a key that is not seen; it fits in fp16


class DrafterGraph(nn.Module):
    """One round. MNN keeps no cache for a drafter and sends a mask of zeros, so both are made here."""

    def __init__(self, drafter: Drafter, head: nn.Module) -> None:
        super().__init__()
        self.drafter, self.head = drafter, head

    def forward(self, block: Tensor, context: Tensor, zeros: Tensor, positions: Tensor, seen: Tensor) -> Tensor:
        """block [1, B, H] lies at positions [1, B]; seen [1, C + B] has the positions of context [1, C, H] too."""
        config = self.drafter.config
        x, rope = block * config.input_embedding_scale, self.drafter.rope(positions[0].float())
        length = torch.as_tensor(context.shape[1])
        layer: Any
        for layer in self.drafter.layers:
            # a sliding layer projects only its window; MNN wraps a slice that starts before the first row
            start = (length - layer.window).clamp(min=0) if layer.window else 0
            behind = seen[0, start : -config.block_size]
            keys_values = layer.self_attn.keys_values(context[:, start:], self.drafter.rope(behind.float()))
            visible = block_mask(behind, positions, seen[0, :1], layer.causal, layer.window)
            mask = zeros[0, 0, :, :1] + HIDDEN * (1 - visible.float())  # an unused input would leave the graph
            x = layer(x, rope, keys_values, [(slice(None), mask)])
        return self.head(self.drafter.norm(x))


def write_drafter(path: Path, drafter: Drafter, rows: int, bits: int, head_bits: int | None) -> dict[str, Any]:
    """Returns the drafter's entries for config.json. The head scores the first `rows` token ids, or all for 0."""
    config, size = drafter.config, drafter.config.block_size
    projection = nn.Sequential(drafter.fc, drafter.hidden_norm)
    inputs = {"target_hidden": torch.zeros(1, 3, drafter.fc.in_features)}
    write_module(path / "dflash_fc.mnn", projection, inputs, ["context_hidden"], {"target_hidden": [1]}, bits=32)

    # MNN takes the argmax, which a multiplier and a soft cap do not move
    head = nn.Linear(config.hidden_size, 1, bias=False)
    head.weight = nn.Parameter(drafter.target.head.weight[: rows or None].float().clone())
    block, positions = torch.zeros(1, size, config.hidden_size), torch.arange(3 + size, dtype=torch.int32)[None]
    inputs = {
        "noise_embedding": block,
        "context_hidden": torch.zeros(1, 3, config.hidden_size),
        "attention_mask": torch.zeros(1, 1, size, 3 + size),
        "q_position_ids": positions[:, 3:].clone(),
        "k_position_ids": positions,
    }
    varying = {"context_hidden": [1], "attention_mask": [3], "k_position_ids": [1]}
    if head_bits is None:
        write_module(path / "dflash.mnn", DrafterGraph(drafter, head), inputs, ["logits"], varying, bits)
    else:
        headless = DrafterGraph(drafter, nn.Identity())
        write_module(path / "dflash.mnn", headless, inputs, ["hidden_states"], varying, bits)
        write_module(path / "dflash_lmhead.mnn", head, {"hidden_states": block}, ["logits"], {}, head_bits)
    return {
        "speculative_type": "dflash",
        "hidden_states": True,
        "dflash_model": "dflash.mnn",
        "dflash_fc": "dflash_fc.mnn",
        "dflash_lmhead": "" if head_bits is None else "dflash_lmhead.mnn",
        "dflash_block_size": size,
        "dflash_mask_token_id": config.mask_token_id,
        "dflash_target_layer_ids": config.target_layer_ids,
    }


def foreign_settings(path: Path, config: DrafterConfig) -> dict[str, Any]:
    """The config.json of a folder that MNN's exporter made. Nothing, for a new folder or an earlier export of ours."""
    if not (path / "config.json").exists():
        if (path / "llm.mnn").exists():
            raise Refusal(f"{path} has an llm.mnn but no config.json: restore that, or give a new --folder")
        return {}
    settings = _read_json(path / "config.json")
    if "nanodflash_target" in settings:
        return {}
    if not (path / settings.get("llm_model", "llm.mnn")).exists():
        raise Refusal(f"{path} has a config.json but no MNN model: give a new --folder")
    given, needed = settings.get("dflash_target_layer_ids", []), config.target_layer_ids
    if given != needed:
        raise Refusal(f"the target in {path} puts out layers {given}, but the drafter reads {needed}: {ADVICE}")
    sizes = _read_json(path / settings.get("llm_config", "llm_config.json"))
    if (sizes.get("hidden_size"), sizes.get("layer_nums")) != (config.hidden_size, config.num_target_layers):
        raise Refusal(f"the target in {path} has another width or depth than the drafter's target: {ADVICE}")
    return settings


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_text(encoding="utf-8-sig"))}
    except (ValueError, TypeError) as error:
        raise Refusal(f"{path} is damaged ({error}): repair it, or give a new --folder") from error


def main(settings: Settings) -> None:
    check_installed()
    if not {bits, target_bits, head_bits} <= {32, 16, 8, 4, None}:
        raise Refusal("bits, head_bits and target_bits must each be 32, 16, 8 or 4")
    name, path = settings.drafter or default_drafter(out_dir), Path(folder).resolve()
    config = read_config(name)
    rows = config.shortlist if shortlist is None else shortlist
    if rows < 0:
        raise Refusal("shortlist is negative: give a number of token ids, or 0 for all")
    entries = foreign_settings(path, config)
    dtype = "bfloat16" if entries else "float32"  # a target that is not written only lends its head
    card = target_of(name, settings.target)
    check_target(card, whole=not entries)
    target = Target.from_pretrained(card, "cpu", dtype)
    drafter = Drafter.from_pretrained(name, target, dtype=torch.float32)

    path.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".exporting", dir=path) as scratch:  # a failure leaves the folder as it was
        staging = Path(scratch)
        if not entries:
            entries = write_target(staging, target, config.target_layer_ids, target_bits)
            entries["nanodflash_target"] = target.name
        entries |= write_drafter(staging, drafter, rows, bits, head_bits)
        (staging / "config.json").write_text(json.dumps(entries, indent=2, ensure_ascii=False) + "\n", "utf-8")
        for file in sorted(staging.iterdir()):
            file.replace(path / file.name)
    if config.selector_rank:
        print("DFlash 2's selector is left out: MNN takes each slot's best token on its own", file=sys.stderr)
    if 0 < rows < config.vocab_size:
        print(f"Only the first {rows} token ids are drafted; --shortlist=0 keeps the whole head", file=sys.stderr)
    print(path / "config.json")


if __name__ == "__main__":
    configurator.run(main, globals())
