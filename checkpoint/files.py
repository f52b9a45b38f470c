"""The drafter's checkpoint in z-lab's layout, in a folder or on the hub: config.json and model.safetensors."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor
from transformers.utils import cached_file

from checkpoint.config import DrafterConfig
from checkpoint.engines import engine_notes
from common.files import read_tensors, write_synced, write_tensors
from common.messages import NotFound, Refusal, refusing, say


def read_config(name_or_dir: str | Path) -> DrafterConfig:
    path = _require(name_or_dir, "config.json")
    try:
        if _find(name_or_dir, "mask_embedding.pt"):
            raise Refusal("it learnt its mask token in mask_embedding.pt, which nanodflash does not read: use another")
        return DrafterConfig.from_json(json.loads(path.read_text(encoding="utf-8-sig")))
    except Refusal as error:
        raise Refusal(f"cannot load the drafter {name_or_dir}: {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Refusal(f"{name_or_dir} is damaged or not a DFlash drafter ({error}): check {path}") from error


def read_weights(name_or_dir: str | Path, like: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """They must have the names and shapes of `like`, if that is given."""
    index = None if _find(name_or_dir, "model.safetensors") else _find(name_or_dir, "model.safetensors.index.json")
    try:
        files = {*json.loads(index.read_bytes())["weight_map"].values()} if index else {"model.safetensors"}
        weights = {name: tensor for file in files for name, tensor in read_tensors(_require(name_or_dir, file))}
    except (SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise Refusal(f"the weights in {name_or_dir} are damaged ({error}): copy them again") from error
    like = like or weights
    if extra := sorted(weights.keys() - like.keys()):
        raise Refusal(f"{name_or_dir} is a kind of drafter that nanodflash does not run, with {extra[0]}: use another")
    for name, wanted in like.items():
        if name.endswith("codebook") and name in weights:  # a row a token, and fine-tuning may have added tokens
            weights[name] = F.pad(weights[name], (0, 0, 0, len(wanted) - len(weights[name])))
        if name not in weights or weights[name].shape != wanted.shape:
            cause = f"has no {name} of shape {list(wanted.shape)}"
            raise Refusal(f"{name_or_dir} {cause}: use the config.json and the model.py that it was trained with")
    return weights


def write_drafter(
    folder: str | Path,
    config: DrafterConfig,
    weights: dict[str, Tensor],
    family: str | None,
    dtype: torch.dtype | None = None,
) -> None:
    """Both files are written whole before either replaces an old one. `family` is the target's model_type."""
    folder = Path(folder).expanduser()
    weights = {  # copies, since safetensors refuses tied weights
        name: tensor.to("cpu", dtype if tensor.is_floating_point() else None, copy=True)
        for name, tensor in weights.items()
    }
    stored: dict[str, Any] = config.to_json() | {"dtype": str(weights["norm.weight"].dtype).removeprefix("torch.")}
    if family and family.startswith("gemma4"):  # or llama.cpp would scale the embeddings as Gemma does
        stored["dflash_config"]["input_embedding_scale"] = config.input_embedding_scale
    with refusing(f"make room in {folder}, or save elsewhere"):
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".saving", dir=folder) as staging:
            tensors, text = Path(staging, "model.safetensors"), Path(staging, "config.json")
            write_tensors(tensors, weights)
            write_synced(text, [json.dumps(stored, indent=2).encode(), b"\n"])
            shutil.copymode(text, tensors)  # or servers cannot read it
            first_save = not (folder / text.name).exists()
            for path in (tensors, text):
                path.replace(folder / path.name)
    for note in engine_notes(stored, family) if first_save and family else ():
        say(note)


def _find(name_or_dir: str | Path, file: str) -> Path | None:
    try:
        found = cached_file(str(Path(name_or_dir).expanduser()), file, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError):
        return None
    return Path(found) if found else None


def _require(name_or_dir: str | Path, file: str) -> Path:
    if path := _find(name_or_dir, file):
        return path
    advice = "give a folder that train.py wrote, or a hub name that you have access to"
    raise NotFound(f"no drafter at {name_or_dir} (no {file}): {advice}")
